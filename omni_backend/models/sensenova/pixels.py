"""The layers between pixels and tokens. SenseNova has neither a VAE nor a vision encoder."""

from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.models.sensenova.config import cell_size
from omni_backend.models.sensenova.rope import grid_positions, rope_frequencies
from omni_backend.ops.device import upload

SINUSOID_CHANNELS = 256
TOKEN_HEAD_CHANNELS = 4096
CONVOLUTION_HEAD_CHANNELS = 1024


class PatchEmbedding(nn.Module):
    """Embeds small patches, rotates each by its position, and merges neighbours into a token."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config["vision_config"]
        patch_size = vision["patch_size"]
        channels = vision["hidden_size"]
        merge_size = cell_size(config) // patch_size
        self._theta = vision["rope_theta_vision"]
        self.patch_embedding = nn.Conv2d(3, channels, kernel_size=patch_size, stride=patch_size)
        self.dense_embedding = nn.Conv2d(
            channels, config["llm_config"]["hidden_size"], kernel_size=merge_size, stride=merge_size
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Turns [3, height, width] into [tokens, hidden_size]."""
        patches = F.gelu(self.patch_embedding(pixels)).permute(1, 2, 0)
        rotated = self._rotate(patches.float()).to(pixels.dtype)
        return self.dense_embedding(rotated.permute(2, 0, 1)).flatten(1).T

    def _rotate(self, patches: Tensor) -> Tensor:
        """Rotates pairs of neighbouring channels: the first half by the column, and the second by the row."""
        height, width, channels = patches.shape
        positions = upload(grid_positions(height, width).flip(1), patches.device).view(height, width, 2, 1)
        frequencies = upload(rope_frequencies(self._theta, channels // 4), patches.device)
        angles = (positions * frequencies).flatten(2)
        pairs = torch.view_as_complex(patches.contiguous().unflatten(2, (-1, 2)))
        return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(2)


class ScalarEmbedding(nn.Module):
    """Embeds numbers such as timesteps, which lie on the host."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(SINUSOID_CHANNELS, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size)
        )

    def forward(self, numbers: Tensor) -> Tensor:
        weight = next(self.parameters())
        sinusoids = get_timestep_embedding(numbers, SINUSOID_CHANNELS, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self.mlp(upload(sinusoids, weight.device).to(weight.dtype))


class TokenHead(nn.Sequential):
    """Predicts each token's own pixels with an MLP."""

    def __init__(self, hidden_size: int, cell: int) -> None:
        super().__init__(
            nn.Linear(hidden_size, TOKEN_HEAD_CHANNELS), nn.GELU(), nn.Linear(TOKEN_HEAD_CHANNELS, 3 * cell**2)
        )
        self._cell = cell

    def forward(self, hidden: Tensor) -> Tensor:
        """Turns [sequences, rows, columns, hidden_size] into [sequences, 3, height, width]."""
        cells = super().forward(hidden).unflatten(3, (self._cell, self._cell, 3))
        return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


class ConvolutionHead(nn.Module):
    """Predicts the pixels with convolutions across tokens, as SenseNova-U1.5 does."""

    def __init__(self, hidden_size: int, cell: int) -> None:
        super().__init__()
        self._last_upscale = cell // 4  # the two shuffles before it each double the side
        self.conv1 = nn.Conv2d(hidden_size // 4, CONVOLUTION_HEAD_CHANNELS, kernel_size=3, padding=1)
        self.conv2 = nn.Conv2d(CONVOLUTION_HEAD_CHANNELS // 4, 3 * self._last_upscale**2, kernel_size=3, padding=1)

    def forward(self, hidden: Tensor) -> Tensor:
        """Turns [sequences, rows, columns, hidden_size] into [sequences, 3, height, width]."""
        x = F.pixel_shuffle(hidden.permute(0, 3, 1, 2), 2)
        x = F.pixel_shuffle(F.gelu(self.conv1(x)), 2)
        return F.pixel_shuffle(self.conv2(x), self._last_upscale)
