"""Each life of a model locks a file for as long as it lasts. Whoever waits for that lock hears of its death at once,
which Triton itself never does.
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

from omni_backend.host.processes import Resident

_FIELD = Struct("q")
_SERVING_SINCE, _BUSY, _ADMITTED, _BEATS, _RESIDENT = range(0, 5 * _FIELD.size, _FIELD.size)


class LivenessLock:
    """An open presence file. Only its life writes to it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.name = path.stem  # of the life, which sorts by its start
        self.model = self.name.rpartition(".")[0]
        self._path = path
        self._descriptor = descriptor

    @classmethod
    def enter(cls, folder: Path, model: str) -> Self:
        descriptor, draft = tempfile.mkstemp(dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, bytes(_RESIDENT) + json.dumps(asdict(Resident.of(os.getpid()))).encode())
        return cls(Path(draft).rename(folder / f"{model}.{time.monotonic_ns():020}.presence"), descriptor)

    @property
    def serving_since(self) -> float:
        """By the host's monotonic clock. 0 while it starts."""
        return self._read(_SERVING_SINCE) / 1e9

    @property
    def busy(self) -> bool:
        """Whether it owes a client a response."""
        return bool(self._read(_BUSY))

    @property
    def admitted(self) -> int:
        return self._read(_ADMITTED)

    @property
    def beats(self) -> int:
        return self._read(_BEATS)

    @property
    def resident(self) -> Resident:
        return Resident(**json.loads(os.pread(self._descriptor, 4096, _RESIDENT)))

    def alive(self, wait: bool = False) -> bool:
        """Of another's life. With `wait`, returns only when that has ended."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return True
        return False

    def serve(self) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(time.monotonic_ns()), _SERVING_SINCE)

    def set_load(self, busy: bool, admitted: int) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(busy) + _FIELD.pack(admitted), _BUSY)

    def beat(self) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(self.beats + 1), _BEATS)

    def remove(self) -> None:
        """With the notes that are named after it."""
        for path in self._path.parent.glob(f"{self.name}.*"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self, offset: int) -> int:
        return _FIELD.unpack(os.pread(self._descriptor, _FIELD.size, offset))[0]
