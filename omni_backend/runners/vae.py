"""A checkpoint's VAE, as diffusers has it, between pixels and the latents that its transformer knows."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_pruned
from omni_backend.ops.device import Placement, upload


def _make_still(causal: Any) -> None:
    """A causal convolution sees only zeros before the first frame, so its last slice in time is all that counts."""

    def forward(frame: Tensor, before: None = None) -> Tensor:
        return F.conv2d(frame[:, :, 0], causal.weight, causal.bias, padding="same")[:, :, None]

    causal.weight, causal.forward = nn.Parameter(causal.weight[:, :, -1].contiguous(), requires_grad=False), forward


class Vae:
    """Pixels are [3, height, width] from -1 to 1, and a video's [3, frames, height, width]. Threads may share it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        encodes: bool = True,
        decodes: bool = True,
        video: bool = False,
    ) -> None:
        def prune(vae: Any) -> None:
            if not encodes:
                vae.encoder = vae.quant_conv = nn.Identity()
            if not decodes:
                vae.decoder = vae.post_quant_conv = nn.Identity()
            for module in () if video else vae.modules():
                if isinstance(module, nn.Conv3d):
                    _make_still(module)

        self.module = vae = load_pruned(checkpoint, "vae", placement, prune)
        self.weight_bytes = weight_bytes(vae)
        self._device, self._dtype, config = placement.device, placement.dtype, vae.config
        self._still = "z_dim" in config and not video
        self._patch = 2 if hasattr(vae, "bn") else 1  # FLUX.2's statistics are of patches, and so are its latents
        if self._patch > 1:
            mean, deviation = vae.bn.running_mean.float(), (vae.bn.running_var.float() + config.batch_norm_eps).sqrt()
        elif "z_dim" in config:
            mean, deviation = torch.tensor(config.latents_mean), torch.tensor(config.latents_std)
        else:
            mean, deviation = torch.tensor(config.shift_factor or 0.0), torch.tensor(1 / config.scaling_factor)
        blocks = config.get("block_out_channels") or config.dim_mult
        self.scale: int = (config.get("scale_factor_spatial") or 2 ** (len(blocks) - 1)) * self._patch  # of each side
        self.channels: int = (config.get("z_dim") or config.latent_channels) * self._patch**2
        self.frame_stride: int = config.get("scale_factor_temporal") or 1
        self._mean, self._deviation = (x.view(-1, *[1] * (2 + video)).to(self._device) for x in (mean, deviation))

    def encode(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """The likeliest latents, or a sample of them."""
        pixels = upload(pixels, self._device).to(self._dtype)[None]
        posterior = self._own().encode(pixels[:, :, None] if self._still else pixels).latent_dist
        latents = (posterior.sample(generator) if generator else posterior.mode())[0].float()
        latents = latents[:, 0] if self._still else latents
        return ((F.pixel_unshuffle(latents, 2) if self._patch > 1 else latents) - self._mean) / self._deviation

    def decode(self, latents: Tensor) -> Tensor:
        latents = (latents * self._deviation + self._mean).to(self._dtype)
        latents = (F.pixel_shuffle(latents, 2) if self._patch > 1 else latents)[None]
        pixels = self._own().decode(latents[:, :, None] if self._still else latents).sample[0]
        return pixels[:, 0] if self._still else pixels

    def _own(self) -> Any:
        """With the same weights. A video's VAE keeps the frames before in its attributes."""
        return copy.copy(self.module)
