"""Contains the source of the native ops' CPU kernels, which Numba compiles.

Only the subprocess that runs `build.py` imports this package. `language.py` defines the SIMD types and intrinsics that
the kernels are written with, and `team.py` divides a kernel's work among threads.
"""
