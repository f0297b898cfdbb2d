"""Loads a pipeline's parts, and prepares its models for the stage: our linear layers, offloading and VAE tiles."""

import logging
from dataclasses import replace
from typing import Any

import accelerate
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn

from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part
from omni_backend.loading.weights import DummyWeights
from omni_backend.models.diffusers_backend.call import suspend_at_calls
from omni_backend.models.diffusers_backend.linear import replace_linears
from omni_backend.models.diffusers_backend.offload import DenoiserOffloader
from omni_backend.ops.device import Placement

log = logging.getLogger(__name__)

HEAD_DIM = 64  # `Kernels` needs one to choose an attention kernel, which this backend does not use
_DENOISER_PACKAGES = ("diffusers.models.transformers.", "diffusers.models.unets.")


def is_denoiser(part: Any) -> bool:
    return isinstance(part, nn.Module) and type(part).__module__.startswith(_DENOISER_PACKAGES)


class Parts:
    """Loads each part once, for all pipelines of a stage."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._checkpoint = checkpoint
        self._placement = placement
        self._loaded: dict[str, Any] = {}
        has_our_layers = placement.quantization or placement.uses_native
        self.kernels = Kernels(placement, HEAD_DIM) if has_our_layers else None
        self.weight_bytes = 0
        self.offloadable_bytes = 0  # the part of `weight_bytes` that `cpu_offload` keeps in host memory

    @property
    def denoisers(self) -> list[nn.Module]:
        return [part for part in self._loaded.values() if is_denoiser(part)]

    def get(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> Any:
        placement = self._placement
        # The GPU may have no room for a model before it is offloaded.
        starts_on_host = placement.device.type == "cuda" and placement.offloads
        first_placement = replace(placement, device=torch.device("cpu")) if starts_on_host else placement
        # In any other layout, a CPU reorders each convolution's input.
        channels_last = (UNet2DConditionModel, AutoencoderKL) if placement.uses_native else ()
        part = load_part(self._checkpoint, name, first_placement, self._put_in_our_layers, channels_last)
        if not isinstance(part, nn.Module):
            return part
        if hasattr(part, "use_tiling"):
            _decode_in_tiles_if_out_of_memory(part)

        size = weight_bytes(part)
        self.weight_bytes += size
        is_encoder = "text_encoder" in name
        if is_encoder or is_denoiser(part):
            self.offloadable_bytes += size
        if placement.offloads and is_encoder:
            return accelerate.cpu_offload(part, placement.device)
        if placement.offloads and is_denoiser(part):
            DenoiserOffloader(part, placement.device)  # its hooks keep it alive
        if starts_on_host:
            part.to(placement.device)
        if is_denoiser(part):
            suspend_at_calls(part)
        return part

    def _put_in_our_layers(self, part: nn.Module) -> None:
        if is_denoiser(part) and self.kernels:
            replace_linears(part, self._layer_loader(self.kernels))

    def _layer_loader(self, kernels: Kernels) -> LayerLoader:
        """Returns a loader for layers that are given their weights, and so read none through it."""
        no_weights = DummyWeights(self._placement.device, self._placement.dtype)
        return LayerLoader(no_weights, "", self._placement, kernels, Collectives(None))


def _decode_in_tiles_if_out_of_memory(vae: Any) -> None:
    """Makes a VAE try again with its own tiling. Tiles change the pixels a little, so they are not the first choice."""
    decode = vae.decode

    def decode_or_tile(*args: Any, **kwargs: Any) -> Any:
        try:
            return decode(*args, **kwargs)
        except torch.OutOfMemoryError:
            if vae.use_tiling:
                raise
            log.warning("the VAE has run out of memory, and decodes this output in tiles")
        vae.enable_tiling()
        try:
            return decode(*args, **kwargs)
        finally:
            vae.disable_tiling()

    vars(vae)["decode"] = decode_or_tile
