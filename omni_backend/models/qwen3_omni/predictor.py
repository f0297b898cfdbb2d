"""The talker's code predictor: a small model that gives a frame's other codes in turn, for all callers at once.

What it computes depends only on their number, so one graph holds all its passes and draws.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.block import Layer, Mlp, Shape
from omni_backend.layers.decoder import DecoderStack
from omni_backend.layers.linear import Linear
from omni_backend.layers.sharding import shard_layer
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.device import Placement, upload, upload_into
from omni_backend.ops.graph import GraphPool
from omni_backend.ops.sampling import Rules
from omni_backend.runners.graphs import graph_sizes
from omni_backend.sampling.sampler import SamplingState, keys_of, lines_of

TOP_K, TOP_P = 50, 0.8  # transformers'

Pass = Callable[[Tensor], Tensor]


def _layer(layer: Any) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    q, k, v, out = map(Linear.of, (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj))
    return Layer(
        *(layer.input_layernorm.weight, q, k, v, out, layer.post_attention_layernorm.weight),
        Mlp(*map(Linear.of, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))),
        *(attention.q_norm.weight, attention.k_norm.weight, attention.sliding_window),
    )


class Predictor:
    def __init__(self, module: Any, tables: Sequence[Tensor], placement: Placement, block_size: int) -> None:
        """It takes the blocks out of `module`. `tables` are the embeddings of each group's codes."""
        config, layers, self._placement = module.config, module.model.layers, replace(placement, rank=None)
        heads = config.num_attention_heads, config.num_key_value_heads, layers[0].self_attn.head_dim
        shape = Shape(len(layers), config.hidden_size, config.intermediate_size, *heads, config.rms_norm_eps)
        self.stack = DecoderStack(shape, [shard_layer(_layer(layer), shape) for layer in layers], self._placement)
        self.stack.kernels.uses.vocabularies.add(config.vocab_size)
        del layers[:]
        self._norm, self._heads, self._tables = module.model.norm.weight[None], module.lm_head, tables
        self._layout = Layout(tuple(range(shape.num_layers)), *heads[1:], block_size, placement.dtype_name)
        self._pages = pages_for(len(tables), block_size)  # of each frame
        places = torch.arange(len(tables), device=placement.device)
        self._cos_sin = torch.cat(module.model.rotary_emb(places.float(), places[None]))[..., : shape.rope_pairs]
        self._passes: dict[int, list[Pass]] = {}
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self.replays = 0

    @torch.inference_mode()
    def capture(self, requests: int) -> None:
        self._replays, self._passes, placement, kernels = {}, {}, self._placement, self.stack.kernels
        sizes = graph_sizes(KVMode.STORED, requests)
        self._cache = KVCache(self._layout, max(requests, sizes[-1]) * self._pages, placement)
        if not placement.uses_graphs or not kernels.capturable or "sample" in kernels.fallbacks:
            return
        most, zeros, pool = sizes[-1], partial(torch.zeros, device=placement.device), GraphPool(placement)
        self._hidden = zeros(most, self.stack.shape.hidden_size, dtype=placement.dtype)
        self._first, self._settings = zeros(most, dtype=torch.int64), zeros(most, 3)
        self._keys = zeros(most, len(self._heads), 2, dtype=torch.int32)
        for size in reversed(sizes):
            inputs = (each[:size] for each in (self._hidden, self._first, self._settings, self._keys))
            self._replays[size] = pool.capture(partial(self._frames, self._plan(size), *inputs))

    def __call__(self, hidden: Tensor, first: Tensor, states: Sequence[SamplingState], places: Ints) -> Tensor:
        """Whole frames, from their first codes. A code is -1 where the logits were not finite."""
        (lines, _), count, groups = lines_of(states), len(states), len(self._heads)
        settings = lines["settings"].copy()
        keys = keys_of(lines, places * groups + np.arange(groups)[:, None]).swapaxes(0, 1).copy()
        if not self._replays or count > (sizes := sorted(self._replays))[-1]:
            return self._frames(self._plan(count), hidden, first, *(upload(x, hidden.device) for x in (settings, keys)))
        self._hidden[:count], self._first[:count] = hidden, first
        upload_into(self._settings, settings)
        upload_into(self._keys, keys)
        self.replays += 1
        return self._replays[sizes[bisect_left(sizes, count)]]()[:count].clone()

    def _plan(self, count: int) -> list[Pass]:
        """The first pass has the talker's state and the first code, and each later one the code before."""
        if count not in self._passes:
            bounds = [0, *range(2, len(self._tables) + 1)]
            self._passes[count] = [self._pass(count, start, end) for start, end in pairwise(bounds)]
        return self._passes[count]

    def _pass(self, count: int, start: int, end: int) -> Pass:
        pages, kv_lens = np.arange(count * self._pages).reshape(count, -1).tolist(), np.arange(start, end) + 1
        plan = AttentionMetadata.of(KVMode.STORED, [SeqMetadata(own, start, kv_lens) for own in pages])
        attention = self.stack.kernels.attention(self._cache, plan)
        cos_sin = self._cos_sin[:, start:end].repeat(1, count, 1)
        return lambda hidden: self.stack.forward(hidden, cos_sin, attention, TokenMapping(), None)

    def _frames(self, passes: Sequence[Pass], hidden: Tensor, first: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        ops, codes, keys = self.stack.kernels.ops, [first], keys.transpose(0, 1).contiguous()
        for group, (run, head) in enumerate(zip(passes, self._heads, strict=True)):
            latest = F.embedding(codes[-1].clamp(min=0), self._tables[group])
            state = run(latest) if group else run(torch.stack([hidden, latest], 1).flatten(0, 1))[1::2].contiguous()
            logits = head(ops.add_rms_norm(state, None, self._norm, self.stack.shape.rms_norm_eps)[1]).float()
            floors = logits.topk(min(TOP_K, logits.shape[1]), sorted=False).values.amin(1)
            codes.append(ops.sample(logits, Rules(settings, keys[group], floors)))
        return torch.stack(codes, 1)
