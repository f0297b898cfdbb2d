"""Finds a stage's checkpoint. Whatever its configs can refuse is refused before a weight is fetched."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError
from omni_backend.host.adapter_files import files_of
from omni_backend.loading.checkpoint import Checkpoint, SpareAdapters
from omni_backend.loading.variants import check_variant, variants_in
from omni_backend.models.registry import find_family


def lacks_weights(pipeline: PipelineConfig, stage: str) -> bool:
    """Tells whether `locate` has yet to fetch the stage's weights."""
    config = pipeline.stages[stage]
    family, _, checkpoint = find_family(pipeline, stage)
    if family.locate or config.load_format == "dummy":
        return False
    return not _has_weights(checkpoint.files(family.weights), config.variant)


def _has_weights(files: list[Path], variant: str | None) -> bool:
    if variant:
        return variant in variants_in(map(str, files))
    return bool(files)


def locate(pipeline: PipelineConfig, stage: str) -> tuple[str, Checkpoint]:
    """Fetches a stage's weights and adapters. Returns the module that loads the stage, and the checkpoint."""
    config = pipeline.stages[stage]
    family, module, checkpoint = find_family(pipeline, stage)
    if config.load_format == "dummy":
        if not family.loads_dummy:
            raise StartError(f"load_format: the model of stage {stage} has no dummy weights")
        if config.variant:
            raise StartError("variant: has no effect on dummy weights")
        return module, replace(checkpoint, dummy=True)
    if family.locate:
        checkpoint = family.locate(pipeline.model_of(stage), config)
        if config.variant:
            check_variant([str(path) for path in checkpoint.files(family.weights)], config.variant)
    else:
        if family.loads_dummy and not _has_weights(checkpoint.files(family.weights), config.variant):
            from omni_backend.worker.load_runner import load_on_meta  # the command line needs torch only for this

            load_on_meta(module, checkpoint, pipeline, stage)  # refuses a bad config before the download
        checkpoint = Checkpoint.locate(pipeline.model_of(stage), family.configs + family.weights, config.variant)
    adapters = locate_adapters(config)
    if config.lora_folder and not Path(config.lora_folder).is_dir():
        raise StartError(f"lora_folder: there is no folder {config.lora_folder}")
    spare = SpareAdapters(config.max_loras, config.max_lora_rank) if config.lora_folder else None
    return module, replace(checkpoint, adapters=adapters, spare=spare, variant=config.variant)


def locate_adapters(config: StageConfig) -> dict[str, Checkpoint]:
    adapters = {}
    for name, place in (config.lora_modules or {}).items():
        try:
            adapters[name] = Checkpoint(Path(place)) if Path(place).is_file() else Checkpoint.locate(place)
            for path in files_of(adapters[name].folder).values():
                path.open("rb").close()  # so that a file that cannot be read is reported under this setting
        except (StartError, OSError, ValueError) as error:
            raise StartError(f"lora_modules.{name}: {str(error).removeprefix('model: ')}") from None
    return adapters


def saved_adapter_elements(config: StageConfig) -> int:
    """Counts the elements in the files of a stage's `lora_modules`. Only their headers are read."""
    count = 0
    for adapter in locate_adapters(config).values():
        for path in files_of(adapter.folder).values():
            # This skips a config, and a broken file, which the stage will refuse.
            with suppress(SafetensorError), safe_open(path, "numpy") as file:
                count += sum(prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count
