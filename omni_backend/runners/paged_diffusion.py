"""A denoising stage whose image goes through a language model's blocks, as tokens after each sequence's prompt."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Flags, KVMode, SeqMetadata
from omni_backend.layers.model import Model
from omni_backend.runners.base import Batch, RunnerSpec
from omni_backend.runners.diffusion import (
    DENOISING_BATCHED_TOKENS,
    VAE_WORKSPACE_BYTES,
    DenoiseState,
    DiffusionRunner,
    Prediction,
)
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.step_cache import run_or_reuse
from omni_backend.scheduler.output import ScheduledSequence


@dataclass(frozen=True)
class StepConstants:
    """Holds what all steps of one image need, and what does not depend on its latents."""

    cos_sin: Tensor  # RoPE's, as [2, tokens of all sequences, pairs]
    family: Any = None
    causal: int = 0  # so many of a sequence's first tokens do not attend to those after them
    second_branch: Flags | None = None  # for the tokens of one sequence


class _ActiveRequest(NamedTuple):
    seqs: Sequence[ScheduledSequence]  # those that this step needs
    task: DenoiseState

    @property
    def tokens(self) -> int:
        return len(self.seqs) * self.task.spec.tokens


def denoiser_spec(
    model_runner: ModelRunner[Model],
    *modules: nn.Module,
    max_model_len: int,
    max_seqs: int,
    workspace_bytes: int = VAE_WORKSPACE_BYTES,
) -> RunnerSpec:
    """Describes a `PagedDiffusionRunner`. `modules` are its weights beside the model's."""
    return RunnerSpec.paged(
        model_runner,
        *modules,
        max_model_len=max_model_len,
        max_seqs=max_seqs,
        max_num_batched_tokens=DENOISING_BATCHED_TOKENS,
        workspace_bytes=workspace_bytes,
        saturation=model_runner.saturation,
    )


class PagedDiffusionRunner(DiffusionRunner):
    """Packs the images of all requests into one pass, in which each attends to its prompt's pages."""

    @abstractmethod
    def step_constants(self, task: DenoiseState) -> StepConstants:
        """Computes the task's `constants`, before its first step."""

    @abstractmethod
    def embed(self, task: DenoiseState) -> Tensor:
        """Returns this step's input as [tokens, hidden_size]. It is the same in all of a request's sequences."""

    @abstractmethod
    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        """Turns the last block's [sequences, tokens, hidden_size] into [sequences, *latent_shape]."""

    def active_seqs(self, task: DenoiseState) -> int:
        """Returns how many of the request's first sequences this step needs. Guidance may end before the steps do."""
        return len(task.seqs)

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        model_runner = self.spec.model_runner
        assert model_runner is not None
        requests = [_ActiveRequest(scheduled.seqs[: self.active_seqs(task)], task) for scheduled, task in batch]
        inputs = []
        for seqs, task in requests:
            self.move_to_device(task)
            task.constants = task.constants or self.step_constants(task)
            inputs += [self.embed(task)] * len(seqs)

        def run(hidden: Tensor, chosen: Sequence[int], layers: range) -> Tensor:
            return model_runner.run(_model_input(hidden, [requests[index] for index in chosen], cache, layers))

        sizes = [request.tokens for request in requests]
        step_caches = [request.task.step_cache.of_first(request.tokens) for request in requests]
        hidden, step_caches = run_or_reuse(torch.cat(inputs), sizes, step_caches, model_runner.config.num_layers, run)
        predictions = []
        for (seqs, task), output, step_cache in zip(requests, hidden.split(sizes), step_caches, strict=True):
            predicted = self.predict(task, output.unflatten(0, (len(seqs), -1)))
            predictions.append(Prediction(predicted, step_cache))
        return predictions


def _model_input(hidden: Tensor, requests: Sequence[_ActiveRequest], cache: KVCache, layers: range) -> ModelInput:
    segments = []
    cos_sins = []
    for request in requests:
        constants: StepConstants = request.task.constants
        tokens = request.task.spec.tokens
        visible = np.full(tokens, tokens)  # how many of the step's own tokens each one attends to
        visible[: constants.causal] = np.arange(1, constants.causal + 1)
        for seq in request.seqs:
            segment = SeqMetadata(
                pages=seq.pages,
                context=seq.start,
                kv_lens=seq.start + visible,
                seq=seq.index,
                adapter=seq.adapter,
                second_branch=constants.second_branch,
            )
            segments.append(segment)
        cos_sins.append(constants.cos_sin[:, : request.tokens])
    metadata = AttentionMetadata.of(KVMode.UNCACHED, segments)
    return ModelInput(hidden, torch.cat(cos_sins, dim=1), metadata, cache, layers)
