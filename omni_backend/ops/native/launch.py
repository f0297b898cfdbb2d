"""Launches the native kernels on torch's OpenMP threads.

One launch is serialized as an instruction: the kernel's address, the instruction's length, and the kernel's arguments.
Each of these takes one 8-byte word. A program is a header followed by instructions, and runs in one call from Python.
An eager launch is a program with one instruction, and a captured graph has programs with many.

`arguments.py` defines the layout, and `run_program` in `kernels/team.py` executes it.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.native.arguments import (
    ARGUMENTS,
    CLAIMED,
    FAILED,
    FINISHED,
    HEADER_SIZE,
    INSTRUCTIONS,
    STARTED,
    THREADS,
    TOKENS,
)
from omni_backend.ops.native.library import Library

WORD_BYTES = 8
# A program with fewer multiply-adds than this runs on the calling thread alone, because waking the other threads would
# take longer than the work. One core does this many in about 65 microseconds.
MIN_SHARED_WORK = 1 << 23

_Header = ctypes.c_int64 * HEADER_SIZE

# `GOMP_parallel(function, data, threads, flags)` calls `function(data)` on each thread of an OpenMP pool.
# The kernels use torch's pool because idle threads busy-wait, so a second pool would compete with it for the cores.
# ctypes releases the GIL during the call.
_run_on_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_threads.restype = None


class Instruction(NamedTuple):
    """Describes one launch of a kernel."""

    words: bytes  # the serialized launch
    tokens: int  # the number of rows that the kernel processes
    work: int  # the estimated cost, in multiply-adds
    keeps_alive: object  # a buffer that the kernel reads by address, and that would otherwise be freed


class Recorder(Protocol):
    """Receives a thread's kernel launches and allocations while that thread captures a graph."""

    def record(self, instruction: Instruction) -> None: ...

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


class _Capture(threading.local):
    recorder: Recorder | None = None


capture = _Capture()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocates a kernel's output or scratch buffer. During a graph capture, the memory comes from the graph's pool."""
    if capture.recorder:
        return capture.recorder.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype)


class Launcher:
    """Launches a library's kernels. Large launches use `threads` threads, and small ones use the calling thread."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.threads = threads

    def launch(self, arguments: Any, work: int, keeps_alive: object = None) -> None:
        """Runs a kernel, or only records the launch if this thread is capturing a graph.

        `arguments` is one of the named tuples in `arguments.py`, and its class selects the kernel.
        """
        arguments_class: Any = type(arguments)
        layout = _instruction_layout(arguments_class)
        kernel_address = self.library.kernels[arguments_class]
        instruction_size = layout.size // WORD_BYTES
        words = [kernel_address, instruction_size]
        _append_fields(arguments, words)
        instruction = Instruction(
            words=layout.pack(*words),
            tokens=arguments.tokens,
            work=work,
            keeps_alive=keeps_alive,
        )
        if capture.recorder:
            capture.recorder.record(instruction)
        else:
            Program(self, [instruction])()


class Program:
    """Holds a list of kernel launches, and runs them in order when it is called. It is not thread-safe."""

    def __init__(self, launcher: Launcher, instructions: Sequence[Instruction]) -> None:
        self._launcher = launcher
        self._instructions = instructions
        self._memory = bytearray(HEADER_SIZE * WORD_BYTES)
        self._work = 0
        for instruction in instructions:
            self._memory += instruction.words
            self._work += instruction.work
        self._header = _Header.from_buffer(self._memory)
        self._header[INSTRUCTIONS] = len(instructions)

    def __call__(self) -> None:
        self._run(self._work)

    def token_counts(self) -> set[int]:
        return {instruction.tokens for instruction in self._instructions}

    def run_first(self, tokens: int) -> None:
        """Runs the program with each kernel limited to its first `tokens` rows.

        The token count is overwritten in the instructions, so it also applies to later calls of the program.
        """
        np.frombuffer(self._memory, np.int64)[self._token_count_indices] = tokens
        self._run(self._work * tokens // self._instructions[0].tokens)

    @functools.cached_property
    def _token_count_indices(self) -> NDArray[np.int64]:
        """Returns the index in the program of each instruction's `tokens` argument."""
        sizes = np.array([len(instruction.words) // WORD_BYTES for instruction in self._instructions])
        starts = HEADER_SIZE + sizes.cumsum() - sizes
        return starts + TOKENS

    def _run(self, work: int) -> None:
        # Use either one thread or all of them. Given a number in between, OpenMP would terminate the unused threads,
        # and would have to start them again for the next large launch.
        threads = self._launcher.threads if work >= MIN_SHARED_WORK else 1
        run_program = self._launcher.library.run_program
        header = self._header
        header[THREADS] = threads
        header[CLAIMED] = 0
        header[FINISHED] = 0
        header[FAILED] = 0
        header[STARTED] = 0
        if threads == 1:
            run_program(header)
        else:
            _run_on_threads(run_program, header, threads, 0)
        if header[FAILED]:
            raise ValueError("these operands do not fit the op: one of them holds an index that is out of range")


def _append_fields(arguments: tuple[Any, ...], words: list[Any]) -> None:
    """Appends the fields of `arguments` to `words`, flattening nested tuples."""
    for field in arguments:
        if isinstance(field, tuple):
            _append_fields(field, words)
        else:
            words.append(field)


@functools.cache
def _instruction_layout(arguments: type) -> struct.Struct:
    words_before_arguments = "q" * ARGUMENTS
    return struct.Struct(words_before_arguments + _struct_format(arguments))


def _struct_format(annotation: Any) -> str:
    """Returns the `struct` format of a field or a named tuple. A float is a float64, and any other field an int64."""
    if hasattr(annotation, "_fields"):
        return "".join(map(_struct_format, annotation.__annotations__.values()))
    return "d" if annotation is float else "q"
