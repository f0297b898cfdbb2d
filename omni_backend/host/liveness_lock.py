"""Detects the death of a model instance, which Triton itself never notices.

Each instance holds the lock on a file for as long as it runs. The kernel releases the lock when the process dies, and
that wakes any process that waits for it.
"""

import fcntl
import json
import os
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from struct import Struct
from typing import Self

from omni_backend.host.processes import ProcessIdentity

SUFFIX = ".presence"

# The file has four integers, and then its process as JSON. These are their offsets.
_FIELD = Struct("q")
_SERVING_SINCE = 0
_BUSY = _FIELD.size
_ADMITTED = 2 * _FIELD.size
_BEATS = 3 * _FIELD.size
_PROCESS = 4 * _FIELD.size
_MAX_PROCESS_BYTES = 4096


class LivenessLock:
    """Holds a model instance's lock file open. The file also has the instance's status, which only it writes."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.name = path.stem  # the names of a model's instances sort by their start
        self.model = self.name.rpartition(".")[0]
        self._path = path
        self._descriptor = descriptor

    @classmethod
    def enter(cls, folder: Path, model: str) -> Self:
        """Creates and locks the file for a new instance in this process."""
        descriptor, draft = tempfile.mkstemp(dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        process = json.dumps(asdict(ProcessIdentity.of(os.getpid())))
        os.write(descriptor, bytes(_PROCESS) + process.encode())
        # The file gets its name last, so that nobody finds it unlocked or half written.
        path = Path(draft).rename(folder / f"{model}.{time.monotonic_ns():020}{SUFFIX}")
        return cls(path, descriptor)

    @property
    def serving_since(self) -> float:
        """Returns when the instance began to serve, by the host's monotonic clock. That is 0 while it starts."""
        return self._read(_SERVING_SINCE) / 1e9

    @property
    def busy(self) -> bool:
        """Tells whether the instance has a request that it has not answered."""
        return bool(self._read(_BUSY))

    @property
    def admitted(self) -> int:
        return self._read(_ADMITTED)

    @property
    def beats(self) -> int:
        """Returns the number of heartbeats so far, which stops rising if the instance freezes."""
        return self._read(_BEATS)

    @property
    def process(self) -> ProcessIdentity:
        return ProcessIdentity(**json.loads(os.pread(self._descriptor, _MAX_PROCESS_BYTES, _PROCESS)))

    def alive(self, wait: bool = False) -> bool:
        """Tells whether another instance still runs. With `wait`, blocks until it has ended."""
        operation = fcntl.LOCK_SH if wait else fcntl.LOCK_SH | fcntl.LOCK_NB
        try:
            fcntl.flock(self._descriptor, operation)
        except BlockingIOError:
            return True
        return False

    def serve(self) -> None:
        """Records that the instance serves from now on."""
        os.pwrite(self._descriptor, _FIELD.pack(time.monotonic_ns()), _SERVING_SINCE)

    def set_load(self, busy: bool, admitted: int) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(busy) + _FIELD.pack(admitted), _BUSY)

    def beat(self) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(self.beats + 1), _BEATS)

    def remove(self) -> None:
        """Removes the lock file, and the notes that are named after this instance."""
        for path in self._path.parent.glob(f"{self.name}.*"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self, offset: int) -> int:
        return _FIELD.unpack(os.pread(self._descriptor, _FIELD.size, offset))[0]
