"""Converts between pixels and the normalized latents of a diffusion transformer, with diffusers' own VAE."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_pruned
from omni_backend.ops.device import Placement, upload

FLUX2_PATCH = 2  # FLUX.2's statistics are those of patches of latents, and its transformer takes such patches


class Vae:
    """Encodes and decodes one image or video at a time. Threads may share it.

    An image's pixels are [3, height, width], from -1 to 1. A video's are [3, frames, height, width].
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        encodes: bool = True,
        decodes: bool = True,
        video: bool = False,
    ) -> None:
        prune = partial(_prune, encodes=encodes, decodes=decodes, video=video)
        self.module = load_pruned(checkpoint, "vae", placement, prune)
        self.weight_bytes = weight_bytes(self.module)
        self._device = placement.device
        self._dtype = placement.dtype
        config = self.module.config
        self._adds_time_axis = _is_video_vae(self.module) and not video  # it takes an image as a video of one frame
        self._patch = FLUX2_PATCH if hasattr(self.module, "bn") else 1

        resolutions = len(config.get("block_out_channels") or config.dim_mult)
        own_scale = config.get("scale_factor_spatial") or 2 ** (resolutions - 1)
        own_channels = config.get("z_dim") or config.latent_channels
        self.scale: int = own_scale * self._patch  # the pixels along each side of one latent
        self.channels: int = own_channels * self._patch**2
        self.frame_stride: int = config.get("scale_factor_temporal") or 1

        mean, deviation = _latent_statistics(self.module)
        by_channel = (-1, 1, 1, 1) if video else (-1, 1, 1)
        self._mean = mean.view(by_channel).to(self._device)
        self._deviation = deviation.view(by_channel).to(self._device)

    def encode(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Returns the likeliest latents or, with a generator, a sample of them."""
        pixels = upload(pixels, self._device).to(self._dtype)
        posterior = self._module_for_call().encode(self._as_batch(pixels)).latent_dist
        batch = posterior.sample(generator) if generator else posterior.mode()
        latents = self._from_batch(batch).float()
        if self._patch > 1:
            latents = F.pixel_unshuffle(latents, self._patch)
        return (latents - self._mean) / self._deviation

    def decode(self, latents: Tensor) -> Tensor:
        latents = (latents * self._deviation + self._mean).to(self._dtype)
        if self._patch > 1:
            latents = F.pixel_shuffle(latents, self._patch)
        batch = self._module_for_call().decode(self._as_batch(latents)).sample
        return self._from_batch(batch)

    def _as_batch(self, x: Tensor) -> Tensor:
        return x[None, :, None] if self._adds_time_axis else x[None]

    def _from_batch(self, batch: Tensor) -> Tensor:
        return batch[0, :, 0] if self._adds_time_axis else batch[0]

    def _module_for_call(self) -> Any:
        """Copies the module without its weights, since a video VAE keeps the previous frames in its attributes."""
        return copy.copy(self.module)


def _is_video_vae(vae: Any) -> bool:
    """Tells whether this is Wan's VAE, which Qwen-Image uses too."""
    return "z_dim" in vae.config


def _latent_statistics(vae: Any) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation of the latents, for each channel or for all."""
    config = vae.config
    if hasattr(vae, "bn"):
        variance = vae.bn.running_var.float() + config.batch_norm_eps
        return vae.bn.running_mean.float(), variance.sqrt()
    if _is_video_vae(vae):
        return torch.tensor(config.latents_mean), torch.tensor(config.latents_std)
    return torch.tensor(config.shift_factor or 0.0), torch.tensor(1 / config.scaling_factor)


def _prune(vae: Any, encodes: bool, decodes: bool, video: bool) -> None:
    """Removes the weights that this stage does not need."""
    if not encodes:
        vae.encoder = nn.Identity()
        vae.quant_conv = nn.Identity()
    if not decodes:
        vae.decoder = nn.Identity()
        vae.post_quant_conv = nn.Identity()
    if not video:
        for module in vae.modules():
            if isinstance(module, nn.Conv3d):
                _reduce_to_one_frame(module)


def _reduce_to_one_frame(convolution: Any) -> None:
    """Turns a causal 3D convolution into a 2D one.

    It sees only zeros before the first frame, so for an image only the last slice in time of its weight counts.
    """

    def forward(frame: Tensor, previous_frames: None = None) -> Tensor:
        return F.conv2d(frame[:, :, 0], convolution.weight, convolution.bias, padding="same")[:, :, None]

    convolution.weight = nn.Parameter(convolution.weight[:, :, -1], requires_grad=False)
    convolution.forward = forward
