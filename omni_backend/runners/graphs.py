"""Replays from graphs the steps whose time would go to launching: decodes, and denoising of few tokens."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode
from omni_backend.layers.branches import has_branches
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.token_mapping import BranchPart, HostTokens, TokenMapping
from omni_backend.ops.device import upload_into
from omni_backend.ops.graph import GraphPool
from omni_backend.ops.lora import AdapterMapping
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_pass import ModelPass

if TYPE_CHECKING:
    from omni_backend.ops.native.graph import NativeGraphPool

MAX_DECODES = 512
# From about here on, an 8B model's block takes an H100 several times as long as its launches take the host.
MAX_DENOISING_TOKENS = 1024
DENOISING_STRIDE = 64
PLAN_SIZE = 1 << 20  # numbers in the attention backend's static buffer, most of them for pages
FIRST_BRANCH_TOKENS = 32  # in a denoising step of a model with two branches, such as the marks around each image
MAX_LAYOUTS = 32  # that `ExactGraphs` remembers
EAGER_STEPS = 1  # of a layout before it is captured. A layout that comes only once is not worth a graph.


def graph_sizes(mode: KVMode, max_tokens: int) -> list[int]:
    """Returns the numbers of tokens that get a graph."""
    if mode is KVMode.STORED:
        sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_DECODES + 1, 32)]
    else:
        sizes = list(range(DENOISING_STRIDE, MAX_DENOISING_TOKENS + 1, DENOISING_STRIDE))
    return sizes[: bisect_left(sizes, max_tokens) + 1]


class PaddedGraphs:
    """Holds the graphs of a model with a KV cache, which are all captured before the stage is ready.

    There is one for each of some numbers of tokens, and a step is padded to the next. Its sequences, their lengths,
    their pages and their adapters are only contents of static buffers.
    """

    @staticmethod
    def supports(eager: ModelPass, mode: KVMode) -> bool:
        # Where the ranks share out the tokens, a rank may have no token of the first branch.
        if _has_two_branches(eager, mode) and eager.model.ranks.parallel.sequence > 1:
            return False
        return eager.model.kernels.capturable

    def __init__(self, eager: ModelPass, cache: KVCache, mode: KVMode, max_tokens: int) -> None:
        model = eager.model
        self._eager = eager
        self._kernels = model.kernels
        self._cache = cache
        self._mode = mode
        self._sizes = graph_sizes(mode, max_tokens)
        self._two_branches = _has_two_branches(eager, mode)
        most = self._sizes[-1]
        device = model.placement.device
        integers = partial(torch.zeros, dtype=torch.int64, device=device)
        self._hidden = torch.zeros(most, model.model_config.hidden_size, dtype=model.placement.dtype, device=device)
        self._cos_sin = torch.zeros(2, most, model.cos_sin_pairs, device=device)
        self._plan = integers(PLAN_SIZE)
        self._branches = integers(most)
        self._adapter_slots = integers(most, 1)
        self._own_adapter_slots = integers(most, 1)  # of this rank's tokens, with sequence parallelism
        self._first_branch = integers(FIRST_BRANCH_TOKENS)
        self._first_branch_adapter_slots = integers(FIRST_BRANCH_TOKENS, 1)
        self._replays: dict[tuple[int, bool], Callable[[], Tensor]] = {}
        pool = GraphPool(model.placement)
        adapter_choices = (True, False) if eager.adapters.may_join else (False,)
        for size in reversed(self._sizes):  # the smaller graphs then fit in the largest one's memory
            for with_adapters in adapter_choices:
                forward = partial(eager.forward, self._hidden[:size], self._static_batch(size, with_adapters))
                self._replays[size, with_adapters] = pool.capture(forward)

    def replay(self, step: ModelInput) -> Tensor | None:
        """Returns the step's hidden states, or None if no graph fits it."""
        metadata = step.metadata
        tokens = len(step.hidden)
        if step.cache is not self._cache or metadata.mode is not self._mode or tokens > self._sizes[-1]:
            return None
        if self._eager.layers_of(step) != self._eager.model.own_layers:
            return None
        size = self._sizes[bisect_left(self._sizes, tokens)]
        host = self._eager.host_tokens(step)
        replay = self._replays.get((size, host.adapters is not None))
        if replay is None or not self._eager.adapters.are_plain_loras(metadata):
            return None
        if not self._upload_mapping(host, size):
            return None
        if not self._kernels.new_attention(self._cache).plan_static(metadata, size, self._plan):
            return None
        self._hidden[:tokens] = step.hidden
        self._cos_sin[:, :tokens] = step.cos_sin
        return replay()[:tokens].clone()

    def _static_batch(self, size: int, with_adapters: bool) -> ForwardBatch:
        def adapters(slots: Tensor) -> AdapterMapping | None:
            return AdapterMapping(slots) if with_adapters else None

        attention = self._kernels.new_attention(self._cache)
        attention.plan_static(AttentionMetadata.of(self._mode, []), size, self._plan)
        all_tokens = TokenMapping(adapters(self._adapter_slots[:size]), kv_slots=attention.slots)
        if self._two_branches:
            first_branch = TokenMapping(adapters(self._first_branch_adapter_slots))
            parts = (BranchPart(1, slice(None), all_tokens), BranchPart(0, self._first_branch, first_branch))
            all_tokens = TokenMapping(all_tokens.adapters, self._branches[:size], parts)
        own = self._eager.model.ranks.own_token_indices(size)
        return ForwardBatch(
            layers=self._eager.model.own_layers,
            num_tokens=size,
            cos_sin=self._cos_sin[:, :size],
            tokens=all_tokens if own is None else TokenMapping(adapters(self._own_adapter_slots[: len(own)])),
            all_tokens=all_tokens,
            attention=attention,
        )

    def _upload_mapping(self, host: HostTokens, size: int) -> bool:
        """Fills the static buffers of the branches and the adapters. Returns False if they cannot hold the step."""
        if self._two_branches != (host.second_branch is not None):
            return False
        if host.second_branch is not None:
            first_branch = np.flatnonzero(~host.second_branch)
            if not 0 < len(first_branch) <= FIRST_BRANCH_TOKENS:
                return False
            first_branch = np.resize(first_branch, FIRST_BRANCH_TOKENS)
            upload_into(self._branches, host.second_branch.astype(np.int64))
            upload_into(self._first_branch, first_branch)
            if host.adapters:
                upload_into(self._first_branch_adapter_slots, host.adapters.slots[first_branch, None])
        if host.adapters:
            slots = np.zeros((size, 1), np.int64)
            slots[: len(host.adapters.slots), 0] = host.adapters.slots
            upload_into(self._adapter_slots, slots)
            own = self._eager.model.ranks.own_token_indices(size)
            if own is not None:
                upload_into(self._own_adapter_slots, slots[own])
        return True


def _has_two_branches(eager: ModelPass, mode: KVMode) -> bool:
    """Decoding takes only the first branch. Denoising takes the second for most tokens."""
    return mode is KVMode.UNCACHED and has_branches(eager.model)


@dataclass
class _Layout:
    """Holds what is known of the steps that have the same sequences, lengths, blocks and adapters."""

    steps: int = 0
    inputs: list[Tensor] | None = None  # the graph's static copies of `ModelInput.tensors`
    batch: ForwardBatch | None = None  # the graph reads its tensors, so they must stay alive
    replay: Callable[[], Tensor] | None = None


class ExactGraphs:
    """Holds the graphs of a diffusion transformer, each for one exact layout of a step.

    Its text and its image go through different weights, and attend in dense kernels, so a step cannot be padded.
    But a request repeats its layout for all its steps, so a layout is captured when it comes for the second time.
    The ranks that exchange tensors see the same layouts, and so capture together.
    """

    def __init__(self, eager: ModelPass) -> None:
        self._eager = eager
        self._pool: GraphPool | NativeGraphPool | None = None
        self._layouts: OrderedDict[Hashable, _Layout] = OrderedDict()  # the least recently used first

    def replay(self, step: ModelInput) -> Tensor | None:
        """Returns the step's hidden states, or None if it should run eagerly."""
        if len(step.hidden) > MAX_DENOISING_TOKENS:
            return None
        layout = self._layout_of(step)
        layout.steps += 1
        if layout.steps == EAGER_STEPS + 1:
            self._capture(layout, step)
        if layout.replay is None:  # it is too early, or the model calls an op that a CPU's graph cannot hold
            return None
        assert layout.inputs is not None
        for static, tensor in zip(layout.inputs, step.tensors, strict=True):
            static.copy_(tensor)
        return layout.replay().clone()

    def _layout_of(self, step: ModelInput) -> _Layout:
        key = (
            step.metadata.to_bytes(),
            step.layers,
            tuple(tensor.shape for tensor in step.tensors),
            None if step.conditioning_rows is None else step.conditioning_rows.tobytes(),
            None if step.adapter_scales is None else step.adapter_scales.tobytes(),
            self._eager.adapters.writes,  # an adapter that was loaded again may lie in another slot
        )
        layout = self._layouts.setdefault(key, _Layout())
        self._layouts.move_to_end(key)
        if len(self._layouts) > MAX_LAYOUTS:
            self._layouts.popitem(last=False)
        return layout

    def _capture(self, layout: _Layout, step: ModelInput) -> None:
        if all(other.replay is None for other in self._layouts.values()):  # torch frees a pool with its last graph
            native = self._eager.model.kernels.ops.native
            self._pool = native.graph_pool() if native else GraphPool(self._eager.model.placement)
        assert self._pool is not None
        layout.inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in step.tensors]
        static = step.with_tensors(layout.inputs)
        layout.batch = self._eager.prepare(static)
        layout.replay = self._pool.capture(partial(self._eager.forward, static.hidden, layout.batch))
