"""The sketch model's network: a small diffusion transformer that predicts the clean image.

The prompt's encoder is a frozen language model. The network conditions on the prompt by attending to that model's keys
and values, through the `attend` function that the caller passes in.
"""

from collections.abc import Callable

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (2, 5, 8, 11)  # The network attends to the keys and values of these layers of the encoder.
KV_HEADS = 3  # KV_HEADS and HEAD_DIM are the encoder's.
HEAD_DIM = 64
QUERIES = 4  # Each sequence has this many queries in each of LAYERS.
SIZE = 64  # This is the image's height and width in pixels.
PATCH = 8
GRID = SIZE // PATCH
WIDTH = 192
DEPTH = 4
HEADS = 4

# An `Attend` function attends to one layer of the encoder. It takes an index into LAYERS, and queries of shape
# [sequences * QUERIES, KV_HEADS, HEAD_DIM]. Its result has the shape of the queries.
Attend = Callable[[int, Tensor], Tensor]


def prompt_tokens(encode: Callable[[str], list[int]], bos: int, prompt: str) -> list[int]:
    """Tokenizes a prompt, and puts `bos` before it.

    A sequence's first token becomes an attention sink, and its value vector says little about the token itself. With
    `bos` in that position, the prompt's first word is not lost.
    """
    prompt = prompt.strip()
    return [bos, *encode(" " + prompt)] if prompt else [bos]


class Reader(nn.Module):
    """Attends to one layer of the encoder, and adds the result to the conditioning vector."""

    key_scale: Tensor
    value_mean: Tensor
    value_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, QUERIES * KV_HEADS * HEAD_DIM)
        self.out = nn.Sequential(nn.Linear(QUERIES * KV_HEADS * HEAD_DIM, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        # The encoder's channels differ a hundredfold in magnitude. These statistics normalize them.
        # The training script measures them once.
        self.register_buffer("key_scale", torch.ones(KV_HEADS, HEAD_DIM))
        self.register_buffer("value_mean", torch.zeros(KV_HEADS, HEAD_DIM))
        self.register_buffer("value_scale", torch.ones(KV_HEADS, HEAD_DIM))

    def forward(self, condition: Tensor, layer: int, attend: Attend) -> Tensor:
        query = self.query(F.layer_norm(condition, (WIDTH,))).view(-1, KV_HEADS, HEAD_DIM)
        attended = attend(layer, query / self.key_scale)
        attended = (attended - self.value_mean) / self.value_scale
        return condition + self.out(attended.reshape(len(condition), -1))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 4 * WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, shift2, scale2 = self.modulation(condition)[:, None].chunk(4, dim=-1)
        qkv = self.qkv(F.layer_norm(x, (WIDTH,)) * (1 + scale1) + shift1)
        q, k, v = qkv.view(len(x), GRID * GRID, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(F.layer_norm(x, (WIDTH,)) * (1 + scale2) + shift2)


class SketchNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(WIDTH))
        self.readers = nn.ModuleList(Reader() for _ in LAYERS)
        self.time = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU())
        self.patch_in = nn.Linear(3 * PATCH * PATCH, WIDTH)
        self.position = nn.Parameter(torch.randn(GRID * GRID, WIDTH) * 0.5)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.patch_out = nn.Linear(WIDTH, 3 * PATCH * PATCH)

    def read(self, num_seqs: int, attend: Attend) -> Tensor:
        """Returns the conditioning vector of each sequence's prompt, as [sequences, WIDTH]."""
        condition = self.start.expand(num_seqs, -1)
        for layer, reader in enumerate(self.readers):
            condition = reader(condition, layer, attend)
        return F.layer_norm(condition, (WIDTH,))

    def forward(self, noisy: Tensor, sigma: Tensor, prompt: Tensor) -> Tensor:
        """Predicts the clean images.

        `noisy` is [sequences, 3, SIZE, SIZE]. `sigma` is each image's noise level, from 0 to 1. `prompt` is the result
        of `read`.
        """
        time = get_timestep_embedding(sigma * 1000, WIDTH).to(prompt.dtype)
        condition = self.mix(prompt + self.time(time))
        patches = F.pixel_unshuffle(noisy, PATCH).flatten(2).transpose(1, 2)
        x = self.patch_in(patches) + self.position
        for block in self.blocks:
            x = block(x, condition)
        patches = self.patch_out(F.layer_norm(x, (WIDTH,)))
        return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (GRID, GRID)), PATCH)
