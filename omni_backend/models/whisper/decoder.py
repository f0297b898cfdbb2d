"""Whisper's decoder, which keeps the keys and values of both its attentions in a window's pages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.attention.encoder_decoder import EncoderDecoderAttention
from omni_backend.kv.layout import pages_for
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import Embedding, load_embedding_and_head
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.layer_norm import LayerNorm
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GeluMLP
from omni_backend.layers.model import Model
from omni_backend.layers.saved import SavedLinear
from omni_backend.layers.token_mapping import equal_runs
from omni_backend.loading.weights import Weights
from omni_backend.models.whisper.encoder import LAYER_NORM_EPS
from omni_backend.ops.device import Placement


class WhisperSelfAttention(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        q = loader.linear("q_proj", width, width, bias=True)
        self.qkv_proj = ReplicatedLinear(loader, q, *_read_kv(loader, width))
        self.attn = Attention(loader, heads=sizes.heads, kv_heads=sizes.heads, head_dim=sizes.head_dim)
        self.out_proj = ReplicatedLinear(loader, loader.linear("out_proj", width, width, bias=True))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.out_proj(self.attn(self.qkv_proj(hidden), batch.cos_sin, batch))


class WhisperCrossAttention(nn.Module):
    """Attends to the keys and values that `WhisperDecoder.store_encoded` has put into the pages."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.q_proj = ReplicatedLinear(loader, loader.linear("q_proj", width, width, bias=True))
        self.out_proj = ReplicatedLinear(loader, loader.linear("out_proj", width, width, bias=True))
        self._heads = sizes.heads
        self._layer = loader.cache_layer

    def forward(self, hidden: Tensor, batch: ForwardBatch, queries: list[Tensor] | None) -> Tensor:
        assert isinstance(batch.attention, EncoderDecoderAttention)
        q = self.q_proj(hidden).unflatten(1, (self._heads, -1))
        if queries is not None:
            queries.append(q)
        return self.out_proj(batch.attention.cross_attention(self._layer, q).flatten(1))


class WhisperDecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.self_attn_layer_norm = LayerNorm(loader.at("self_attn_layer_norm"), width, LAYER_NORM_EPS)
        self.self_attn = WhisperSelfAttention(loader.at("self_attn"), sizes)
        self.encoder_attn_layer_norm = LayerNorm(loader.at("encoder_attn_layer_norm"), width, LAYER_NORM_EPS)
        self.encoder_attn = WhisperCrossAttention(loader.at("encoder_attn"), sizes)
        self.final_layer_norm = LayerNorm(loader.at("final_layer_norm"), width, LAYER_NORM_EPS)
        up = loader.linear("fc1", sizes.intermediate_size, width, bias=True)
        down = loader.linear("fc2", width, sizes.intermediate_size, bias=True)
        self.mlp = GeluMLP(loader, up, down, exact=True)

    def forward(
        self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch, queries: list[Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.self_attn_layer_norm(hidden, residual)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.encoder_attn_layer_norm(hidden, residual)
        hidden = self.encoder_attn(hidden, batch, queries)
        hidden, residual = self.final_layer_norm(hidden, residual)
        return self.mlp(hidden), residual


class WhisperDecoder(Model):
    """The decoder. It is never split over ranks, since only the first rank would store the encoder's keys."""

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        width = config.d_model
        sizes = ModelConfig(
            num_layers=config.decoder_layers,
            hidden_size=width,
            intermediate_size=config.decoder_ffn_dim,
            heads=config.decoder_attention_heads,
            kv_heads=config.decoder_attention_heads,
            head_dim=width // config.decoder_attention_heads,
        )
        super().__init__(sizes, placement)
        self.encoder_tokens: int = config.max_source_positions
        self.max_positions: int = config.max_target_positions
        self.kernels.encoder_tokens = self.encoder_tokens
        root = self.loader(weights)
        loader = root.at("model.decoder")
        self.embed_tokens, self.lm_head = load_embedding_and_head(root, loader.prefix, config, True, "proj_out")
        self.embed_positions = Embedding(loader, loader.tensor("embed_positions.weight", self.max_positions, width))
        self.layers = self.make_blocks(loader.at("layers"), sizes.num_layers, self.make_layer)
        self.layer_norm = LayerNorm(loader.at("layer_norm"), width, LAYER_NORM_EPS)
        # These run once for a window, and not in each step, so they lie outside the blocks.
        self.encoder_kv_projs = nn.ModuleList(
            ReplicatedLinear(loader, *_read_kv(loader.at(f"layers.{index}.encoder_attn"), width))
            for index in range(sizes.num_layers)
        )
        # Whisper has no RoPE, so the attention layers get the cosine and the sine of 0.
        self._no_rotation = torch.tensor([1.0, 0.0]).view(2, 1, 1).to(placement.device)

    def make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        return WhisperDecoderLayer(loader, self.model_config)

    def step_inputs(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a step's `hidden` and `cos_sin`."""
        hidden = self.embed_tokens(tokens).add_(self.embed_positions(positions))
        return hidden, self._no_rotation.expand(2, len(tokens), self.cos_sin_pairs)

    def forward(self, hidden: Tensor, batch: ForwardBatch, queries: list[Tensor] | None = None) -> Tensor:
        """Returns the hidden states after the last norm. Each layer appends its cross-attention's `queries`."""
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch, queries)
        normed, _ = self.layer_norm(hidden, residual)
        return normed

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head is not None
        return self.lm_head(hidden)

    def store_encoded(self, encoded: Tensor, cache: KVCache, pages: Sequence[int]) -> None:
        """Writes the cross-attention's keys and values for one window's encoder output into its first pages."""
        layout = cache.layout
        runs = list(_adjacent_runs(pages[: pages_for(self.encoder_tokens, layout.block_size)]))
        whole_pages = F.pad(encoded, (0, 0, 0, -self.encoder_tokens % layout.block_size))
        for layer, kv_proj in enumerate(self.encoder_kv_projs):
            by_page = kv_proj(whole_pages).view(-1, layout.block_size, 2, layout.heads, layout.head_dim).transpose(1, 2)
            for source, target in runs:
                cache.tensor[target, layer].copy_(by_page[source])


def _read_kv(loader: LayerLoader, width: int) -> tuple[SavedLinear, SavedLinear]:
    return loader.linear("k_proj", width, width), loader.linear("v_proj", width, width, bias=True)


def _adjacent_runs(pages: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yields each run of adjacent pages, as a slice of `pages` and as a slice of the pool."""
    for run in equal_runs(np.subtract(pages, np.arange(len(pages)))):
        yield run, slice(pages[run.start], pages[run.stop - 1] + 1)
