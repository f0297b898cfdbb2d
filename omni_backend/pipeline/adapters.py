"""The names of a pipeline's adapters. A request tells the stages where its own lies, so they keep no list."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
from msgspec.structs import replace

from omni_backend.config.query import LoadedAdapter, Query
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import invalid, shown
from omni_backend.host.adapter_files import FILES, files_of, version_of
from omni_backend.host.rundir import RunDir

Loaded = dict[str, LoadedAdapter]


class Adapters:
    def __init__(self, pipeline: PipelineConfig, run: RunDir | None = None) -> None:
        """Both public models, and their later lives, find the loaded ones in `run`."""
        self._fixed, self._config, self._run = pipeline.adapters, pipeline.adapter_stage, run
        self._file, self._own = f"{pipeline.name}.adapters", Loaded()

    @property
    def names(self) -> list[str]:
        return [*self._fixed, *self._loaded()]

    def resolve(self, query: Query) -> Query:
        name, path = query.params.lora, query.params.load_lora
        if path is not None:
            return replace(query, adapter=self._locate(name, path))
        if not name or name in self._fixed:
            return query
        if (adapter := self._loaded().get(name)) is None:
            raise invalid("lora", f"there is no adapter {shown(name)}; there are {', '.join(self.names) or 'none'}")
        return replace(query, adapter=adapter)

    def keep(self, query: Query) -> None:
        """Of a request that has ended well, and so has shown that the stages can take the adapter that it loads."""
        if query.params.load_lora is not None and query.params.lora and query.adapter:
            with self._changing() as loaded:
                loaded[query.params.lora] = query.adapter

    def unload(self, name: str | None) -> None:
        with self._changing() as loaded:
            if loaded.pop(name or "", None) is None:
                raise invalid("lora", f"no adapter {shown(name)} has been loaded while serving")

    def _locate(self, name: str | None, path: str) -> LoadedAdapter:
        if self._config is None or self._config.lora_folder is None:
            raise invalid("load_lora", "this pipeline has no lora_folder")
        if not name or not name.isprintable() or name in self._fixed:
            raise invalid("lora", "must be a printable name that lora_modules does not have")
        if len(self._loaded().keys() - {name}) >= self._config.max_loras:
            raise invalid("load_lora", f"max_loras is {self._config.max_loras}; unload another first")
        root = Path(self._config.lora_folder).resolve()
        try:
            folder = (root / path).resolve()
            if not all(file.resolve().is_relative_to(root) for file in (folder, *files_of(folder))):
                raise ValueError
            return LoadedAdapter(str(folder), version_of(folder))
        except (OSError, ValueError, RuntimeError):  # the same words, whatever lies outside
            wanted = f"a folder inside lora_folder that has {' and '.join(FILES)}, or a diffusion model's file there"
            raise invalid("load_lora", f"must be {wanted}") from None

    def _loaded(self) -> Loaded:
        if self._run is None or self._config is None:
            return self._own
        return msgspec.json.decode(next(iter(self._run.marks(self._file)), "{}"), type=Loaded)

    @contextmanager
    def _changing(self) -> Iterator[Loaded]:
        with self._run.turn(self._file) if self._run else nullcontext():
            yield (loaded := self._loaded())
            if self._run:
                self._run.put(self._file, msgspec.json.encode(loaded))
