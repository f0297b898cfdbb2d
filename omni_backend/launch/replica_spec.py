"""Describes one replica of a stage, so that another host of a Ray cluster can run it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from huggingface_hub import hf_hub_download
from msgspec.structs import replace

from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError, shown
from omni_backend.functions.sources import SourceFiles, source_files, write_source_files
from omni_backend.loading.checkpoint import Checkpoint, first_line
from omni_backend.loading.hub import repository_of
from omni_backend.models.registry import find_family


@dataclass(frozen=True)
class Source:
    """Names a stage's checkpoint: a folder that every host has, or files of one revision on the hub."""

    model: str
    revision: str | None = None
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, pipeline: PipelineConfig, stage: str, folder: Path) -> "Source":
        """Describes the checkpoint that this host has in `folder`."""
        if Path(pipeline.model_of(stage)).is_dir():
            return cls(str(folder))
        family = find_family(pipeline, stage)[0]
        checkpoint = Checkpoint(folder)
        if family.files:
            files = family.files(checkpoint, pipeline.stages[stage])
        else:
            files = [str(path.relative_to(folder)) for path in checkpoint.files(family.configs + family.weights)]
        return cls(repository_of(pipeline.model_of(stage)), folder.name, tuple(files))

    def fetch(self) -> Path:
        """Returns the checkpoint's folder on this host, after downloading it if it is from the hub."""
        if self.revision is None:
            if not Path(self.model).is_dir():
                raise StartError(f"model: there is no folder {self.model}; every host needs it at the same path")
            return Path(self.model)
        try:
            paths = [Path(hf_hub_download(self.model, name, revision=self.revision)) for name in self.files]
        except Exception as error:  # the hub's errors share no base class
            cause = first_line(error)
            raise StartError(f"model: the hub did not give {shown(self.model)} at {self.revision}: {cause}") from None
        depth = self.files[0].count("/")  # how many folders deep the first file is in the checkpoint
        return paths[0].parents[depth]


def source_of(given: PipelineConfig, local: PipelineConfig, stage: str) -> Source | SourceFiles:
    """Returns what another host needs for a stage. `local` has this host's folders as its models."""
    if given.role(stage) is Role.FUNCTION:
        return source_files(given.stages[stage])
    return Source.of(given, stage, Path(local.model_of(stage)))


@dataclass(frozen=True)
class ReplicaSpec:
    settings: bytes  # the pipeline as JSON, because pickling would make its defaults look as if the user had set them
    stage: str
    replica: int
    source: Source | SourceFiles  # the checkpoint, or the modules of a function
    devices: str
    secret: bytes = field(repr=False)
    pins: dict[str, str] = field(default_factory=dict)  # the revisions that the driver has from the hub

    @cached_property
    def pipeline(self) -> PipelineConfig:
        """Returns the pipeline as the driver has it, with the driver's folders as its stages' models."""
        return msgspec.json.decode(self.settings, type=PipelineConfig)

    @property
    def model(self) -> str:
        return self.pipeline.stage_model(self.stage, self.replica)

    def on_this_host(self, function_folder: Path | None = None) -> PipelineConfig:
        """Returns the pipeline with this host's folders, and with this replica as the only user of the visible GPUs.

        If the stage is a function, this writes its modules to `function_folder`.
        """
        stages = {name: self._on_this_host(name) for name in self.pipeline.stages}
        own = stages[self.stage]
        if isinstance(self.source, Source):
            folder = str(self.source.fetch())
            for name in self.pipeline.model_stages:
                if stages[name].model == own.model:
                    stages[name] = replace(stages[name], model=folder)
        else:
            assert function_folder
            write_source_files(self.source, function_folder)
            stages[self.stage] = replace(own, function_folder=str(function_folder))
        return replace(self.pipeline, stages=stages)

    def _on_this_host(self, name: str) -> StageConfig:
        stage = replace(self.pipeline.stages[name], num_replicas=1, function_folder=None)
        if self.pipeline.role(name) in (Role.SPEAK, Role.TRITON_MODEL):  # They have no setting `devices`.
            return stage
        if name == self.stage:
            return replace(stage, devices=self.devices)
        return replace(stage, devices="cpu", gpu_memory_utilization=None)
