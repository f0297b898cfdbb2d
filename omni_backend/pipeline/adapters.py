"""Keeps the names of a pipeline's adapters, and loads and unloads adapters while the server runs.

Each request tells the stages where its adapter's files are, so the stages keep no list of names.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
from msgspec.structs import replace

from omni_backend.config.query import LoadedAdapter, Query
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import Reason, invalid, shown, unavailable
from omni_backend.host.adapter_files import PEFT_CONFIG, PEFT_FILE, files_of
from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.adapter_copies import copy_adapter, note_use, remove_unused

Loaded = dict[str, LoadedAdapter]
MAX_WAITING_LOADS = 16


class Adapters:
    def __init__(self, pipeline: PipelineConfig, run: RunDir | None = None) -> None:
        """With `run`, the loaded adapters are shared by both public models and survive a reload."""
        self._static = pipeline.adapters  # those of lora_modules
        self._config = pipeline.adapter_stage
        self._request_timeout = pipeline.request_timeout
        self._run = run
        self._note = f"{pipeline.name}.adapters"
        self._loaded_in_process = Loaded()
        self._temporary_store: tempfile.TemporaryDirectory[str] | None = None
        self._loader = ThreadPoolExecutor(max_workers=1, thread_name_prefix="omni-adapters")
        self._waiting_loads = threading.Semaphore(MAX_WAITING_LOADS)

    @property
    def names(self) -> list[str]:
        return [*self._static, *self._loaded()]

    def resolve(self, query: Query) -> Query:
        """Returns the query with the location of its adapter, if that was loaded while the server ran."""
        name = query.params.lora
        if not name or name in self._static:
            return query
        adapter = self._loaded().get(name)
        if adapter is None:
            known = ", ".join(self.names) or "none"
            raise invalid("lora", f"there is no adapter {shown(name)}; there are {known}")
        return replace(query, adapter=adapter)

    def submit_load(self, load: Callable[[], None]) -> None:
        """Runs `load` on a thread of its own, after the loads that came before."""
        if not self._waiting_loads.acquire(blocking=False):
            raise unavailable(f"the queue is full: {MAX_WAITING_LOADS} adapters are being loaded", Reason.QUEUE_FULL)
        try:
            future = self._loader.submit(load)
        except RuntimeError:  # The thread pool has been shut down.
            raise unavailable("the server is shutting down") from None
        future.add_done_callback(lambda _: self._waiting_loads.release())

    def keep(self, query: Query) -> None:
        """Registers a query's new adapter under its name. The query has succeeded, so the stages accept the adapter."""
        if query.params.lora and query.adapter:
            with self._changing() as loaded:
                if replaced := loaded.get(query.params.lora):
                    note_use(Path(replaced.copy))
                loaded[query.params.lora] = query.adapter

    def unload(self, name: str | None) -> None:
        with self._changing() as loaded:
            adapter = loaded.pop(name or "", None)
            if adapter is None:
                raise invalid("lora", f"no adapter {shown(name)} has been loaded while serving")
            note_use(Path(adapter.copy))

    def close(self) -> None:
        """Waits until each load has answered its client."""
        self._loader.shutdown()
        if self._temporary_store:
            self._temporary_store.cleanup()

    def load(self, name: str | None, path: str, check: Callable[[], None]) -> LoadedAdapter:
        """Copies and hashes an adapter's files. That is slow, so it belongs in `submit_load`.

        It calls `check` as it goes, which raises to stop it.
        """
        if self._config is None or self._config.lora_folder is None:
            raise invalid("load_lora", "this pipeline has no lora_folder")
        if not name or not name.isprintable() or name in self._static:
            raise invalid("lora", "must be a printable name that lora_modules does not have")
        loaded = self._loaded()
        if len(loaded.keys() - {name}) >= self._config.max_loras:
            raise invalid("load_lora", f"max_loras is {self._config.max_loras}; unload another first")
        location, files = _locate(Path(self._config.lora_folder), path)
        deadline = time.monotonic() + self._request_timeout

        def check_with_deadline() -> None:
            check()
            if time.monotonic() > deadline:
                raise unavailable("load_lora: its files were not read within request_timeout")

        try:
            store = self._store()
            versions_in_use = {adapter.version for adapter in loaded.values()}
            remove_unused(store, versions_in_use, grace_seconds=self._request_timeout)
            copy = copy_adapter(files, store, check_with_deadline)
        except OSError as error:
            cause = f"cannot copy its files to {tempfile.gettempdir()}: {error.strerror}"
            raise unavailable(f"load_lora: {cause}") from None
        return LoadedAdapter(folder=str(location), version=copy.name, copy=str(copy))

    def _store(self) -> Path:
        """Returns the folder for the copies, which lasts as long as the names do."""
        if self._run:
            return self._run.disk_folder(self._note)
        if self._temporary_store is None:
            self._temporary_store = tempfile.TemporaryDirectory()
        return Path(self._temporary_store.name)

    def _loaded(self) -> Loaded:
        if self._run is None or self._config is None:
            return self._loaded_in_process
        notes = self._run.marks(self._note)
        return msgspec.json.decode(notes[0], type=Loaded) if notes else {}

    @contextmanager
    def _changing(self) -> Iterator[Loaded]:
        """Yields the loaded adapters under a lock between processes, and stores the changes."""
        with self._run.turn(self._note) if self._run else nullcontext():
            loaded = self._loaded()
            yield loaded
            if self._run:
                self._run.put(self._note, msgspec.json.encode(loaded))


def _locate(lora_folder: Path, path: str) -> tuple[Path, dict[str, Path]]:
    """Returns an adapter's resolved path and its files.

    Each path that leads outside `lora_folder` gets the same refusal, so that a client learns nothing of other files.
    """
    wanted = f"a folder inside lora_folder that has {PEFT_CONFIG} and {PEFT_FILE}, or a diffusion model's file there"
    refusal = invalid("load_lora", f"must be {wanted}")
    root = lora_folder.resolve()
    try:
        location = (root / path).resolve()
    except (OSError, ValueError, RuntimeError):
        raise refusal from None
    if not location.is_relative_to(root):
        raise refusal
    try:
        files = {name: file.resolve() for name, file in files_of(location).items()}
    except OSError:
        raise refusal from None
    except ValueError as error:
        raise invalid("load_lora", str(error)) from None
    if not all(file.is_relative_to(root) for file in files.values()):
        raise refusal
    return location, files
