"""Holds the part of a step that is the same in every stage that samples tokens."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.layers.model import Model
from omni_backend.ops.device import upload
from omni_backend.runners.base import Batch
from omni_backend.sampling.sampler import Pending, SamplerOutput, SamplingState, latest_of, sample


class SamplingStep:
    """Gives a runner the input tokens of a causal pass, and samples from the pass's hidden states.

    A request samples only in a step that computes its last token, and so not in an earlier chunk of its prefill.

    With asynchronous scheduling, the previous step may still be sampling a request's input token. Such a pending token
    exists only on the device, and is copied into the inputs there.
    """

    def __init__(
        self, model: Model, batch: Batch[Any], states: Sequence[SamplingState | None], pending: Pending | None
    ) -> None:
        """`states` has each request's sampling state, or None for one that only stores keys and values."""
        self._model = model
        self._batch = batch
        self._states = states
        self._device = model.placement.device
        self.seqs = [seq for scheduled, _ in batch for seq in scheduled.seqs]
        self.metadata = AttentionMetadata.causal(self.seqs)
        self.pending_tokens = latest_of(pending)
        self.sampling_requests = [
            index for index, (scheduled, _) in enumerate(batch) if scheduled.catches_up and states[index]
        ]

    def input_tokens(self) -> Tensor:
        """Returns the step's packed tokens on the device."""
        on_host = np.fromiter(chain.from_iterable([seq.tokens for seq in self.seqs]), np.int64)
        tokens = upload(on_host, self._device)
        if self.pending_tokens is None:
            return tokens
        return self.with_pending(tokens, self.pending_tokens.tokens)

    def with_pending(self, inputs: Tensor, sampled: Tensor) -> Tensor:
        """Returns `inputs` with the placeholder of each pending token replaced by its entry of `sampled`."""
        assert self.pending_tokens is not None
        indices = self.metadata.first_tokens[self._seq_indices(self.pending_tokens.requests)]
        return inputs.index_copy(0, upload(indices, self._device), sampled)

    def last_hidden(self, hidden: Tensor) -> Tensor:
        """Returns the hidden state of the last token of each request that samples."""
        if len(self.sampling_requests) == len(hidden):
            return hidden
        ends = self.metadata.counts.cumsum()[self._seq_indices(self.sampling_requests)]
        return hidden.index_select(0, upload(ends - 1, self._device))

    def sample(self, hidden: Tensor, compute_logits: Callable[[Tensor], Tensor]) -> SamplerOutput:
        """Samples the next tokens from the last block's output for all of the step's tokens."""
        logits = compute_logits(self.last_hidden(hidden)) if self.sampling_requests else None
        return sample(self._model.kernels.ops.sample, logits, self._states, self.sampling_requests, self.pending_tokens)

    def _seq_indices(self, requests: Sequence[int] | Ints) -> Sequence[int] | Ints:
        """Returns the index in `seqs` of each given request's sequence. A request that samples has only one."""
        if len(self.seqs) == len(self._batch):
            return requests
        ends = np.cumsum([len(scheduled.seqs) for scheduled, _ in self._batch])
        return ends[requests] - 1
