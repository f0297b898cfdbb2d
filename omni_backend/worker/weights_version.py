"""Tells whether two workers have the same weights, without reading any."""

from contextlib import suppress
from pathlib import Path

from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.adapter_files import version_of
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.sharing.origin import Origin, derive, origin_of_files
from omni_backend.sharing.store import shared_fact
from omni_backend.worker.code_version import code_version


def files_version(checkpoint: Checkpoint) -> Origin:
    """Changes whenever one of the checkpoint's weights files or configs is written or replaced."""
    files = origin_of_files([*checkpoint.config_files(), *checkpoint.weights_files()])
    return derive(files, checkpoint.folder, checkpoint.dummy)


def checkpoint_version(pipeline: PipelineConfig, stage: str) -> str:
    """Identifies a stage's checkpoint and the code that loads it for the memory plan, also before it is downloaded.

    A server pins a checkpoint of the hub to one commit, so only a folder can change.
    """
    if stage not in pipeline.model_stages:
        return ""
    config = pipeline.stages[stage]
    model = pipeline.model_of(stage)
    if Path(model).is_dir():
        checkpoint = Checkpoint(Path(model).resolve(), dummy=config.load_format == "dummy", variant=config.variant)
        with suppress(StartError, OSError):  # the stage will report what is wrong with it
            return repr((files_version(checkpoint), code_version()))
    return repr((model, config.variant, config.load_format, code_version()))


def digest_of(checkpoint: Checkpoint) -> str:
    """Returns the checkpoint's digest. That reads samples of the weights, so only the first worker computes it."""
    adapters = {name: version_of(adapter.folder) for name, adapter in sorted(checkpoint.adapters.items())}
    return shared_fact(derive("digest", files_version(checkpoint), adapters), checkpoint.digest)
