"""Runs the talker's code predictor, which completes one audio frame for each of a step's requests."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.runners.talker.model import PredictorModel, blocks_batch
from omni_backend.runners.talker.sampling import top_k_rules

if TYPE_CHECKING:  # a GPU's worker does not import LLVM
    from omni_backend.ops.native.graph import NativeGraph, NativeGraphPool

PROMPT_TOKENS = 2  # the talker's hidden state, and the embedding of the frame's first code
PLAN_NUMBERS_PER_FRAME = 16  # an upper bound for a native attention plan, without the frame's pages


class CodePredictor:
    """Each frame is a sequence of its own, in a small KV cache that the next step overwrites.

    There is one pass for each group. The first reads the prompts, and each later one the code before. On a GPU, the
    caller captures all passes in its graph. On a CPU, each pass has a native graph of its own.
    """

    def __init__(self, model: PredictorModel, block_size: int, top_k: int) -> None:
        self.model = model
        self.passes: list[_Pass] = []
        self._top_k = top_k
        sizes = model.model_config
        layers = tuple(range(sizes.num_layers))
        self._layout = Layout(layers, sizes.kv_heads, sizes.head_dim, block_size, model.placement.dtype_name)

    def allocate(self, max_frames: int) -> None:
        """Allocates the KV cache, and captures a CPU's graphs. It must be called before `predict`."""
        model = self.model
        frame_tokens = PROMPT_TOKENS + model.num_groups - 1  # the last code is not an input
        frame_pages = pages_for(frame_tokens, self._layout.block_size)
        cache = KVCache(self._layout, max_frames * frame_pages, model.placement)
        self.passes = [_Pass(model, group, cache, frame_pages) for group in range(model.num_groups)]
        native = model.kernels.ops.native
        if native and not model.placement.eager:
            pool = native.graph_pool()
            for each in self.passes:
                each.capture(pool, max_frames)

    def predict(self, prompts: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Returns the codes after each frame's first, as [frames, groups]. Logits that are not finite give -1.

        `prompts` is [frames, PROMPT_TOKENS, width], and `keys` is [frames, groups, 2].
        """
        keys_by_group = keys.transpose(0, 1).contiguous()
        codes: list[Tensor] = []
        embeddings = prompts.flatten(0, 1)
        for group, each in enumerate(self.passes):
            if codes:
                embeddings = self.model.embed_group(codes[-1].clamp(min=0), group - 1)
            logits = each.run(embeddings)
            rules = top_k_rules(logits, settings, keys_by_group[group], self._top_k)
            codes.append(self.model.kernels.ops.sample(logits, rules))
        return torch.stack(codes, 1)


class _Pass:
    """Computes one group's logits. Its attention depends only on the number of frames, so it is seldom planned."""

    def __init__(self, model: PredictorModel, group: int, cache: KVCache, frame_pages: int) -> None:
        self._model = model
        self._group = group
        self._cache = cache
        self._frame_pages = frame_pages
        end = PROMPT_TOKENS + group
        self._positions = np.arange(end - 1 if group else 0, end)  # of each frame's tokens
        self._batches: dict[int, ForwardBatch] = {}  # by the number of frames. A CUDA graph reads their tensors.
        self.graph: NativeGraph | None = None

    def capture(self, pool: "NativeGraphPool", max_frames: int) -> None:
        """Captures a native graph, which serves any number of frames, unless the pass has an op without a kernel."""
        model = self._model
        max_tokens = max_frames * len(self._positions)
        self._embeddings = torch.empty(max_tokens, model.embedding_size, dtype=model.placement.dtype)
        self._plan = torch.empty(max_frames * (PLAN_NUMBERS_PER_FRAME + self._frame_pages), dtype=torch.int64)
        self._attention = model.kernels.new_attention(self._cache)
        if not self._plan_static(max_frames):
            return
        self._static_batch = self._batch(max_frames, self._attention)  # the graph holds only its tensors' addresses
        graph = pool.capture(partial(self._forward, self._embeddings, self._static_batch))
        self.graph = graph if graph and graph.is_resizable() else None

    def run(self, embeddings: Tensor) -> Tensor:
        """Returns float32 logits for each frame's last token."""
        per_frame = len(self._positions)
        frames = len(embeddings) // per_frame
        if self.graph:
            if frames != self._planned_frames:
                self._plan_static(frames)
            self._embeddings[: len(embeddings)] = embeddings
            logits = self.graph.replay_first(len(embeddings))
        else:
            if frames not in self._batches:
                attention = self._model.kernels.attention(self._cache, self._metadata(frames))
                self._batches[frames] = self._batch(frames, attention)
            logits = self._forward(embeddings, self._batches[frames])
        return logits[per_frame - 1 :: per_frame].float()

    def _forward(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        hidden = self._model(self._model.project(embeddings), batch)
        return self._model.group_logits(hidden, self._group)

    def _plan_static(self, frames: int) -> bool:
        self._planned_frames = frames
        return self._attention.plan_static(self._metadata(frames), len(self._embeddings), self._plan)

    def _metadata(self, frames: int) -> AttentionMetadata:
        pages_by_frame = np.arange(frames * self._frame_pages).reshape(frames, -1).tolist()
        seqs = [SeqMetadata(pages, int(self._positions[0]), self._positions + 1) for pages in pages_by_frame]
        return AttentionMetadata.of(KVMode.STORED, seqs)

    def _batch(self, frames: int, attention: AttentionBackend) -> ForwardBatch:
        return blocks_batch(self._model, self._model.cos_sin(np.tile(self._positions, frames)), attention)
