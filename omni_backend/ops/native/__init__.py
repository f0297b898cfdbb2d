"""Implements the ops with compiled CPU kernels. A stage uses them when its `kernels` setting is `native`.

Building the kernels:
- `kernels/` has their source, in Python for Numba.
- `build.py` compiles them for the CPU that `target.py` describes. It runs once, in a separate process.
- `library.py` caches and loads the machine code, so a worker process never imports Numba.

Running the kernels:
- `ops.py` checks each op's operands and launches its kernel. Start reading there.
- `recurrent_ops.py` does the same for the ops of recurrent layers and gates.
- `arguments.py` declares each kernel's arguments, and `operands.py` converts tensors to them.
- `packing.py` converts weights to the layout that the matmul kernel reads.
- `launch.py` runs the kernels on torch's threads.
- `graph.py` records the launches of a whole step, and replays them without the model's Python code.
"""
