"""Defines a segment, a piece of memory that processes share through a file descriptor, and its form on a CPU."""

import ctypes
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
# Python's mmap module lacks these constants of Linux.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class Segment(ABC):
    """Maps shared memory read-only, so that a write to a weight faults, and cannot reach another stage."""

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        """Maps the memory, and takes over the descriptor."""
        self.descriptor = descriptor
        self.size = size
        self.device = device

    @classmethod
    @abstractmethod
    def allocate(cls, size: int, device: torch.device) -> Self:
        """Makes a segment of at least `size` bytes."""

    @abstractmethod
    def writing(self, start: int, stop: int) -> AbstractContextManager[None]:
        """Lets this process write these bytes. When the context ends, other processes see what it has written."""

    @abstractmethod
    def view(self, start: int, stop: int) -> Tensor:
        """Returns these bytes as a tensor that has a storage of its own."""

    def prefault(self, start: int, stop: int) -> None:  # noqa: B027
        """Prepares bytes that another process has written, so that the first step reads them at full speed."""

    def close(self) -> None:
        """Unmaps the memory. No tensor may still point into it."""
        os.close(self.descriptor)


class HostSegment(Segment):
    """Maps a memfd. Unlike a file in /dev/shm, it needs no clean-up, and a container does not limit it to 64 MB."""

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        super().__init__(descriptor, size, device)
        # Huge pages need an aligned address, so a larger range is reserved first.
        self._reserved_bytes = size + HUGE_PAGE_BYTES
        self._reserved = _map(None, self._reserved_bytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        aligned = round_up(self._reserved, HUGE_PAGE_BYTES)
        self.address = _map(aligned, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        self._huge_pages: set[int] = set()  # the offsets of those that this process has asked for

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> Self:
        """The memory takes no RAM until it is written."""
        size = round_up(size, mmap.PAGESIZE)
        descriptor = _checked(_libc.memfd_create(b"omni-weights", 0))  # conda-forge's Python lacks os.memfd_create
        os.set_inheritable(descriptor, False)
        os.ftruncate(descriptor, size)
        return cls(descriptor, size, device)

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[None]:
        self.prefault(start, stop)
        self.protect(mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            yield
        finally:
            self.protect(mmap.PROT_READ)

    def protect(self, protection: int) -> None:
        _checked(_libc.mprotect(self.address, self.size, protection))

    def view(self, start: int, stop: int) -> Tensor:
        buffer: Any = (ctypes.c_ubyte * (stop - start)).from_address(self.address + start)
        return torch.frombuffer(buffer, dtype=torch.uint8)

    def prefault(self, start: int, stop: int) -> None:
        """Puts the bytes into huge pages, which spare a decode step most of its TLB misses.

        Linux gives shared memory no huge pages by default, but MADV_COLLAPSE does, from Linux 6.1 on. If it fails, the
        bytes stay in small pages.
        """
        last = min(stop - 1, self.size - HUGE_PAGE_BYTES)
        for offset in range(start - start % HUGE_PAGE_BYTES, last + 1, HUGE_PAGE_BYTES):
            if offset not in self._huge_pages:
                self._huge_pages.add(offset)
                ctypes.string_at(self.address + offset, 1)  # MADV_COLLAPSE refuses a range that has no page yet
                _libc.madvise(self.address + offset, HUGE_PAGE_BYTES, _MADV_COLLAPSE)

    def close(self) -> None:
        _libc.munmap(self._reserved, self._reserved_bytes)
        super().close()


def return_freed_memory() -> None:
    """Gives the heap's free pages back to the system. glibc would keep many of those that loading has used."""
    _libc.malloc_trim(0)


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped = _libc.mmap(address, size, protection, flags, descriptor, 0)
    return _checked(-1 if mapped == _MAP_FAILED else mapped)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
