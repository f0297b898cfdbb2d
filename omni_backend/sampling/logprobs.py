"""Log probabilities of the model's own distribution, before the penalties, the temperature and the filters."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.device import download, upload
from omni_backend.text.vocabulary import Scores

PROMPT_ROWS = 32  # of logits at a time


class StepScores:
    def __init__(self, logits: Tensor, tokens: Tensor, asked: NDArray[np.int32]) -> None:
        """`asked` has, for each row, how many to give beside the chosen token's, or -1 for nothing."""
        self._rows = np.flatnonzero(asked >= 0)
        self._asked, at = asked[self._rows], upload(self._rows, logits.device)
        scores = logits.index_select(0, at).log_softmax(1)
        chosen = scores.gather(1, tokens.index_select(0, at).clamp(min=0)[:, None])
        likeliest = scores.topk(min(int(asked.max()), logits.shape[1]))
        self._parts = [download(each) for each in (chosen[:, 0], (scores > chosen).sum(1) + 1, *likeliest)]

    def read(self, tokens: Sequence[int]) -> dict[int, Scores]:
        found = {}
        columns = self._rows.tolist(), self._asked.tolist(), *(part.tolist() for part in self._parts)
        for row, asked, logprob, rank, values, likeliest in zip(*columns, strict=True):
            others = [
                (token, value, values.index(value) + 1) for token, value in zip(likeliest[:asked], values, strict=False)
            ]
            found[row] = [(tokens[row], logprob, rank), *others]
        return found


class PromptScores:
    """Of each of a prompt's tokens but the first, gathered over the steps that read it."""

    def __init__(self, prompt: Sequence[int], asked: int) -> None:
        self._targets, self._asked = prompt[1:], asked
        self._parts: list[tuple[Sequence[int], StepScores]] = []
        self._done = 0

    def add(self, start: int, hidden: Tensor, logits: Callable[[Tensor], Tensor]) -> None:
        """`hidden` is of the tokens from `start` on. After a preemption, some come a second time."""
        end = min(start + len(hidden), len(self._targets))
        for first in range(self._done, end, PROMPT_ROWS):
            targets = self._targets[first : min(first + PROMPT_ROWS, end)]
            own, asked = hidden[first - start :][: len(targets)], np.full(len(targets), self._asked, np.int32)
            self._parts.append((targets, StepScores(logits(own), upload(targets, hidden.device), asked)))
            self._done += len(targets)

    def read(self) -> list[Scores]:
        return [each for targets, scores in self._parts for each in scores.read(targets).values()]
