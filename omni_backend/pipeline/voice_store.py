"""Keeps stored voices as files in a folder, which several servers may share.

A voice is one file: a line of JSON, which is its `Header`, and then the recording as it was uploaded. The store keeps
the recording, and not what a model makes of it, so a voice outlives a change of model.
"""

import errno
import functools
import logging
import os
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import filelock
import msgspec

from omni_backend.config.params import StoredVoice
from omni_backend.config.voice_admin import MAX_RECORDING_BYTES, StoreVoice, key_of
from omni_backend.errors import invalid, shown
from omni_backend.media.media_type import media_type_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SUFFIX = ".voice"
MAX_HEADER_BYTES = 1 << 17
CACHED_VOICES = 8
LOCK_SECONDS = 10.0


class _Versioned(msgspec.Struct):
    version: int


class Header(_Versioned):
    """Describes a stored voice, in the words of vLLM-Omni's responses."""

    name: str
    created_at: int
    file_size: int  # of the recording
    crc32: int  # of the recording
    mime_type: str
    consent: str
    ref_text: str
    speaker_description: str

    def for_client(self) -> dict[str, object]:
        """Returns the fields that a client gets. An optional one is left out if it is empty."""
        fields = msgspec.structs.asdict(self)
        del fields["version"], fields["crc32"]
        for optional in ("ref_text", "speaker_description"):
            if not fields[optional]:
                del fields[optional]
        return fields


class UnreadableVoice(Exception):
    """Says why a voice's file cannot be used."""


class NewerFormat(UnreadableVoice):
    pass


def default_folder() -> Path:
    """Returns a folder among the user's data. People delete their cache folder, so it is not there."""
    data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data_home, "omni-backend", "voices")


class VoiceStore:
    """Reads and writes the folder, which the first stored voice creates. Each method may raise OSError."""

    def __init__(self, folder: Path, max_voices: int) -> None:
        self.folder = folder
        self._max_voices = max_voices
        self._read_cached = functools.lru_cache(CACHED_VOICES)(self._read)

    def find(self, name: str) -> StoredVoice | None:
        """Returns a voice, or None if there is none of this name. Raises UnreadableVoice."""
        path = self._path(name)
        if path is None:
            return None
        try:
            status = path.stat()
            return self._read_cached(path, (status.st_ino, status.st_ctime_ns, status.st_size))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def headers(self) -> tuple[list[Header], dict[str, str]]:
        """Returns the voices' headers, and for the name of each file that cannot be used, the cause."""
        headers = []
        problems = {}
        for path in self._files():
            try:
                with _opened(path) as (header, _):
                    headers.append(header)
            except FileNotFoundError:  # It was deleted meanwhile.
                pass
            except UnreadableVoice as error:
                problems[unquote(path.stem)] = str(error)
            except OSError as error:
                problems[unquote(path.stem)] = f"cannot be read: {error.strerror}"
        return headers, problems

    def put(self, voice: StoreVoice, recording: bytes, ref_text: str) -> Header:
        """Stores a voice, in place of any with its name. Once this returns, the voice survives a power failure."""
        path = self._path(voice.name)
        assert path is not None
        header = Header(
            version=FORMAT_VERSION,
            name=voice.name,
            created_at=int(time.time()),
            file_size=len(recording),
            crc32=zlib.crc32(recording),
            mime_type=media_type_of(recording),
            consent=voice.consent,
            ref_text=ref_text,
            speaker_description=voice.description,
        )
        self._make_folder()
        with self._locked():
            self._check_room_for(path)
            partial = self.folder / ".partial"  # The lock lets all writers use one name, so no crash leaves many.
            try:
                partial.unlink(missing_ok=True)
                with open(partial, "xb", opener=_open_private) as file:
                    file.write(msgspec.json.encode(header) + b"\n" + recording)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        _sync(self.folder)
        return header

    def delete(self, name: str) -> bool:
        """Deletes a voice, even one that cannot be read. Returns False if there is none of this name."""
        path = self._path(name)
        if path is None:
            return False
        try:
            path.unlink()
        except FileNotFoundError:
            return False
        _sync(self.folder)
        self._read_cached.cache_clear()
        return True

    def _path(self, name: str) -> Path | None:
        """Returns the file of a voice, or None if no voice can have this name."""
        try:
            return self.folder / (quote(key_of(name), safe="") + SUFFIX)
        except ValueError:
            return None

    def _files(self) -> list[Path]:
        try:
            paths = sorted(self.folder.iterdir())
        except FileNotFoundError:
            return []
        return [path for path in paths if path.suffix == SUFFIX and not path.name.startswith(".")]

    def _read(self, path: Path, identity: tuple[int, ...]) -> StoredVoice:
        """Reads a whole file. `identity` is only the cache's key, and changes when the file does."""
        with _opened(path) as (header, file):
            recording = file.read(header.file_size)
        if zlib.crc32(recording) != header.crc32:
            raise UnreadableVoice("is damaged: its recording does not match its checksum")
        return StoredVoice(recording, header.ref_text)

    def _check_room_for(self, path: Path) -> None:
        try:
            with _opened(path):
                pass
        except FileNotFoundError:
            if len(self._files()) >= self._max_voices:
                raise invalid("store_voice", f"max_voices is {self._max_voices}; delete another voice first") from None
        except NewerFormat as error:
            raise invalid("store_voice", f"the stored voice of this name {error}; delete it first") from None
        except UnreadableVoice as error:
            log.warning("the stored voice %s is replaced, and it %s", shown(path.name), error)

    def _make_folder(self) -> None:
        missing = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in missing:
            _sync(folder.parent)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps the folder's other writers out, in all processes. Readers need no lock, since a write is a rename."""
        try:
            with filelock.FileLock(self.folder / ".lock", timeout=LOCK_SECONDS, mode=0o600):
                yield
        except filelock.Timeout:  # It has no `strerror`, and its message has the path, which no client should get.
            raise TimeoutError(errno.ETIMEDOUT, "another writer holds its lock") from None


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Header, IO[bytes]]]:
    """Yields a voice's checked header, and its file at the start of the recording."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableVoice("is not a regular file")
    with path.open("rb") as file:
        line = file.readline(MAX_HEADER_BYTES)
        try:
            version = msgspec.json.decode(line, type=_Versioned).version
            if version != FORMAT_VERSION:
                raise NewerFormat(f"has format version {version}, and this release reads version {FORMAT_VERSION}")
            header = msgspec.json.decode(line, type=Header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise UnreadableVoice("is damaged: its header cannot be read") from None
        size = os.fstat(file.fileno()).st_size - len(line)
        if size != header.file_size or not 0 < size <= MAX_RECORDING_BYTES:
            raise UnreadableVoice(f"is damaged: its recording has {size} bytes, and its header says {header.file_size}")
        yield _named_after(path, header), file


def _named_after(path: Path, header: Header) -> Header:
    """Gives a voice the name of its file, which somebody may have renamed."""
    name = unquote(path.stem)
    try:
        if quote(key_of(name), safe="") != path.stem:
            raise UnreadableVoice("has a file name that is not in lower case, or not percent-encoded")
        return header if key_of(header.name) == name else msgspec.structs.replace(header, name=name)
    except ValueError as error:
        raise UnreadableVoice(f"has a bad name, which {error}") from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync(folder: Path) -> None:
    """Makes a change to the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
