"""Rules out the tokens that Whisper must not generate next, as openai/whisper's logit filters do.

A transcript is a series of segments, each with a timestamp token, text, and another timestamp token. The host derives
what may follow from each window's tokens, and the device applies that to all windows at once.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_backend.models.whisper.vocabulary import WhisperVocabulary
from omni_backend.ops.device import upload


class Allowed(NamedTuple):
    """Says which tokens may come next."""

    text: bool
    special: bool  # the end token, and those between it and the timestamps
    timestamps: range  # counted from the first timestamp token


class LogitsRules:
    def __init__(self, vocabulary: WhisperVocabulary, device: torch.device) -> None:
        self._end_token = vocabulary.end_token
        self._first_timestamp = vocabulary.first_timestamp_token
        self._num_timestamps = vocabulary.size - vocabulary.first_timestamp_token
        latest_start = vocabulary.max_initial_timestamp
        self._initial_timestamps = range(self._num_timestamps if latest_start is None else latest_start + 1)
        suppression = torch.zeros(vocabulary.size)
        suppression[vocabulary.suppressed_tokens] = -inf
        self._suppression = suppression.to(device)

    def allowed_after(self, tokens: Sequence[int]) -> Allowed:
        """Returns what may follow the tokens that a window has generated so far."""
        if not tokens:
            return Allowed(text=False, special=False, timestamps=self._initial_timestamps)
        first = self._first_timestamp
        latest = next(token for token in reversed(tokens) if token >= first) - first
        if tokens[-1] < first:  # a segment must not end at its own start
            return Allowed(text=True, special=True, timestamps=range(latest + 1, self._num_timestamps))
        closes_segment = len(tokens) > 1 and tokens[-2] < first
        if closes_segment:
            return Allowed(text=False, special=True, timestamps=range(latest, self._num_timestamps))
        return Allowed(text=True, special=True, timestamps=range(0))

    def apply(self, logits: Tensor, generated: Sequence[Sequence[int]]) -> Tensor:
        """Returns the logits with -inf for what is ruled out. Each row has a window's `generated` tokens."""
        # One row for each window: what is added to the text's logits, and then to each logit from the end token on.
        num_special = self._first_timestamp - self._end_token
        biases = np.full((len(generated), 1 + num_special + self._num_timestamps), -inf, np.float32)
        for row, allowed in zip(biases, map(self.allowed_after, generated), strict=True):
            row[0] = 0 if allowed.text else -inf
            row[1 : 1 + num_special] = 0 if allowed.special else -inf
            row[1 + num_special :][allowed.timestamps.start : allowed.timestamps.stop] = 0
        on_device = upload(biases, logits.device)
        logits = logits + self._suppression
        logits[:, : self._end_token].add_(on_device[:, :1])
        logits[:, self._end_token :].add_(on_device[:, 1:])

        # A timestamp comes next if all timestamps together are likelier than any other token.
        others = logits[:, : self._first_timestamp]
        needs_timestamp = logits[:, self._first_timestamp :].logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
        others.add_(torch.where(needs_timestamp, -inf, 0.0))
        return logits
