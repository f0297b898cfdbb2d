"""Launches a kernel, on a GPU or in the interpreter."""

import threading
from contextlib import nullcontext
from typing import Any

import triton

ELEMENTS_PER_PROGRAM = 2048

# The interpreter keeps the running program's id in a global, so only one thread may be in it.
_launching = threading.Lock() if triton.knobs.runtime.interpret else nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Passes the kernel's arguments and Triton's options, such as `num_warps`, by name."""
    with _launching:
        kernel[grid](**arguments, enable_fp_fusion=True)  # this option's default changes in Triton 3.10


def rows_per_program(width: int, elements: int = ELEMENTS_PER_PROGRAM) -> int:
    """Returns how many rows of this width give a program about so many elements."""
    return max(elements // width, 1)
