"""Reads the LoRA adapters of a pipeline that diffusers runs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from omni_backend.layers.lora.update import LayerUpdate
from omni_backend.loading.adapters import AdapterFiles
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.diffusion_adapters import (
    SavedLayer,
    UnknownLayerError,
    denoiser_of,
    diffusion_adapters,
    match_layers,
    split_part,
)
from omni_backend.loading.lora_file import pair_tensors
from omni_backend.loading.trainer_names import trainer_names


def pipeline_adapters(checkpoint: Checkpoint, pipeline: Any) -> AdapterFiles | None:
    """Describes the pipeline's adapters, or returns None if diffusers loads none into its class."""
    if not hasattr(pipeline, "load_lora_weights"):
        return None
    models = {}
    for name, part in pipeline.components.items():
        is_adaptable = name in pipeline._lora_loadable_modules or name.startswith("text_encoder")
        if is_adaptable and isinstance(part, nn.Module):
            models[name] = part
    return diffusion_adapters(checkpoint, models.keys(), models, match=partial(match_any_names, type(pipeline)))


def match_any_names(
    pipeline_class: Any, layers: list[SavedLayer], models: Mapping[str, nn.Module], max_rank: int | None = None
) -> dict[nn.Module, LayerUpdate]:
    """Finds an adapter's layers by our tables of trainers' names, or else through diffusers' converter."""
    try:
        return match_layers(layers, models, max_rank)
    except UnknownLayerError:
        if trainer_names(models[denoiser_of(models)]):
            raise
    return match_layers(_renamed_by_diffusers(layers, models, pipeline_class), models, max_rank)


def _renamed_by_diffusers(
    layers: list[SavedLayer], models: Mapping[str, nn.Module], pipeline_class: Any
) -> list[SavedLayer]:
    """Has diffusers name the layers. The scale is already in the matrices, so its converter has no alpha to lose."""
    tensors = {}
    for layer in layers:
        update = layer.update
        if update.lora is None or update.weight is not None or update.bias is not None:
            raise ValueError(f"it changes a bias or a whole weight, and {pipeline_class.__name__} converts only LoRA")
        tensors[f"{layer.key}.lora_A.weight"] = update.lora.down
        tensors[f"{layer.key}.lora_B.weight"] = update.lora.up
    converted = pipeline_class.lora_state_dict(tensors)
    if isinstance(converted, tuple):  # some classes add the alphas
        converted = converted[0]
    renamed = []
    for key, saved in pair_tensors(converted).items():
        part, name = split_part(key, denoiser_of(models), models)
        if part in models:
            renamed.append(SavedLayer(key=key, part=part, name=name, update=saved.scaled(name, options={})))
    # A converter splits a fused layer's `up` among several layers, and so keeps the number of its values.
    if _up_values(renamed) < _up_values(layers):
        raise ValueError(f"it has weights for which {pipeline_class.__name__} knows no layer")
    return renamed


def _up_values(layers: list[SavedLayer]) -> int:
    return sum(layer.update.lora.up.numel() for layer in layers if layer.update.lora)
