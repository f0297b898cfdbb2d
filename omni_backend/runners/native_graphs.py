"""Replays a CPU's small steps from graphs. Calling their ops one by one from Python would take as long as the ops."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.lora import AdapterMapping
from omni_backend.ops.native.graph import NativeGraphPool
from omni_backend.runners.graphs import EAGER_STEPS, PLAN_SIZE
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_pass import ModelPass

MAX_TOKENS = 256  # in a larger step, the time in Python is small beside that in the kernels
MAX_GRAPHS = 128


class _Key(NamedTuple):
    tokens: int
    with_adapters: bool


@dataclass
class _Graph:
    """Holds the static buffers of the steps that have one key. The graph reads them, so they must stay alive."""

    hidden: Tensor
    cos_sin: Tensor
    adapter_slots: Tensor | None
    attention: AttentionBackend
    steps: int = 0
    replay: Callable[[], Tensor] | None = None


class NativeGraphs:
    """Holds the graphs of a model with a KV cache, one for each number of tokens.

    Padding would cost a CPU as much as real tokens. A capture costs it little more than the step itself, so a number
    of tokens is captured when it comes for the second time.
    """

    def __init__(self, eager: ModelPass, cache: KVCache, mode: KVMode) -> None:
        self._eager = eager
        self._kernels = eager.model.kernels
        self._cache = cache
        self._mode = mode
        assert self._kernels.ops.native is not None
        self._pool = NativeGraphPool(self._kernels.ops.native.launcher)
        self._plan = torch.empty(PLAN_SIZE, dtype=torch.int64)
        self._graphs: OrderedDict[_Key, _Graph] = OrderedDict()  # the least recently used first
        self._uncapturable: set[bool] = set()  # the values of `with_adapters` at which the model calls torch

    def replay(self, step: ModelInput) -> Tensor | None:
        """Returns the step's hidden states, or None if it should run eagerly."""
        if not self._suits(step):
            return None
        adapters = self._eager.adapters.of_tokens(step.metadata, None)
        key = _Key(len(step.metadata.kv_lens), with_adapters=adapters is not None)
        if key.with_adapters in self._uncapturable or (adapters and adapters.changes_norms):
            return None
        graph = self._graph_of(key, step)
        graph.steps += 1
        if graph.steps <= EAGER_STEPS or not graph.attention.plan_static(step.metadata, key.tokens, self._plan):
            return None
        graph.hidden.copy_(step.hidden)
        graph.cos_sin.copy_(step.cos_sin)
        if adapters and graph.adapter_slots is not None:
            graph.adapter_slots.numpy()[:, 0] = adapters.slots
        output = graph.replay() if graph.replay else self._capture(key, graph)
        return output.clone()

    def _suits(self, step: ModelInput) -> bool:
        metadata = step.metadata
        tokens = len(metadata.kv_lens)
        if step.cache is not self._cache or metadata.mode is not self._mode or not 0 < tokens <= MAX_TOKENS:
            return False
        if metadata.mode is KVMode.STORED and tokens > len(metadata.table):  # a prefill's size seldom comes again
            return False
        if step.keys_only or metadata.second_branch is not None or step.adapter_scales is not None:
            return False
        return self._eager.layers_of(step) == self._eager.model.own_layers

    def _graph_of(self, key: _Key, step: ModelInput) -> _Graph:
        if key not in self._graphs:
            self._graphs[key] = _Graph(
                hidden=step.hidden.new_empty(step.hidden.shape),
                cos_sin=step.cos_sin.new_empty(step.cos_sin.shape),
                adapter_slots=torch.empty(key.tokens, 1, dtype=torch.int64) if key.with_adapters else None,
                attention=self._kernels.new_attention(self._cache),
            )
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _capture(self, key: _Key, graph: _Graph) -> Tensor:
        """Runs the step that is in the graph's buffers, and keeps its launches."""
        adapters = None if graph.adapter_slots is None else AdapterMapping(graph.adapter_slots)
        tokens = TokenMapping(adapters, kv_slots=graph.attention.slots)
        batch = ForwardBatch(
            layers=self._eager.model.own_layers,
            num_tokens=key.tokens,
            cos_sin=graph.cos_sin,
            tokens=tokens,
            all_tokens=tokens,
            attention=graph.attention,
        )
        output, graph.replay = self._pool.capture(partial(self._eager.forward, graph.hidden, batch))
        if graph.replay is None:
            self._uncapturable.add(key.with_adapters)
        return output
