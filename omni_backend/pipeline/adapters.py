"""The names of a pipeline's adapters. A request tells the stages where its own lies, so they keep no list."""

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
from omni_backend.errors import Code, Reason, RequestError, invalid, shown, unavailable
from omni_backend.host.adapter_files import PEFT_CONFIG, PEFT_FILE, files_of
from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.adapter_copies import copy_adapter, note_use, remove_unused

Loaded = dict[str, LoadedAdapter]
MAX_WAITING_LOADS = 16


class Adapters:
    def __init__(self, pipeline: PipelineConfig, run: RunDir | None = None) -> None:
        """Both public models, and their later instances, find the loaded adapters in `run`."""
        self._fixed = pipeline.adapters
        self._config = pipeline.adapter_stage
        self._request_timeout = pipeline.request_timeout
        self._run = run
        self._file = f"{pipeline.name}.adapters"
        self._own = Loaded()
        self._own_store: tempfile.TemporaryDirectory[str] | None = None
        self._loader = ThreadPoolExecutor(1, "omni-adapters")
        self._waiting_loads = threading.Semaphore(MAX_WAITING_LOADS)

    @property
    def names(self) -> list[str]:
        return [*self._fixed, *self._loaded()]

    def resolve(self, query: Query) -> Query:
        """Adds the location of the request's adapter."""
        name = query.params.lora
        if not name or name in self._fixed:
            return query
        adapter = self._loaded().get(name)
        if adapter is None:
            raise invalid("lora", f"there is no adapter {shown(name)}; there are {', '.join(self.names) or 'none'}")
        return replace(query, adapter=adapter)

    def submit_load(self, load: Callable[[], None]) -> None:
        """Runs `load` on a thread of its own, after the loads that came before."""
        if not self._waiting_loads.acquire(blocking=False):
            raise unavailable(f"the queue is full: {MAX_WAITING_LOADS} adapters are being loaded", Reason.QUEUE_FULL)
        try:
            future = self._loader.submit(load)
        except RuntimeError:  # it has been closed
            raise RequestError(Code.UNAVAILABLE, "the server is shutting down") from None
        future.add_done_callback(lambda _: self._waiting_loads.release())

    def keep(self, query: Query) -> None:
        """Names the adapter that a request has loaded. The request has ended well, so the stages can take it."""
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
        if self._own_store:
            self._own_store.cleanup()

    def load(self, name: str | None, path: str, check: Callable[[], None]) -> LoadedAdapter:
        """Copies and hashes an adapter's files. That is slow, so it belongs in `submit_load`.

        It calls `check` as it goes, which raises to stop it.
        """
        if self._config is None or self._config.lora_folder is None:
            raise invalid("load_lora", "this pipeline has no lora_folder")
        if not name or not name.isprintable() or name in self._fixed:
            raise invalid("lora", "must be a printable name that lora_modules does not have")
        loaded = self._loaded()
        if len(loaded.keys() - {name}) >= self._config.max_loras:
            raise invalid("load_lora", f"max_loras is {self._config.max_loras}; unload another first")
        place, files = _locate(Path(self._config.lora_folder), path)
        deadline = time.monotonic() + self._request_timeout

        def check_with_deadline() -> None:
            check()
            if time.monotonic() > deadline:
                raise RequestError(Code.UNAVAILABLE, "load_lora: its files were not read within request_timeout")

        try:
            store = self._store()
            remove_unused(store, {adapter.version for adapter in loaded.values()}, self._request_timeout)
            copy = copy_adapter(files, store, check_with_deadline)
        except OSError as error:
            cause = f"cannot copy its files to {tempfile.gettempdir()}: {error.strerror}"
            raise RequestError(Code.UNAVAILABLE, f"load_lora: {cause}") from None
        return LoadedAdapter(folder=str(place), version=copy.name, copy=str(copy))

    def _store(self) -> Path:
        """Returns the folder for the copies, which lasts as long as the names do."""
        if self._run:
            return self._run.disk_folder(self._file)
        if self._own_store is None:
            self._own_store = tempfile.TemporaryDirectory()
        return Path(self._own_store.name)

    def _loaded(self) -> Loaded:
        if self._run is None or self._config is None:
            return self._own
        return msgspec.json.decode(next(iter(self._run.marks(self._file)), "{}"), type=Loaded)

    @contextmanager
    def _changing(self) -> Iterator[Loaded]:
        with self._run.turn(self._file) if self._run else nullcontext():
            loaded = self._loaded()
            yield loaded
            if self._run:
                self._run.put(self._file, msgspec.json.encode(loaded))


def _locate(lora_folder: Path, path: str) -> tuple[Path, dict[str, Path]]:
    """Returns an adapter's place and its files. The refusal is the same whatever lies outside `lora_folder`."""
    wanted = f"a folder inside lora_folder that has {PEFT_CONFIG} and {PEFT_FILE}, or a diffusion model's file there"
    refusal = invalid("load_lora", f"must be {wanted}")
    root = lora_folder.resolve()
    try:
        place = (root / path).resolve()
    except (OSError, ValueError, RuntimeError):
        raise refusal from None
    if not place.is_relative_to(root):
        raise refusal
    try:
        files = {name: file.resolve() for name, file in files_of(place).items()}
    except OSError:
        raise refusal from None
    except ValueError as error:
        raise invalid("load_lora", str(error)) from None
    if not all(file.is_relative_to(root) for file in files.values()):
        raise refusal
    return place, files
