"""HunyuanImage-3's VAE, which takes an image as a short still video.

diffusers' Hunyuan VAEs are causal or two-dimensional, and this one is neither. The modules' names are the checkpoint's.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _conv(inputs: int, outputs: int, kernel_size: int = 3) -> nn.Conv3d:
    return nn.Conv3d(inputs, outputs, kernel_size, padding=kernel_size // 2)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _named_sequence(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def _shortcut(x: Tensor, channels: int) -> Tensor:
    """Changes the number of channels without weights: it averages neighbours, or repeats each channel."""
    if channels < x.shape[1]:
        return x.unflatten(1, (channels, -1)).mean(2)
    return x.repeat_interleave(channels // x.shape[1], dim=1)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = _norm(channels)
        self.conv1 = _conv(channels, channels)
        self.norm2 = _norm(channels)
        self.conv2 = _conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x)))
        hidden = self.conv2(F.silu(self.norm2(hidden)))
        return x + hidden


class _AttentionBlock(nn.Module):
    """Attends over all positions, with one head."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _norm(channels)
        self.q = _conv(channels, channels, kernel_size=1)
        self.k = _conv(channels, channels, kernel_size=1)
        self.v = _conv(channels, channels, kernel_size=1)
        self.proj_out = _conv(channels, channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q = _as_one_head(self.q(normed))
        k = _as_one_head(self.k(normed))
        v = _as_one_head(self.v(normed))
        attended = F.scaled_dot_product_attention(q, k, v)
        return x + self.proj_out(attended.mT.reshape(x.shape))


def _as_one_head(x: Tensor) -> Tensor:
    """Turns [batch, channels, frames, height, width] into [batch, 1, positions, channels]."""
    return x.flatten(2).mT[:, None].contiguous()


class _Downsample(nn.Module):
    """Folds each block of `frames` by 2 by 2 positions into the channels."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs // (4 * frames))
        self._frames = frames

    def forward(self, x: Tensor) -> Tensor:
        folded = self._fold(self.conv(x))
        return folded + _shortcut(self._fold(x), folded.shape[1])

    def _fold(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, self._frames))
        return blocks.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class _Upsample(nn.Module):
    """Unfolds each position's channels into a block of `frames` by 2 by 2 positions."""

    def __init__(self, inputs: int, outputs: int, frames: int) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs * 4 * frames)
        self._frames = frames

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x) + _shortcut(x, self.conv.out_channels)
        blocks = x.unflatten(1, (self._frames, 2, 2, -1))
        return blocks.permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _middle(channels: int) -> nn.Sequential:
    return _named_sequence(
        block_1=_ResidualBlock(channels), attn_1=_AttentionBlock(channels), block_2=_ResidualBlock(channels)
    )


def _level(channels: int, num_blocks: int) -> nn.Sequential:
    return _named_sequence(block=nn.Sequential(*(_ResidualBlock(channels) for _ in range(num_blocks))))


def _frames_folded(config: dict[str, Any]) -> list[int]:
    """Returns the frames that each downsampling folds into one. Only the last ones shorten time."""
    spatial_halvings = config["ffactor_spatial"].bit_length() - 1
    temporal_halvings = config["ffactor_temporal"].bit_length() - 1
    return [1] * (spatial_halvings - temporal_halvings) + [2] * temporal_halvings


class Encoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        channels = config["block_out_channels"]
        levels = [_level(count, config["layers_per_block"]) for count in channels]
        for index, frames in enumerate(_frames_folded(config)):
            levels[index].add_module("downsample", _Downsample(channels[index], channels[index + 1], frames))
        self.conv_in = _conv(3, channels[0])
        self.down = nn.Sequential(*levels)
        self.mid = _middle(channels[-1])
        self.norm_out = _norm(channels[-1])
        self.conv_out = _conv(channels[-1], 2 * config["latent_channels"])
        self._frames = config["ffactor_temporal"]
        self._scaling_factor = config.get("scaling_factor") or 1

    def forward(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """Samples the latents of [3, height, width] with this noise."""
        video = pixels[None, :, None].expand(-1, -1, self._frames, -1, -1)
        x = self.mid(self.down(self.conv_in(video)))
        moments = self.conv_out(F.silu(self.norm_out(x))) + _shortcut(x, self.conv_out.out_channels)
        mean, log_variance = moments[0, :, 0].chunk(2)
        std = (log_variance.clamp(-30, 20) / 2).exp()
        return torch.addcmul(mean, std, noise) * self._scaling_factor


class Decoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        channels = config["block_out_channels"][::-1]
        levels = [_level(count, config["layers_per_block"] + 1) for count in channels]
        for index, frames in enumerate(reversed(_frames_folded(config))):
            levels[index].add_module("upsample", _Upsample(channels[index], channels[index + 1], frames))
        self.conv_in = _conv(config["latent_channels"], channels[0])
        self.mid = _middle(channels[0])
        self.up = nn.Sequential(*levels)
        self.norm_out = _norm(channels[-1])
        self.conv_out = _conv(channels[-1], 3)
        self._scaling_factor = config.get("scaling_factor") or 1

    def forward(self, latents: Tensor) -> Tensor:
        """Returns the video's last frame, as [3, height, width]."""
        x = latents[None, :, None] / self._scaling_factor
        x = self.conv_in(x) + _shortcut(x, self.conv_in.out_channels)
        x = self.up(self.mid(x))
        video = self.conv_out(F.silu(self.norm_out(x)))
        return video[0, :, -1]
