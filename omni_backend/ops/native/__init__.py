"""The native ops, which are the fast ops of a CPU.

`kernels/` has their code, in Python for Numba. `build.py` compiles it for this CPU once, in a process of its own, and
`library.py` loads the result, so a worker never imports Numba. `ops.py` checks each op's operands and launches its
kernel. `graph.py` records the launches of a whole step, and replays them without the model's Python code.
"""
