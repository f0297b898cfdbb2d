"""Computes log probabilities of the model's own distribution, before the penalties, the temperature and the filters."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.device import download, upload
from omni_backend.text.vocabulary import Scores

PROMPT_TOKENS_AT_ONCE = 32  # a long prompt's logits would not fit into memory together


class StepScores:
    """Computes a step's log probabilities on the device. They can be read once the device has done the step."""

    def __init__(self, logits: Tensor, tokens: Tensor, top_counts: NDArray[np.int32]) -> None:
        """`top_counts` says for each row how many of the likeliest tokens to give, or is -1 if it wants no scores."""
        self._rows = np.flatnonzero(top_counts >= 0)
        self._top_counts = top_counts[self._rows]
        rows = upload(self._rows, logits.device)
        logprobs = logits.index_select(0, rows).log_softmax(1)
        chosen_tokens = tokens.index_select(0, rows).clamp(min=0)
        chosen = logprobs.gather(1, chosen_tokens[:, None])
        top = logprobs.topk(min(int(top_counts.max()), logits.shape[1]))
        self._chosen = download(chosen[:, 0])
        self._ranks = download((logprobs > chosen).sum(1) + 1)
        self._top_logprobs = download(top.values)
        self._top_tokens = download(top.indices)

    def read(self, tokens: Sequence[int]) -> dict[int, Scores]:
        """Returns the scores by row: the chosen token's first, and then those of the likeliest tokens."""
        chosen = self._chosen.tolist()
        ranks = self._ranks.tolist()
        top_logprobs = self._top_logprobs.tolist()
        top_tokens = self._top_tokens.tolist()
        by_row = {}
        for index, row in enumerate(self._rows.tolist()):
            scores = [(tokens[row], chosen[index], ranks[index])]
            logprobs = top_logprobs[index][: self._top_counts[index]]
            for token, logprob in zip(top_tokens[index], logprobs, strict=False):
                scores.append((token, logprob, logprobs.index(logprob) + 1))  # tokens that tie have the same rank
            by_row[row] = scores
        return by_row


class PromptScores:
    """Gathers the scores of a prompt's tokens, from the second on, over the steps of its prefill."""

    def __init__(self, prompt: Sequence[int], top_count: int) -> None:
        self._targets = prompt[1:]
        self._top_count = top_count
        self._parts: list[tuple[Sequence[int], StepScores]] = []
        self._num_scored = 0

    def add(self, start: int, hidden: Tensor, compute_logits: Callable[[Tensor], Tensor]) -> None:
        """Takes the hidden states of the tokens from `start` on. After a preemption, some come a second time."""
        end = min(start + len(hidden), len(self._targets))
        for first in range(self._num_scored, end, PROMPT_TOKENS_AT_ONCE):
            last = min(first + PROMPT_TOKENS_AT_ONCE, end)
            targets = self._targets[first:last]
            logits = compute_logits(hidden[first - start : last - start])
            top_counts = np.full(len(targets), self._top_count, np.int32)
            self._parts.append((targets, StepScores(logits, upload(targets, hidden.device), top_counts)))
            self._num_scored = last

    def read(self) -> list[Scores]:
        return [each for targets, scores in self._parts for each in scores.read(targets).values()]
