"""Attention for the packed tokens of one step, over keys and values that lie in pages.

Every mask is a prefix: a query sees the first `reach` keys of its row. That covers causal text,
images whose tokens attend both ways, and cross-attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import upload

if TYPE_CHECKING:
    from omni_backend.kv.rows import Span
    from omni_backend.scheduler.plan import Piece

Attention = Callable[[int, Tensor, Tensor, Tensor, int | None], Tensor]  # as PagedAttention is called
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
NEVER = 1 << 40


class Keys(Enum):
    """What becomes of the step's own keys and values."""

    STORED = auto()  # written to the pages, after the context
    PASSING = auto()  # attended to after the context, and then dropped
    NONE = auto()


@dataclass(frozen=True)
class Segment:
    """One row's queries."""

    pages: Sequence[int]
    context: int  # tokens that the pages hold before this step
    reach: Ints  # for each query
    row: int = 0  # among its request's
    adapter: str = ""
    twin: Flags | None = None  # for each query: whether it takes the blocks' second set of weights


def prompt_segment(piece: Piece, spans: Sequence[Span] = ()) -> Segment:
    reach = np.arange(piece.start + 1, piece.start + len(piece.tokens) + 1)
    for span in spans:
        reach[(reach > span.start) & (reach <= span.end)] = span.end
    return Segment(piece.pages, piece.start, reach, piece.row, piece.adapter)


def last_of(pieces: Sequence[Piece], wanted: Sequence[int], hidden: Tensor) -> Tensor:
    """The hidden state of each wanted piece's last token."""
    if len(wanted) == len(hidden):
        return hidden
    last = np.cumsum([len(piece.tokens) for piece in pieces])[list(wanted)] - 1
    return hidden.index_select(0, upload(last, hidden.device))


@dataclass
class _Group:
    """Segments with as many queries, and about as many keys, which are padded into one call."""

    queries: Tensor  # [segments, queries]: places among the step's tokens
    slots: Tensor  # [segments, keys in pages]
    key_numbers: Tensor  # [segments, 1, 1, keys]: places in the row, and NEVER for padding
    reach: Tensor  # [segments, 1, queries, 1]
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self.masks:
            visible = self.key_numbers < self.reach
            if window is not None:
                visible &= self.key_numbers >= self.reach - window
            self.masks[window] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self.masks[window]


class PagedAttention:
    """Gathers the pages for torch's attention. Made once for a step, and called for each layer."""

    def __init__(self, cache: KVCache, segments: Sequence[Segment], keys: Keys) -> None:
        self._cache = cache
        self._keys = keys
        members = defaultdict(list)
        written = []
        first = 0
        for segment in segments:
            length = len(segment.reach)
            slots = self._slots(segment.pages, segment.context + length * (keys is Keys.STORED))
            written.append(slots[segment.context :])
            members[length, (segment.context + length).bit_length(), not len(slots)].append((first, segment, slots))
            first += length
        self._written = self._tensor(np.concatenate(written))
        self._groups = [self._group(group) for group in members.values()]

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, window: int | None = None
    ) -> Tensor:
        """All are [tokens, heads, channels]. With a `window`, a query sees only that many keys."""
        keys, values = self._cache.slots(layer)
        if self._keys is Keys.STORED:
            assert k is not None and v is not None
            keys.index_copy_(0, self._written, k)
            values.index_copy_(0, self._written, v)
        out = q.new_empty(q.shape)
        for group in self._groups:
            found = F.scaled_dot_product_attention(
                _pick(q, group.queries).transpose(1, 2),
                self._gather(keys, k, group),
                self._gather(values, v, group),
                group.mask(window, q.dtype),
                enable_gqa=q.shape[1] != keys.shape[1],
            )
            out.index_copy_(0, group.queries.flatten(), found.transpose(1, 2).flatten(0, 1))
        return out

    def _gather(self, paged: Tensor, own: Tensor | None, group: _Group) -> Tensor:
        gathered = _pick(paged, group.slots)
        if self._keys is Keys.PASSING:
            assert own is not None
            gathered = torch.cat([gathered, _pick(own, group.queries)], dim=1)
        return gathered.transpose(1, 2)

    def _slots(self, pages: Sequence[int], tokens: int) -> Ints:
        starts = np.asarray(pages, dtype=np.int64)[:, None] * self._cache.page_stride
        return (starts + np.arange(self._cache.layout.block_size)).ravel()[:tokens]

    def _group(self, members: list[tuple[int, Segment, Ints]]) -> _Group:
        firsts, segments, slots = zip(*members, strict=True)
        own = np.arange(len(segments[0].reach))
        width = max(map(len, slots))
        padding = np.arange(width) >= np.array([len(row) for row in slots])[:, None]
        numbers = np.where(padding, NEVER, np.arange(width))
        if self._keys is Keys.PASSING:
            numbers = np.hstack([numbers, np.array([segment.context for segment in segments])[:, None] + own])
        # Padding repeats the row's own slots. Any other may hold a NaN, which no mask can hide.
        padded = np.stack([np.resize(row, width) for row in slots])
        reach = np.stack([segment.reach for segment in segments])
        return _Group(
            self._tensor(np.array(firsts)[:, None] + own),
            self._tensor(padded),
            self._tensor(numbers[:, None, None, :]),
            self._tensor(reach[:, None, :, None]),
        )

    def _tensor(self, array: Ints) -> Tensor:
        return upload(array, self._cache.tensor.device)


def _pick(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).unflatten(0, places.shape)
