"""The rows of a denoising step, and how their tokens lie packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.distributed.collectives import Collectives
from omni_backend.ops.device import upload
from omni_backend.ops.modulation import Lines


class Segment(NamedTuple):
    """Tokens with one conditioning."""

    tokens: int
    text: bool = False


@dataclass(frozen=True)
class DitRow:
    hidden: Tensor  # [tokens, width]
    cos_sin: Tensor  # [2, tokens, pairs]
    conditioning: Tensor  # a line for each segment
    segments: tuple[Segment, ...]
    contexts: tuple[Tensor, ...] = ()  # for cross attention, each [tokens, width] and as long in every row
    adapter: str = ""
    adapter_scale: float = 1.0


class Runs(NamedTuple):
    """The stretches of a tensor's lines that go through the same weights."""

    branches: list[tuple[slice, int]]  # 1 for the text's
    adapted: list[tuple[slice, int, DitRow]]


class _Placed(NamedTuple):
    seq: int
    number: int  # among its row's segments
    tokens: int
    text: bool


class PackedRows:
    """Every other row lies back to front. So text meets text and image image, and one product serves both."""

    def __init__(self, seqs: Sequence[DitRow], ranks: Collectives) -> None:
        self._seqs, device = seqs, seqs[0].hidden.device
        self._segments = segments = [
            _Placed(index, number, *segment)
            for index, seq in enumerate(seqs)
            for number, segment in list(enumerate(seq.segments))[:: 1 if index % 2 else -1]
        ]
        self.lengths, sizes = [len(seq.hidden) for seq in seqs], [[each.tokens for each in r.segments] for r in seqs]
        hidden = [seq.hidden.split(own) for seq, own in zip(seqs, sizes, strict=True)]
        cos_sin = [seq.cos_sin.split(own, dim=1) for seq, own in zip(seqs, sizes, strict=True)]
        self.hidden = ranks.own_tokens(torch.cat([hidden[each.seq][each.number] for each in segments]))
        self.cos_sin = torch.cat([cos_sin[each.seq][each.number] for each in segments], dim=1)
        self.contexts = [torch.cat(each) for each in zip(*(seq.contexts for seq in seqs), strict=True)]

        by_line = sorted(segments, key=lambda each: each.text)
        self.conditioning = torch.stack([seqs[each.seq].conditioning[each.number] for each in by_line])
        row_of, branch_of = np.array([(each.seq, each.text) for each in by_line]).T
        lines = np.repeat([by_line.index(each) for each in segments], [each.tokens for each in segments])
        self.branches = upload(branch_of[lines], device)  # of all tokens. What follows is of this rank's.
        if (own := ranks.own_places(len(lines))) is not None:
            lines = lines[own]
        self.lines = Lines(_runs(lines), upload(lines, device))
        self.row_runs = _runs(row_of[lines])
        self.of_tokens, self.of_lines = self._runs(row_of[lines], branch_of[lines]), self._runs(row_of, branch_of)

    def of_context(self, number: int) -> Runs:
        row_of = np.arange(len(self._seqs)).repeat(len(self._seqs[0].contexts[number]))
        return self._runs(row_of, np.zeros_like(row_of))

    def unpack(self, hidden: Tensor) -> list[Tensor]:
        """Each row's tokens, in its own order."""
        parts = dict(zip(self._segments, hidden.split([each.tokens for each in self._segments]), strict=True))
        return [torch.cat([parts[each] for each in sorted(parts) if each.seq == seq]) for seq in range(len(self._seqs))]

    def _runs(self, row_of: NDArray[np.int64], branch_of: NDArray[np.int64]) -> Runs:
        own = [(place, key % 2, self._seqs[key // 2]) for place, key in _runs(2 * row_of + branch_of)]
        return Runs(_runs(branch_of), [each for each in own if each[2].adapter])


def _runs(values: NDArray[np.int64]) -> list[tuple[slice, int]]:
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [(slice(start, end), int(values[start])) for start, end in pairwise(edges)]
