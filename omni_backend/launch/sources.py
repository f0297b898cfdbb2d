"""Turns a command's arguments into pipelines. An argument is a kind of pipeline, a pipeline file or a model."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from omni_backend.config.roles import KINDS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import check_hub_id
from omni_backend.models.registry import kind_of_model, open_pipeline

_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_TYPO_SIMILARITY = 0.7


def open_pipelines(
    sources: Sequence[str], model: str | None, overrides: Sequence[str], repositories: Sequence[Path] = ()
) -> list[PipelineConfig]:
    """Opens a pipeline for each source. `model` comes from `--model`, which allows only one pipeline."""
    if model is not None:
        if len(sources) > 1:
            raise StartError("--model: with several pipelines, name each one's model in its file")
        if sources and _is_model(sources[0]):
            raise StartError(f"--model: give one model, and {shown(sources[0])} is another")
        model = os.path.expanduser(model)
        source = sources[0] if sources else kind_of_model(model)
        return [open_pipeline(source, model, overrides, repositories)]

    pipelines = []
    for source in sources or ["image"]:
        if _is_model(source):
            pipelines += open_pipelines([], source, overrides)
        else:
            pipelines.append(open_pipeline(source, None, overrides, repositories))
    return pipelines


def _is_model(source: str) -> bool:
    """Tells whether a source names a model.

    A mistyped kind or a missing file does not count as one, so its error speaks of pipelines and the hub is not asked.
    """
    path = os.path.expanduser(source)
    if source in KINDS:
        return False
    if os.path.exists(path):
        return os.path.isdir(path)
    if source.endswith(_FILE_SUFFIXES):
        return False
    return "/" in source or not difflib.get_close_matches(source, KINDS, cutoff=_TYPO_SIMILARITY)


def check_paths(pipeline: PipelineConfig) -> None:
    """Raises if a path in the settings does not exist. This neither asks the hub nor reads a checkpoint."""
    for name, stage in pipeline.model_stages.items():
        if not os.path.isdir(pipeline.model_of(name)):
            check_hub_id(pipeline.model_of(name))
        if stage.lora_folder and not os.path.isdir(stage.lora_folder):
            raise StartError(f"lora_folder: there is no folder {stage.lora_folder}")
        if stage.chat_template and not os.path.isfile(stage.chat_template):
            raise StartError(f"chat_template: there is no file {stage.chat_template}")
        for adapter, path in (stage.lora_modules or {}).items():
            _check_adapter(adapter, path)


def _check_adapter(name: str, path: str) -> None:
    if os.path.exists(path):
        return
    try:
        check_hub_id(path)
    except StartError:
        raise StartError(f"lora_modules.{name}: there is no file or folder {shown(path)}") from None
