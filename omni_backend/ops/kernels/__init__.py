"""Has the GPU's kernels, in OpenAI's Triton language. Under TRITON_INTERPRET=1 the same code runs on a CPU.

Every argument that changes from step to step is in `do_not_specialize`, so that no kernel compiles once a stage
serves. Strides are counted in heads, so that the compiler still knows their alignment.
"""
