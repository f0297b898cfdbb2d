"""The kernels of the native ops, in Python for Numba. Only the process that compiles them imports this package."""
