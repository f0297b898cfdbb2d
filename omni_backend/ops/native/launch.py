"""Launches kernels: writes their arguments into a program, and runs that on torch's threads."""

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
# Less work than this, counted in multiply-adds, is done before another thread would have woken.
MIN_SHARED_WORK = 1 << 20

_Header = ctypes.c_int64 * HEADER_SIZE

# OpenMP's entry to a parallel region, from the runtime that torch has loaded. With a thread pool of our own, the two
# pools would spin on each other's cores. ctypes releases the GIL during the call.
_run_on_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_threads.restype = None


class Instruction(NamedTuple):
    """Describes one launch of a kernel."""

    words: bytes
    tokens: int
    work: int  # an estimate of its cost, in multiply-adds
    keeps_alive: object  # memory that it reads, and that nothing else holds


class Recorder(Protocol):
    """Takes the launches of one thread while a graph is captured."""

    def record(self, instruction: Instruction) -> None: ...

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


class _Capture(threading.local):
    recorder: Recorder | None = None


capture = _Capture()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocates a kernel's result or scratch. During a capture, the memory belongs to the graph."""
    if capture.recorder:
        return capture.recorder.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype)


class Launcher:
    """Launches a library's kernels on so many threads."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.threads = threads

    def launch(self, arguments: Any, work: int, keeps_alive: object = None) -> None:
        """Runs the kernel that takes this class of arguments, or records it if a graph is being captured."""
        kind: Any = type(arguments)
        layout = _instruction_layout(kind)
        words = [self.library.kernels[kind], layout.size // WORD_BYTES]
        _flatten(arguments, words)
        instruction = Instruction(layout.pack(*words), arguments.tokens, work, keeps_alive)
        if capture.recorder:
            capture.recorder.record(instruction)
        else:
            Program(self, [instruction])()


class Program:
    """Calling a program runs its instructions one after another. Only one thread at a time may do so."""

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
        """Runs every instruction on only its first rows, from now on."""
        np.frombuffer(self._memory, np.int64)[self._token_words] = tokens
        self._run(self._work * tokens // self._instructions[0].tokens)

    @functools.cached_property
    def _token_words(self) -> NDArray[np.int64]:
        sizes = np.array([len(instruction.words) // WORD_BYTES for instruction in self._instructions])
        starts = HEADER_SIZE + sizes.cumsum() - sizes
        return starts + TOKENS

    def _run(self, work: int) -> None:
        # It is all threads or one, since OpenMP ends the threads that a smaller team leaves out.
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


def _flatten(arguments: tuple[Any, ...], words: list[Any]) -> None:
    for field in arguments:
        if isinstance(field, tuple):
            _flatten(field, words)
        else:
            words.append(field)


@functools.cache
def _instruction_layout(arguments: type) -> struct.Struct:
    return struct.Struct("q" * ARGUMENTS + _format(arguments))


def _format(annotation: Any) -> str:
    if hasattr(annotation, "_fields"):
        return "".join(map(_format, annotation.__annotations__.values()))
    return "d" if annotation is float else "q"
