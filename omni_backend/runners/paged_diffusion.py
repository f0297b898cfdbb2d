"""A denoising stage whose image goes through a stack, as tokens after each row's prompt."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Flags, ForwardBatch, KVMode, SeqMetadata
from omni_backend.layers.stack import Stack
from omni_backend.runners.base import Batch
from omni_backend.runners.diffusion import DenoiseState, DiffusionRunner, Prediction
from omni_backend.runners.step_cache import run_or_reuse
from omni_backend.scheduler.output import ScheduledSequence


@dataclass(frozen=True)
class StepConstants:
    """What an image's steps need and its latents do not change."""

    cos_sin: Tensor  # the cosines and sines, as [2, tokens of all rows, pairs]
    family: Any = None
    causal: int = 0  # so many of a row's first tokens do not see those after them
    generation: Flags | None = None  # for a row's tokens


class PagedDiffusionRunner(DiffusionRunner):
    stack: Stack

    @abstractmethod
    def step_constants(self, task: DenoiseState) -> StepConstants:
        """Asked once, and then kept as the task's `constants`."""

    @abstractmethod
    def embed(self, task: DenoiseState) -> Tensor:
        """A row's tokens at this step, as [tokens, width]. All rows have the same."""

    @abstractmethod
    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        """From the last block's [rows, tokens, width] to [rows, *latent_shape]."""

    def active_seqs(self, task: DenoiseState) -> int:
        """How many of its first rows this step needs. Guidance may end before the steps do."""
        return len(task.seqs)

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        active = [(scheduled.seqs[: self.active_seqs(task)], task) for scheduled, task in batch]
        sizes, inputs = [len(seqs) * task.spec.tokens for seqs, task in active], []
        for seqs, task in active:
            self.move_to_device(task)
            task.constants = task.constants or self.step_constants(task)
            inputs += [self.embed(task)] * len(seqs)

        def run(hidden: Tensor, chosen: Sequence[int], layers: range) -> Tensor:
            return self.stack.run(hidden, _forward_batch([active[index] for index in chosen], cache), layers)

        caches = [task.step_cache.of_first(size) for (_, task), size in zip(active, sizes, strict=True)]
        hidden, caches = run_or_reuse(torch.cat(inputs), sizes, caches, self.stack.shape.num_layers, run)
        return [
            Prediction(self.predict(task, own.unflatten(0, (len(seqs), -1))), kept)
            for (seqs, task), own, kept in zip(active, hidden.split(sizes), caches, strict=True)
        ]


def _forward_batch(active: Sequence[tuple[Sequence[ScheduledSequence], DenoiseState]], cache: KVCache) -> ForwardBatch:
    segments, cos_sin = [], []
    for seqs, task in active:
        constants: StepConstants = task.constants
        own = np.full(task.spec.tokens, task.spec.tokens)
        own[: constants.causal] = np.arange(1, constants.causal + 1)
        segments += [
            SeqMetadata(r.pages, r.start, r.start + own, r.index, r.adapter, constants.generation) for r in seqs
        ]
        cos_sin.append(constants.cos_sin[:, : len(seqs) * task.spec.tokens])
    return ForwardBatch(cache, AttentionMetadata.of(KVMode.UNCACHED, segments), torch.cat(cos_sin, dim=1))
