"""Holds the GPU kernels, in OpenAI's Triton language. With TRITON_INTERPRET=1, the same code runs on a CPU.

Every argument that changes from step to step is in `do_not_specialize`, so that no kernel is compiled while a stage
serves. Strides are passed in heads rather than in elements. A kernel multiplies them by the constant head size, so the
compiler still knows their alignment.
"""
