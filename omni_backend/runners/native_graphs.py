"""Replays a CPU's steps from graphs. Calling a small step's ops one by one from Python takes as long as the ops."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.lora import AdapterMapping
from omni_backend.runners.graphs import PLAN_SIZE
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_pass import ModelPass

if TYPE_CHECKING:  # a GPU's worker does not import LLVM
    from omni_backend.ops.native.graph import NativeGraph

MAX_TOKENS = 4096  # the graphs keep the memory of their largest step, so a larger one runs eagerly


class _Key(NamedTuple):
    """Holds all that decides which kernels a step launches."""

    layers: range
    keys_only: bool
    with_adapters: bool


class NativeGraphs:
    """Holds the graphs of a model with a KV cache.

    A graph is captured at its first step, on buffers with room for MAX_TOKENS. A replay computes only the rows that
    its step fills, so one graph serves every size, and nothing is padded.
    """

    def __init__(self, eager: ModelPass, cache: KVCache, mode: KVMode) -> None:
        model = eager.model
        assert model.kernels.ops.native is not None
        self._eager = eager
        self._cache = cache
        self._mode = mode
        self._pool = model.kernels.ops.native.graph_pool()
        self._graphs: dict[_Key, NativeGraph | None] = {}  # None where the model calls torch
        self._attention = model.kernels.new_attention(cache)
        self._plan = torch.empty(PLAN_SIZE, dtype=torch.int64)
        self._hidden = torch.empty(MAX_TOKENS, model.model_config.hidden_size, dtype=model.placement.dtype)
        self._cos_sin = torch.empty(2, MAX_TOKENS, model.cos_sin_pairs)
        self._adapter_slots = torch.empty(MAX_TOKENS, 1, dtype=torch.int64)

    def replay(self, step: ModelInput) -> Tensor | None:
        """Returns the step's hidden states, or None if it should run eagerly."""
        if not self._suits(step):
            return None
        adapters = self._eager.adapters.of_tokens(step.metadata, None)
        if adapters and adapters.changes_norms:
            return None
        if not self._attention.plan_static(step.metadata, MAX_TOKENS, self._plan):
            return None
        key = _Key(self._eager.layers_of(step), step.keys_only, with_adapters=adapters is not None)
        if key not in self._graphs:
            self._graphs[key] = self._capture(key)
        graph = self._graphs[key]
        if graph is None:
            return None

        tokens = len(step.metadata.kv_lens)
        self._hidden[:tokens] = step.hidden
        self._cos_sin[:, :tokens] = step.cos_sin
        if adapters:
            self._adapter_slots.numpy()[:tokens, 0] = adapters.slots
        return graph.replay_first(tokens).clone()

    def _suits(self, step: ModelInput) -> bool:
        metadata = step.metadata
        if step.cache is not self._cache or metadata.mode is not self._mode:
            return False
        if metadata.second_branch is not None or step.adapter_scales is not None:
            return False
        return 0 < len(metadata.kv_lens) <= MAX_TOKENS

    def _capture(self, key: _Key) -> "NativeGraph | None":
        adapters = AdapterMapping(self._adapter_slots) if key.with_adapters else None
        tokens = TokenMapping(adapters, kv_slots=self._attention.slots)
        last_cache_layer = key.layers[-1] - self._eager.model.own_layers.start
        batch = ForwardBatch(
            layers=key.layers,
            num_tokens=MAX_TOKENS,
            cos_sin=self._cos_sin,
            tokens=tokens,
            all_tokens=tokens,
            attention=self._attention,
            last_cache_layer=last_cache_layer if key.keys_only else None,
        )
        graph = self._pool.capture(partial(self._eager.forward, self._hidden, batch))
        return graph if graph and graph.is_resizable() else None
