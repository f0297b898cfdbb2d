"""Writes a batch's output file, and finds in it what an earlier run has finished."""

import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import BinaryIO

import msgspec

from omni_backend.errors import StartError, shown
from omni_backend.launch.batch.index import Index
from omni_backend.launch.batch.lines import ID_PREFIX, Error, OutputLine, Response, output_id, split_output_id

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
_ADVICE = "remove the file, or name another with -o"


class _StoredLine(msgspec.Struct):
    """Holds the fields of an `OutputLine` that say whether its request is done."""

    id: str
    custom_id: str | int | None
    error: Error | None


class OutputFile:
    """Appends each result as soon as it is there, so that a killed run loses only the requests that were under way."""

    def __init__(self, path: Path, index: Index, models: str) -> None:
        """Opens and locks the file. `models` is the digest of the models that answer, or empty if it is unknown."""
        if path.exists() and not path.is_file():
            raise StartError(f"{path}: the output must be a regular file")
        self._name = path
        self._path = path.resolve()  # so that `rewrite` does not replace a symbolic link
        self._index = index
        self._models = models
        self._file = self._open_locked(self._path)
        self._size = os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have replaced the file since it was opened here.
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            file.close()
            raise StartError(f"{self._name}: another omni batch is writing this file")
        return file

    def find_results(self) -> int:
        """Enters the file's successful lines in the index, and returns the number of its failed lines.

        This changes nothing in the file. It raises if the file has anything that is not from this batch.
        """
        num_failed = 0
        offset = 0
        with self._path.open("rb") as file:
            for number, text in enumerate(file, start=1):
                if text.strip() and not _is_half_written(text):
                    stored = self._parse(number, text)
                    if stored.error:
                        num_failed += 1
                    else:
                        line = self._input_line_of(number, stored)
                        if text.endswith(b"\n"):  # The next result could not be appended to it otherwise.
                            self._index.set_result(line, (offset, len(text)))
                offset += len(text)
        return num_failed

    def _parse(self, number: int, text: bytes) -> _StoredLine:
        try:
            stored = msgspec.json.decode(text, type=_StoredLine)
        except (ValueError, RecursionError, msgspec.DecodeError):
            stored = None
        if stored is None or not stored.id.startswith(ID_PREFIX):
            raise StartError(f"{self._name}: line {number} is not a result of omni batch; {_ADVICE}")
        return stored

    def _input_line_of(self, number: int, stored: _StoredLine) -> int:
        digest, models = split_output_id(stored.id)
        line = self._index.line_of(digest)
        result = f"{self._name}: line {number}, the result for {shown(stored.custom_id)},"
        if line is None:
            raise StartError(f"{result} answers a request that is not in this input; {_ADVICE}")
        if models and self._models and models != self._models:
            raise StartError(f"{result} is from another model; {_ADVICE}")
        return line

    def append(
        self, line: int, digest: str, custom_id: str | int | None, response: Response | None, error: Error | None
    ) -> None:
        output = OutputLine(output_id(digest, self._models), custom_id, response, error)
        text = _encode(output) + b"\n"
        try:
            written = 0
            while written < len(text):
                written += self._file.write(text[written:])
        except BaseException:  # On a full disk, for example, the next line must not follow half of this one.
            self._file.truncate(self._size)
            raise
        self._size += len(text)
        self._index.set_result(line, (self._size - len(text), len(text)))

    def rewrite(self) -> None:
        """Leaves in the file only the lines that the index has, in the order of the input. This is atomic."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        if os.path.lexists(partial):  # An earlier run was killed while it sorted.
            partial.unlink()
        if self._is_in_order():
            os.fsync(self._file.fileno())
            return
        try:
            self._replace_by_sorted_copy(partial)
        except OSError as error:
            cause = f"cannot be replaced by a sorted copy: {error.strerror}"
            raise StartError(f"{self._name}: {cause}. Its results are kept; run the same command again") from None

    def _replace_by_sorted_copy(self, partial: Path) -> None:
        new_file = self._open_locked(partial)
        try:
            shutil.copymode(self._path, partial)
            self._copy_results(partial)
            os.fsync(new_file.fileno())
            partial.replace(self._path)
        except BaseException:
            new_file.close()
            partial.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = new_file
        self._size = os.fstat(new_file.fileno()).st_size
        self._index.pack_results()

    def _is_in_order(self) -> bool:
        end = 0
        for offset, length in self._index.results():
            if offset != end:
                return False
            end += length
        return end == self._size

    def _copy_results(self, target: Path) -> None:
        with target.open("wb") as file:
            for offset, length in self._index.results():
                file.write(os.pread(self._file.fileno(), length, offset))


def _encode(output: OutputLine) -> bytes:
    try:
        return msgspec.json.encode(output)
    except UnicodeEncodeError:  # A stage's JSON may have half of a surrogate pair, which UTF-8 cannot hold.
        mended = json.dumps(msgspec.to_builtins(output), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.encode(json.loads(mended))


def _is_half_written(text: bytes) -> bool:
    """Tells whether a line is the start of one of ours. After a power cut, a file may also end in zero bytes."""
    if text.endswith(b"\n"):
        return False
    start = text.rstrip(b"\0")[: len(_LINE_START)]
    return _LINE_START.startswith(start)
