"""Runs the talker's code predictor, which completes one audio frame for each of a step's requests.

Its passes depend only on the number of frames, so one graph holds all of them, with the sampling between them.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.models.qwen3_omni.model import CodePredictorModel
from omni_backend.ops.device import upload, upload_into
from omni_backend.ops.graph import GraphPool
from omni_backend.ops.sampling import Rules
from omni_backend.runners.graphs import graph_sizes
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.sampling.sampler import SamplingState, params_and_positions, random_keys

# transformers samples the predictor's codes with these.
TOP_K = 50
TOP_P = 0.8
PROMPT_TOKENS = 2  # the talker's hidden state, and the embedding of the frame's first code


class _Inputs(NamedTuple):
    prompts: Tensor  # [frames, PROMPT_TOKENS, hidden_size]
    settings: Tensor  # [frames, 3], as in `Rules`
    keys: Tensor  # [frames, groups, 2], for the random numbers

    def first(self, frames: int) -> "_Inputs":
        return _Inputs(*(tensor[:frames] for tensor in self))


class CodePredictor:
    """Each frame is a sequence of its own, in a small KV cache that the next step overwrites."""

    def __init__(self, model: CodePredictorModel, block_size: int) -> None:
        self.model = model
        self._model_runner = ModelRunner(model)
        self._device = model.placement.device
        sizes = model.model_config
        layers = tuple(range(sizes.num_layers))
        self._layout = Layout(layers, sizes.kv_heads, sizes.head_dim, block_size, model.placement.dtype_name)
        self._frame_tokens = PROMPT_TOKENS + model.num_groups - 1  # the last code is not an input
        self._frame_pages = pages_for(self._frame_tokens, block_size)
        self._passes: dict[int, list[ForwardBatch]] = {}  # by the number of frames
        self._replays: dict[int, Callable[[], Tensor]] = {}

    @torch.inference_mode()
    def capture(self, max_frames: int) -> None:
        """Allocates the KV cache and, on a GPU, captures the graphs. It must be called before `predict`."""
        placement = self.model.placement
        kernels = self.model.kernels
        sizes = graph_sizes(KVMode.STORED, max_frames)
        largest = sizes[-1]
        self._replays = {}
        self._passes = {}
        self._cache = KVCache(self._layout, max(max_frames, largest) * self._frame_pages, placement)
        if not placement.uses_graphs or not kernels.capturable or "sample" in kernels.fallbacks:
            return
        zeros = partial(torch.zeros, device=self._device)
        self._static = _Inputs(
            prompts=zeros(largest, PROMPT_TOKENS, self.model.model_config.hidden_size, dtype=placement.dtype),
            settings=zeros(largest, 3),
            keys=zeros(largest, self.model.num_groups, 2, dtype=torch.int32),
        )
        pool = GraphPool(placement)
        for size in reversed(sizes):
            self._replays[size] = pool.capture(partial(self._run, self._passes_for(size), self._static.first(size)))

    def predict(self, prompts: Tensor, states: Sequence[SamplingState], frame_indices: Ints) -> Tensor:
        """Returns the codes after each frame's first, as [frames, groups]. Logits that are not finite give -1."""
        frames = len(states)
        groups = self.model.num_groups
        params, _ = params_and_positions(states)
        settings = params["settings"].copy()
        code_indices = frame_indices * groups + np.arange(groups)[:, None]
        keys = random_keys(params, code_indices).swapaxes(0, 1).copy()
        sizes = sorted(self._replays)
        if not sizes or frames > sizes[-1]:
            inputs = _Inputs(prompts, upload(settings, self._device), upload(keys, self._device))
            return self._run(self._passes_for(frames), inputs)
        self._static.prompts[:frames] = prompts
        upload_into(self._static.settings, settings)
        upload_into(self._static.keys, keys)
        replay = self._replays[sizes[bisect_left(sizes, frames)]]
        return replay()[:frames].clone()

    def _run(self, passes: Sequence[ForwardBatch], inputs: _Inputs) -> Tensor:
        frames = len(inputs.prompts)
        keys_by_group = inputs.keys.transpose(0, 1).contiguous()
        codes: list[Tensor] = []
        hidden = inputs.prompts.flatten(0, 1)
        for group, batch in enumerate(passes):
            if codes:
                hidden = self.model.embed_group(codes[-1].clamp(min=0), group - 1)
            hidden = self._model_runner.eager.forward(hidden, batch)
            last_hidden = hidden.unflatten(0, (frames, -1))[:, -1].contiguous()
            logits = self.model.group_logits(last_hidden, group)
            floors = logits.topk(min(TOP_K, logits.shape[1]), sorted=False).values.amin(1)
            codes.append(self.model.kernels.ops.sample(logits, Rules(inputs.settings, keys_by_group[group], floors)))
        return torch.stack(codes, 1)

    def _passes_for(self, frames: int) -> list[ForwardBatch]:
        """Plans one pass for each group. The first reads the prompts, and each later one the code before."""
        if frames not in self._passes:
            bounds = [0, *range(PROMPT_TOKENS, self._frame_tokens + 1)]
            self._passes[frames] = [self._plan(frames, start, end) for start, end in pairwise(bounds)]
        return self._passes[frames]

    def _plan(self, frames: int, start: int, end: int) -> ForwardBatch:
        pages_by_frame = np.arange(frames * self._frame_pages).reshape(frames, -1).tolist()
        kv_lens = np.arange(start, end) + 1
        metadata = AttentionMetadata.of(KVMode.STORED, [SeqMetadata(pages, start, kv_lens) for pages in pages_by_frame])
        cos_sin = self.model.cos_sin(metadata.kv_lens - 1)
        unread_hidden = torch.empty(0)
        return self._model_runner.eager.prepare(ModelInput(unread_hidden, cos_sin, metadata, self._cache))
