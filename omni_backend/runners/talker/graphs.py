"""Captures and replays the talker's CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode
from omni_backend.ops.graph import GraphPool
from omni_backend.runners.graphs import PLAN_SIZE, graph_sizes
from omni_backend.runners.static_arrays import StaticArrays
from omni_backend.runners.talker.frame import FrameSampler
from omni_backend.runners.talker.inputs import Array, FrameInputs, StepInputs, TokenInputs
from omni_backend.runners.talker.model import blocks_batch

# The tokens of the largest graph for steps with prompts. Such a graph runs each token as a decode, which reads the
# sequence's keys once for every token, and so does not suit a long prompt.
MAX_PROMPT_TOKENS = 256
# With a large batch, that graph has this many tokens for each request instead. Nearly every step of such a batch has a
# new prompt, which must fit beside the decodes.
TOKENS_PER_REQUEST = 1.5
ADDED_ROWS = 8  # the rows of `TokenInputs.added` in a graph


class _Graph(NamedTuple):
    inputs: StaticArrays
    replay: Callable[[], Tensor]


class StepGraphs:
    """Holds graphs of a whole step: the embeddings, the talker's blocks, the first code, and the predictor's passes.

    There is one for each of some numbers of tokens, and a step is padded to the next of those. It may have prompts.
    """

    def __init__(
        self, sampler: FrameSampler, cache: KVCache, pool: GraphPool, example: StepInputs, requests: int, tokens: int
    ) -> None:
        """`requests` and `tokens` are the most that a step can have. `example` gives the arrays' dtypes and widths."""
        self._sampler = sampler
        self._model = sampler.model
        self._cache = cache
        self._attention_plan = torch.zeros(PLAN_SIZE, dtype=torch.int64, device=self._model.placement.device)
        self._sizes = graph_sizes(KVMode.STORED, requests)
        max_frames = self._sizes[-1]
        max_tokens = max(MAX_PROMPT_TOKENS, int(TOKENS_PER_REQUEST * max_frames))
        while self._sizes[-1] < min(tokens, max_tokens):
            self._sizes.append(min(2 * self._sizes[-1], max_tokens))
        self._graphs: dict[int, _Graph] = {}
        for size in reversed(self._sizes):  # the smaller graphs then fit in the largest one's memory
            self._graphs[size] = self._capture(pool, example, size, min(size, max_frames))

    def replay(self, inputs: StepInputs, metadata: AttentionMetadata) -> Tensor | None:
        """Returns the step's frames, followed by padding, or None if no graph fits the step."""
        tokens = len(metadata.kv_lens)
        if tokens > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, tokens)]
        graph = self._graphs[size]
        arrays = [*inputs.tokens, *inputs.frames, *inputs.text]
        if not graph.inputs.has_room_for(arrays):
            return None
        attention = self._model.kernels.new_attention(self._cache)
        if not attention.plan_static(_as_decodes(metadata), size, self._attention_plan):
            return None
        graph.inputs.fill(arrays)
        return graph.replay()

    def _capture(self, pool: GraphPool, example: StepInputs, size: int, frames: int) -> _Graph:
        tokens = TokenInputs(*(_with_rows(array, size) for array in example.tokens))
        tokens = tokens._replace(added=_with_rows(example.tokens.added, ADDED_ROWS))
        largest = [*tokens]
        largest += [_with_rows(array, frames) for array in example.frames]
        largest += [_with_rows(array, size) for array in example.text]
        static = StaticArrays(largest, self._model.placement.device)
        first_text = len(tokens) + len(example.frames)
        inputs = StepInputs(
            tokens=TokenInputs(*static.tensors[: len(tokens)]),
            frames=FrameInputs(*static.tensors[len(tokens) : first_text]),
            text=static.tensors[first_text:],
        )
        attention = self._model.kernels.new_attention(self._cache)
        attention.plan_static(AttentionMetadata.of(KVMode.STORED, []), size, self._attention_plan)

        def step() -> Tensor:
            batch = blocks_batch(self._model, inputs.tokens.cos_sin.transpose(0, 1).contiguous(), attention)
            hidden = self._model(self._sampler.embed(inputs.tokens, inputs.text), batch)
            return self._sampler.sample(hidden.index_select(0, inputs.frames.last_tokens), inputs.frames)

        return _Graph(static, pool.capture(step))


class SamplingGraphs:
    """Holds graphs of only the first code and the predictor's passes, for the steps that `StepGraphs` cannot run."""

    def __init__(self, sampler: FrameSampler, pool: GraphPool, example: FrameInputs, requests: int) -> None:
        placement = sampler.model.placement
        width = sampler.model.model_config.hidden_size
        self._sizes = graph_sizes(KVMode.STORED, requests)
        self._last_hidden = torch.zeros(self._sizes[-1], width, dtype=placement.dtype, device=placement.device)
        self._graphs: dict[int, _Graph] = {}
        for size in reversed(self._sizes):
            static = StaticArrays([_with_rows(array, size) for array in example], placement.device)
            sample = partial(sampler.sample, self._last_hidden[:size], FrameInputs(*static.tensors))
            self._graphs[size] = _Graph(static, pool.capture(sample))

    def replay(self, last_hidden: Tensor, frames: FrameInputs) -> Tensor | None:
        """Returns the frames, followed by padding, or None if there are too many."""
        if len(last_hidden) > self._sizes[-1]:
            return None
        graph = self._graphs[self._sizes[bisect_left(self._sizes, len(last_hidden))]]
        self._last_hidden[: len(last_hidden)] = last_hidden
        graph.inputs.fill(frames)
        return graph.replay()


def _with_rows(array: Array, rows: int) -> Array:
    return np.zeros((rows, *array.shape[1:]), array.dtype)


def _as_decodes(metadata: AttentionMetadata) -> AttentionMetadata:
    """Describes each token as a sequence of its own, which has the pages of the token's real sequence.

    The result is the same, because a layer stores the keys and values of all tokens before any of them attends.
    """
    if len(metadata.kv_lens) == len(metadata.counts):
        return metadata
    by_sequence = np.split(metadata.pages, metadata.first_pages[1:])
    pages = np.concatenate([np.tile(own, count) for own, count in zip(by_sequence, metadata.counts, strict=True)])
    decodes = replace(metadata, table=metadata.table.repeat(metadata.counts, axis=0), pages=pages)
    decodes.counts[:] = 1
    decodes.contexts[:] = metadata.kv_lens - 1
    return decodes
