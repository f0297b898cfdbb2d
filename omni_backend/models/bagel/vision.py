"""BAGEL's layers for images: FLUX's VAE, the embedding of its latents, and SigLIP.

All of them take an image as patches of [rows, columns, values]. Their attributes have the names in the checkpoint.
"""

from math import isqrt
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKL
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoder

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import State, Weights, open_weights, placed
from omni_backend.ops.device import Placement, upload

CHANNELS = 16  # of the latents
LATENT_SCALE = 0.3611
LATENT_SHIFT = 0.1159
VAE_SCALE = 8
PATCH = 2
PATCH_VALUES = CHANNELS * PATCH**2
CELL = VAE_SCALE * PATCH  # pixels along one token's side
TIME_CHANNELS = 256
# No config has these sizes, so they are read from the weights. Dummy weights get the published ones.
PUBLISHED_VAE_WIDTHS = (128, 256, 512, 512)
PUBLISHED_LATENT_SIDE = 64
PUBLISHED_VISION_SIDE = 70


class Vae(nn.Module):
    """Holds one half of the VAE, which is "encoder" or "decoder"."""

    def __init__(self, checkpoint: Checkpoint, half: str, placement: Placement) -> None:
        super().__init__()
        weights = open_weights(checkpoint, placement, stem="ae")
        widths = [
            len(weights.tensor(f"encoder.down.{level}.block.0.conv1.bias", published_width))
            for level, published_width in enumerate(PUBLISHED_VAE_WIDTHS)
        ]
        with init_empty_weights():
            vae = AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * len(widths),
                up_block_types=("UpDecoderBlock2D",) * len(widths),
                block_out_channels=widths,
                layers_per_block=2,
                latent_channels=CHANNELS,
            )

        def convert(state: State) -> State:
            converted = convert_ldm_vae_checkpoint(state, vae.config)
            return {name.removeprefix(f"{half}."): x for name, x in converted.items() if name.startswith(half)}

        self.network = weights.module(lambda: getattr(vae, half), convert=convert)
        # The VAE may overflow in float16.
        self._dtype = torch.float32 if placement.dtype is torch.float16 else placement.dtype
        placed(self.network, placement.device, self._dtype, channels_last=True)

    def encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        mean, log_variance = self.network(pixels[None].to(self._dtype))[0].chunk(2)
        latents = mean + (log_variance / 2).exp() * noise
        return _to_patches(LATENT_SCALE * (latents - LATENT_SHIFT), PATCH)

    def decode(self, patches: Tensor) -> Tensor:
        rows, columns, _ = patches.shape
        latents = patches.unflatten(2, (PATCH, PATCH, CHANNELS)).permute(4, 0, 2, 1, 3)
        latents = latents.reshape(1, CHANNELS, rows * PATCH, columns * PATCH)
        return self.network((latents / LATENT_SCALE + LATENT_SHIFT).to(self._dtype))[0]


class PositionEmbedding(nn.Module):
    """Holds an embedding for each position in a square of `side` by `side` patches."""

    def __init__(self, weights: Weights, name: str, published_side: int, hidden_size: int) -> None:
        super().__init__()
        saved = weights.tensor(f"{name}.pos_embed", published_side**2, hidden_size)
        self.pos_embed = nn.Parameter(torch.empty(saved.shape))
        self.side = isqrt(len(saved))

    def forward(self, patches: Tensor) -> Tensor:
        return _upper_left(self.pos_embed, patches)


class LatentEmbedding(nn.Module):
    """Turns the VAE's latents into the transformer's tokens."""

    def __init__(self, weights: Weights, hidden_size: int) -> None:
        super().__init__()
        self.latent_pos_embed = PositionEmbedding(weights, "latent_pos_embed", PUBLISHED_LATENT_SIDE, hidden_size)
        self.max_pixels_per_side = self.latent_pos_embed.side * CELL
        self.vae2llm = nn.Linear(PATCH_VALUES, hidden_size)
        mlp = nn.Sequential(nn.Linear(TIME_CHANNELS, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size))
        self.time_embedder = nn.ModuleDict({"mlp": mlp})

    def times(self, sigmas: Tensor) -> Tensor:
        """Returns, for each noise level, the embedding that `forward` adds to every patch."""
        sinusoids = get_timestep_embedding(sigmas, TIME_CHANNELS, flip_sin_to_cos=True, downscale_freq_shift=0)
        weight = self.vae2llm.weight
        return self.time_embedder["mlp"](upload(sinusoids, weight.device).to(weight.dtype))

    def forward(self, patches: Tensor, time: Tensor) -> Tensor:
        """Returns [tokens, hidden_size]."""
        hidden = self.vae2llm(patches.flatten(0, 1).to(time.dtype))
        return hidden + time + self.latent_pos_embed(patches)


class VisionEncoder(nn.Module):
    """Runs SigLIP without its last layer on an image of any size, and projects the result for the transformer."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, hidden_size: int) -> None:
        super().__init__()
        config = SiglipVisionConfig.from_dict(checkpoint.read_json("vit_config.json"), attn_implementation="sdpa")
        config.num_hidden_layers -= 1
        self.vit_pos_embed = PositionEmbedding(weights, "vit_pos_embed", PUBLISHED_VISION_SIDE, hidden_size)
        self.patch_size = int(config.patch_size)
        self.max_pixels_per_side = self.vit_pos_embed.side * self.patch_size
        embeddings = {
            "patch_embedding": nn.Linear(3 * self.patch_size**2, config.hidden_size),
            "position_embedding": nn.Embedding(len(self.vit_pos_embed.pos_embed), config.hidden_size),
        }
        vision_model = {
            "embeddings": nn.ModuleDict(embeddings),
            "encoder": SiglipEncoder(config),
            "post_layernorm": nn.LayerNorm(config.hidden_size, config.layer_norm_eps),
        }
        self.vit_model: Any = nn.ModuleDict({"vision_model": nn.ModuleDict(vision_model)})
        connector = {"fc1": nn.Linear(config.hidden_size, hidden_size), "fc2": nn.Linear(hidden_size, hidden_size)}
        self.connector = nn.ModuleDict(connector)

    def forward(self, pixels: Tensor) -> Tensor:
        """Turns [3, height, width] into [tokens, hidden_size]."""
        siglip = self.vit_model.vision_model
        positions = siglip.embeddings.position_embedding.weight
        patches = _to_patches(pixels.to(positions.dtype), self.patch_size)
        hidden = siglip.embeddings.patch_embedding(patches.flatten(0, 1)) + _upper_left(positions, patches)
        hidden = siglip.encoder(hidden[None]).last_hidden_state[0]
        hidden = siglip.post_layernorm(hidden)
        hidden = F.gelu(self.connector["fc1"](hidden), approximate="tanh")
        return self.connector["fc2"](hidden) + self.vit_pos_embed(patches)


def _to_patches(image: Tensor, side: int) -> Tensor:
    """Cuts [channels, height, width] into patches of `side` by `side`."""
    cut = image.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return cut.permute(1, 3, 2, 4, 0).flatten(2)


def _upper_left(table: Tensor, patches: Tensor) -> Tensor:
    """Returns the position embeddings of an image, which lies in the upper left corner of the table's square."""
    rows, columns, _ = patches.shape
    square = table.unflatten(0, (isqrt(len(table)), -1))
    return square[:rows, :columns].flatten(0, 1)
