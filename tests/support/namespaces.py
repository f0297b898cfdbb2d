"""Gives a test worker its own /dev/shm and System V segments, so that it sees none of another worker's."""

import ctypes
import os

CLONE_NEWNS, CLONE_NEWIPC = 0x20000, 0x8000000
MS_REC, MS_PRIVATE = 0x4000, 0x40000

_isolated = False


def isolate_shared_memory():
    """Applies to this thread, and to the threads and processes that it starts. In a container it may be refused."""
    global _isolated
    libc = ctypes.CDLL(None)
    _isolated = (
        libc.unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0
        and libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0  # so that no one else sees the next mount
        and libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, None) == 0
    )


def has_own_shared_memory():
    return _isolated or "PYTEST_XDIST_WORKER" not in os.environ
