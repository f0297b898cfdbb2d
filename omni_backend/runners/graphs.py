"""Replays from graphs the steps that launching would dominate: decodes, and denoising of few tokens.

There is a graph for each of some numbers of tokens, and a step is padded to the next. Its rows, their lengths and
their pages are only contents of static buffers.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, KVMode
from omni_backend.layers.decoder import DecoderStack
from omni_backend.layers.linear import Adapters, Linear
from omni_backend.layers.stack import Stack
from omni_backend.layers.token_mapping import MAX_JOINED_ADAPTERS, TokenMapping, adapter_numbers
from omni_backend.ops.device import upload_into
from omni_backend.ops.graph import GraphPool

MAX_DECODES = 512
# From about here on, an 8B model's block takes an H100 several times as long as its launches take the host.
MAX_DENOISING_TOKENS = 1024
DENOISING_STRIDE = 64
PLAN_SIZE = 1 << 20  # numbers in the static plan, most of them for pages
OTHER_BRANCH_TOKENS = 32  # such as the marks around each image


def graph_sizes(mode: KVMode, max_tokens: int) -> list[int]:
    if mode is KVMode.STORED:
        sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_DECODES + 1, 32)]
    else:
        sizes = list(range(DENOISING_STRIDE, MAX_DENOISING_TOKENS + 1, DENOISING_STRIDE))
    return sizes[: bisect_left(sizes, max_tokens) + 1]


class GraphedStack(Stack):
    """A step of only some layers runs without a graph."""

    def __init__(self, stack: DecoderStack) -> None:
        super().__init__(stack.shape, stack.placement)
        self._stack = stack
        self.kernels = stack.kernels
        self.block_bytes = stack.block_bytes
        self._graphs: _Graphs | None = None
        self.replays = 0

    def run(self, hidden: Tensor, batch: ForwardBatch, layers: range | None = None) -> Tensor:
        whole = layers in (None, range(self.shape.num_layers))
        if whole and self._graphs and (output := self._graphs.replay(hidden, batch)) is not None:
            self.replays += 1
            return output
        return self._stack.run(hidden, batch, layers)

    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        project = self._stack.projection(norm, linear)
        self.head_bytes = self._stack.head_bytes
        return project

    def rewrite_adapter(self, name: str, alias: str) -> None:
        self._stack.layers = self.layers
        self._stack.rewrite_adapter(name, alias)

    @torch.inference_mode()
    def capture(self, cache: KVCache, mode: KVMode, max_tokens: int) -> None:
        self._graphs = None  # first, so that their memory is free
        rank = self.placement.rank
        two_branches = self.shape.branched and mode is KVMode.UNCACHED
        # Where the ranks share out the tokens, one may have no mark, and the padding moves the others' adapters.
        split = rank is not None and rank.parallel.sequence > 1
        if max_tokens and self.kernels.capturable and not (two_branches and split):
            sizes = graph_sizes(mode, max_tokens)
            adapted = 0 < self.shape.adapted <= MAX_JOINED_ADAPTERS and not split
            self._graphs = _Graphs(self._stack, cache, mode, sizes, two_branches, adapted)


class _Graphs:
    def __init__(
        self, stack: DecoderStack, cache: KVCache, mode: KVMode, sizes: list[int], two_branches: bool, adapted: bool
    ) -> None:
        self._kernels = stack.kernels
        self._cache = cache
        self._mode = mode
        self._sizes = sizes
        self._two_branches = two_branches
        self._numbers = stack.adapter_numbers
        shape = stack.shape
        device = stack.placement.device
        self._hidden = torch.zeros(sizes[-1], shape.hidden_size, dtype=stack.placement.dtype, device=device)
        self._cos_sin = torch.zeros(2, sizes[-1], shape.rope_pairs, device=device)
        self._plan, self._branches, self._others = (
            torch.zeros(size, dtype=torch.int64, device=device) for size in (PLAN_SIZE, sizes[-1], OTHER_BRANCH_TOKENS)
        )
        self._adapters = torch.zeros(sizes[-1], 1, dtype=torch.int64, device=device)
        pool = GraphPool(stack.placement)
        self._replays = {}
        # The smaller ones then fit in the largest one's memory.
        for size, with_adapters in product(reversed(sizes), (True, False) if adapted else (False,)):
            attention = self._kernels.backend(cache, self._kernels.ops)
            attention.plan_static(AttentionMetadata.of(mode, []), size, self._plan)
            mapping = TokenMapping(self._branches[:size], True, self._others) if two_branches else TokenMapping()
            mapping = replace(mapping, adapters=Adapters(self._adapters[:size])) if with_adapters else mapping
            inputs = self._hidden[:size], self._cos_sin[:, :size], attention, mapping, mapping.branches
            self._replays[size, with_adapters] = pool.capture(partial(stack.forward, *inputs))

    def replay(self, hidden: Tensor, batch: ForwardBatch) -> Tensor | None:
        """None if no graph fits the step."""
        plan = batch.plan
        tokens = len(hidden)
        if batch.cache is not self._cache or plan.mode is not self._mode or tokens > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, tokens)]
        with_adapters = bool(plan.adapter_ids.any())
        if (size, with_adapters) not in self._replays or self._two_branches != (plan.generation is not None):
            return None
        if with_adapters:
            upload_into(self._adapters, adapter_numbers(plan, self._numbers))
        if plan.generation is not None:
            others = np.flatnonzero(~plan.generation)
            if not 0 < len(others) <= OTHER_BRANCH_TOKENS:
                return None
            upload_into(self._branches, plan.generation.astype(np.int64))
            upload_into(self._others, np.resize(others, OTHER_BRANCH_TOKENS))
        if not self._kernels.backend(self._cache, self._kernels.ops).plan_static(plan, size, self._plan):
            return None
        self._hidden[:tokens] = hidden
        self._cos_sin[:, :tokens] = batch.cos_sin
        return self._replays[size, with_adapters]()[:tokens].clone()
