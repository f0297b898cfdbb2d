"""The LoRA adapters of a pipeline that diffusers runs. Its parts have one in use at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from omni_backend.layers.linear import Lora
from omni_backend.loading.adapters import reading_at_start
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.diffusion_adapters import (
    SavedLayer,
    UnknownLayerError,
    denoiser_of,
    match_layers,
    read_layers,
    split_part,
)
from omni_backend.loading.lora_file import pair_tensors
from omni_backend.loading.trainer_names import trainer_names
from omni_backend.runners.dit.adapters import Adapter


class Adapters:
    def __init__(self, pipeline: Any, adapters: dict[str, Checkpoint]) -> None:
        """Takes them out of `adapters`, if diffusers loads adapters into the pipeline's class."""
        self._adapters: dict[str, Adapter] = {}
        self._chosen: tuple[str | None, float] | None = None
        self._hooks = ExitStack()
        if not hasattr(pipeline, "load_lora_weights"):
            return
        for name, place in adapters.items():
            with reading_at_start(name):
                loras = read_adapter(place.folder, _adaptable_parts(pipeline), type(pipeline))
            self._adapters[name] = Adapter(name, {layer: _beside(layer, lora) for layer, lora in loras.items()})
        adapters.clear()

    def choose(self, name: str | None, scale: float) -> None:
        """Applies this adapter, or none, to the steps that follow."""
        if self._chosen == (name, scale):
            return
        self._hooks.close()
        if name:
            self._hooks.enter_context(self._adapters[name].applied(scale))
        self._chosen = (name, scale)


def read_adapter(place: Path, models: Mapping[str, nn.Module], pipeline_class: Any) -> dict[nn.Module, Lora]:
    layers = read_layers(place, models.keys())
    try:
        return match_layers(layers, models)
    except UnknownLayerError:
        if trainer_names(models[denoiser_of(models)]):
            raise
    return match_layers(_renamed_by_diffusers(layers, models, pipeline_class), models)


def _renamed_by_diffusers(
    layers: list[SavedLayer], models: Mapping[str, nn.Module], pipeline_class: Any
) -> list[SavedLayer]:
    """Has diffusers name the layers of a denoiser whose trainers' names we have no table of.

    The scale is already in the matrices, so its converter has no alpha to lose.
    """
    tensors = {}
    for layer in layers:
        tensors[f"{layer.key}.lora_A.weight"] = layer.lora.down
        tensors[f"{layer.key}.lora_B.weight"] = layer.lora.up
    converted = pipeline_class.lora_state_dict(tensors)
    if isinstance(converted, tuple):  # some classes add the alphas
        converted = converted[0]
    renamed = []
    for key, saved in pair_tensors(converted).items():
        part, name = split_part(key, denoiser_of(models), models)
        if part in models:
            renamed.append(SavedLayer(key=key, part=part, name=name, lora=saved.scaled(name, options={})))
    # A converter splits a fused layer's `up` among several layers, and so keeps the number of its values.
    if sum(layer.lora.up.numel() for layer in renamed) < sum(layer.lora.up.numel() for layer in layers):
        raise ValueError(f"it has weights for which {pipeline_class.__name__} knows no layer")
    return renamed


def _adaptable_parts(pipeline: Any) -> dict[str, nn.Module]:
    return {
        name: part
        for name, part in pipeline.components.items()
        if isinstance(part, nn.Module) and (name in pipeline._lora_loadable_modules or name.startswith("text_encoder"))
    }


def _beside(layer: Any, lora: Lora) -> Lora:
    """Gives the matrices the device and the dtype of the layer's weight."""
    return Lora(lora.down.to(layer.weight), lora.up.to(layer.weight))
