"""Runs the talker's code predictor, which completes one audio frame for each of a step's requests."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.talker.model import PredictorModel
from omni_backend.runners.talker.sampling import top_k_rules

PROMPT_TOKENS = 2  # the talker's hidden state, and the embedding of the frame's first code


class CodePredictor:
    """Each frame is a sequence of its own, in a small KV cache that the next step overwrites.

    The passes depend only on the number of frames, so they are planned once for each number. On a GPU the caller
    captures all of them in its graph. On a CPU each pass is replayed from the model runner's graph.
    """

    def __init__(self, model: PredictorModel, block_size: int, top_k: int) -> None:
        self.model = model
        self.model_runner = ModelRunner(model)
        self._top_k = top_k
        sizes = model.model_config
        layers = tuple(range(sizes.num_layers))
        self._layout = Layout(layers, sizes.kv_heads, sizes.head_dim, block_size, model.placement.dtype_name)
        self._frame_tokens = PROMPT_TOKENS + model.num_groups - 1  # the last code is not an input
        self._frame_pages = pages_for(self._frame_tokens, block_size)
        self._passes: dict[int, list[tuple[ModelInput, ForwardBatch]]] = {}  # by the number of frames

    def allocate(self, max_frames: int) -> None:
        """Allocates the KV cache. It must be called before `predict`."""
        self._passes = {}
        self._cache = KVCache(self._layout, max_frames * self._frame_pages, self.model.placement)
        if self.model.placement.uses_native:
            self.model_runner.capture(self._cache, KVMode.STORED, PROMPT_TOKENS * max_frames)

    def predict(self, prompts: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Returns the codes after each frame's first, as [frames, groups]. Logits that are not finite give -1.

        `prompts` is [frames, PROMPT_TOKENS, width], and `keys` is [frames, groups, 2].
        """
        model = self.model
        frames = len(prompts)
        keys_by_group = keys.transpose(0, 1).contiguous()
        codes: list[Tensor] = []
        embeddings = prompts.flatten(0, 1)
        for group, (step, batch) in enumerate(self._passes_for(frames)):
            if codes:
                embeddings = model.embed_group(codes[-1].clamp(min=0), group - 1)
            hidden = self._run_blocks(model.project(embeddings), step, batch)
            last_hidden = hidden.unflatten(0, (frames, -1))[:, -1].contiguous()
            logits = model.group_logits(last_hidden, group)
            rules = top_k_rules(logits, settings, keys_by_group[group], self._top_k)
            codes.append(model.kernels.ops.sample(logits, rules))
        return torch.stack(codes, 1)

    def _run_blocks(self, hidden: Tensor, step: ModelInput, batch: ForwardBatch) -> Tensor:
        if self.model.placement.uses_native:
            return self.model_runner.run(step.with_tensors([hidden, step.cos_sin]))
        return self.model_runner.eager.forward(hidden, batch)

    def _passes_for(self, frames: int) -> list[tuple[ModelInput, ForwardBatch]]:
        """Plans one pass for each group. The first reads the prompts, and each later one the code before."""
        if frames not in self._passes:
            bounds = [0, *range(PROMPT_TOKENS, self._frame_tokens + 1)]
            self._passes[frames] = [self._plan(frames, start, end) for start, end in pairwise(bounds)]
        return self._passes[frames]

    def _plan(self, frames: int, start: int, end: int) -> tuple[ModelInput, ForwardBatch]:
        pages_by_frame = np.arange(frames * self._frame_pages).reshape(frames, -1).tolist()
        kv_lens = np.arange(start, end) + 1
        metadata = AttentionMetadata.of(KVMode.STORED, [SeqMetadata(pages, start, kv_lens) for pages in pages_by_frame])
        cos_sin = self.model.cos_sin(metadata.kv_lens - 1)
        unread_hidden = torch.empty(0)
        step = ModelInput(unread_hidden, cos_sin, metadata, self._cache)
        return step, self.model_runner.eager.prepare(step)
