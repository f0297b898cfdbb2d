"""Keeps video jobs and their files on disk, so that they outlive the gateway."""

import fcntl
import logging
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from omni_backend.errors import StartError
from omni_backend.host.cache import cache_folder

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "OMNI_VIDEO_FOLDER"
ABANDONED_SECONDS = 2 * 86_400  # every job in a folder that has not changed for this long has expired
ID_PREFIX = "video_"


class Job(msgspec.Struct, kw_only=True):
    """Describes one job. It is stored as ID.json, beside ID.input until it ends, and ID.video once it is complete."""

    version: Literal[1] = 1
    video_object: dict[str, Any] = msgspec.field(name="facts")  # as OpenAI defines it; the name is the stored key
    pipeline: str
    adapter: str | None
    parameters: dict[str, Any]
    has_input: bool
    video_bytes: int = 0

    @property
    def id(self) -> str:
        return self.video_object["id"]

    @property
    def has_ended(self) -> bool:
        return self.video_object["completed_at"] is not None


def video_folder(address: str) -> Path:
    """Returns the folder of the gateway that listens at `address`. A restarted gateway finds its jobs there."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    if chosen:
        return Path(chosen, "omni-videos")  # a mounted volume may not be ours to make private
    return _default_root() / f"{socket.gethostname()}-{address}"  # hosts may share a home folder


def remove_abandoned_folders() -> None:
    """Removes the expired jobs of gateways that were not started again."""
    for folder in _default_root().glob("*"):
        with suppress(OSError):  # its gateway still runs, or another has just removed it
            if time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                with _lock(folder):
                    shutil.rmtree(folder)


def _default_root() -> Path:
    return cache_folder() / "videos"


def _lock(folder: Path) -> IO[str]:
    """Locks a folder until the returned file is closed. Raises BlockingIOError if another process has locked it."""
    file = (folder / "lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


class VideoStore:
    """Reads and writes one gateway's folder, which only its owner can open. The first job creates the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: IO[str] | None = None

    def load(self) -> list[Job]:
        """Returns the stored jobs, oldest first, and removes the files that a killed gateway left half done."""
        if not self._folder.exists():
            return []
        try:
            self._claim()
        except BlockingIOError:
            raise StartError(f"another gateway uses {self._folder}; give each its own {FOLDER_VARIABLE}") from None
        jobs = []
        for path in sorted(self._folder.glob(f"{ID_PREFIX}*.json")):
            try:
                jobs.append(msgspec.json.decode(path.read_bytes(), type=Job))
            except msgspec.DecodeError as error:
                log.warning("%s is not a video job that this release can read, and is left out: %s", path, error)
        for path in self._folder.glob(f"{ID_PREFIX}*"):
            if path.suffix == ".partial" or not path.with_suffix(".json").exists():
                path.unlink()
        return jobs

    def add(self, job: Job, input_image: bytes | None) -> None:
        self._claim()
        if input_image is not None:
            self._write(f"{job.id}.input", input_image)
        self._write(f"{job.id}.json", msgspec.json.encode(job))

    def read_input(self, job: Job) -> bytes:
        return (self._folder / f"{job.id}.input").read_bytes()

    def write_video(self, job: Job, video: bytes) -> None:
        self._write(self.video_path(job).name, video)

    def video_path(self, job: Job) -> Path:
        return self._folder / f"{job.id}.video"

    def end(self, job: Job) -> None:
        self._write(f"{job.id}.json", msgspec.json.encode(job))
        (self._folder / f"{job.id}.input").unlink(missing_ok=True)

    def remove(self, job: Job) -> None:
        for suffix in ("json", "input", "video"):
            (self._folder / f"{job.id}.{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _claim(self) -> None:
        """Creates and locks the folder, unless that is already done."""
        if self._lock and self._folder.exists():  # the user may have emptied the cache
            return
        self.close()
        self._lock = None
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        self._lock = _lock(self._folder)

    def _write(self, name: str, content: bytes) -> None:
        """Writes a file that only its owner can read. The write is atomic, even if the process is killed."""
        descriptor, partial = tempfile.mkstemp(prefix=ID_PREFIX, suffix=".partial", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)
