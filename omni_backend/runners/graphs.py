"""Captures and replays graphs of the steps that are bound by kernel launches: decoding, and denoising of few tokens."""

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

MAX_DECODES = 512  # the largest decode batch that gets a graph
# The largest denoising step that gets a graph. At about this size, an H100 computes a block of an 8B model for several
# times as long as the host takes to launch its kernels, so a graph gains little.
MAX_DENOISING_TOKENS = 1024
DENOISING_STRIDE = 64  # the tokens between two sizes of padded denoising graphs
PLAN_SIZE = 1 << 20  # the int64 elements in the attention backend's static buffer. Most of them hold page numbers.
# The most tokens that may take the first branch in a denoising graph of a model with two branches. They are few, such
# as the special tokens around each image.
FIRST_BRANCH_TOKENS = 32
MAX_LAYOUTS = 32  # the most batch layouts that `ExactGraphs` remembers
# How often a layout runs eagerly before it is captured. One that occurs only once is not worth a graph.
EAGER_STEPS = 1


def graph_sizes(mode: KVMode, max_tokens: int) -> list[int]:
    """Returns the numbers of tokens that get a graph."""
    if mode is KVMode.STORED:
        sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_DECODES + 1, 32)]
    else:
        sizes = list(range(DENOISING_STRIDE, MAX_DENOISING_TOKENS + 1, DENOISING_STRIDE))
    return sizes[: bisect_left(sizes, max_tokens) + 1]


class PaddedGraphs:
    """Holds the CUDA graphs of a model with a KV cache. They are all captured before the stage is ready.

    There is a graph for each token count in `graph_sizes`, and a step is padded to the next of those. All else that
    varies between steps is copied into static buffers: the sequences' lengths, pages, branches and adapters.
    """

    @staticmethod
    def supports(eager: ModelPass, mode: KVMode) -> bool:
        # With sequence parallelism, a rank may get no token of the first branch, and the graph needs at least one.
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
        max_size = self._sizes[-1]
        device = model.placement.device
        integers = partial(torch.zeros, dtype=torch.int64, device=device)
        self._hidden = torch.zeros(max_size, model.model_config.hidden_size, dtype=model.placement.dtype, device=device)
        self._cos_sin = torch.zeros(2, max_size, model.cos_sin_pairs, device=device)
        self._attention_plan = integers(PLAN_SIZE)
        self._branches = integers(max_size)
        self._adapter_slots = integers(max_size, 1)
        self._own_adapter_slots = integers(max_size, 1)  # of this rank's tokens, with sequence parallelism
        self._first_branch = integers(FIRST_BRANCH_TOKENS)  # the indices of the tokens that take the first branch
        self._first_branch_adapter_slots = integers(FIRST_BRANCH_TOKENS, 1)
        # By the size, and whether the step has adapters.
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
        if not self._kernels.new_attention(self._cache).plan_static(metadata, size, self._attention_plan):
            return None
        self._hidden[:tokens] = step.hidden
        self._cos_sin[:, :tokens] = step.cos_sin
        return replay()[:tokens].clone()

    def _static_batch(self, size: int, with_adapters: bool) -> ForwardBatch:
        """Returns the batch with which a graph is captured. Its tensors are views of the static buffers."""

        def adapters(slots: Tensor) -> AdapterMapping | None:
            return AdapterMapping(slots) if with_adapters else None

        attention = self._kernels.new_attention(self._cache)
        attention.plan_static(AttentionMetadata.of(self._mode, []), size, self._attention_plan)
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
            first_branch = np.resize(first_branch, FIRST_BRANCH_TOKENS)  # pads by repeating the indices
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
    """Tells whether the graphs run both branches. Decoding takes only the first, and denoising mostly the second."""
    return mode is KVMode.UNCACHED and has_branches(eager.model)


@dataclass
class _Layout:
    """Holds the graph for one batch layout, which is all steps with the same sequence lengths, blocks and adapters."""

    steps: int = 0  # how many steps have had this layout
    inputs: list[Tensor] | None = None  # the graph's static copies of `ModelInput.tensors`
    batch: ForwardBatch | None = None  # the graph reads its tensors, so they must stay alive
    replay: Callable[[], Tensor] | None = None


class ExactGraphs:
    """Holds the graphs of a diffusion transformer, each for one exact batch layout.

    A step cannot be padded, because text and image tokens go through different weights, and attention uses dense
    kernels. But all steps of a request have the same layout, so a layout is captured when it occurs for the second
    time. Ranks that share collectives see the same layouts, and so capture together.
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
        if layout.replay is None:  # the layout is not captured yet, or has an op that a native CPU graph cannot hold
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
        # torch frees a memory pool with its last graph, so a new pool is needed whenever no graph is alive.
        if all(other.replay is None for other in self._layouts.values()):
            native = self._eager.model.kernels.ops.native
            self._pool = native.graph_pool() if native else GraphPool(self._eager.model.placement)
        assert self._pool is not None
        layout.inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in step.tensors]
        static = step.with_tensors(layout.inputs)
        layout.batch = self._eager.prepare(static)
        layout.replay = self._pool.capture(partial(self._eager.forward, static.hidden, layout.batch))
