"""Defines each op in plain torch. Its faster forms are in `kernels` for a GPU, and in `native` for a CPU."""
