"""What the blocks need to know of a step. Its tokens are packed, row after row.

A mask is each query's KV length: it sees so many of its row's first keys. That covers causal text, images whose tokens
attend both ways, and cross-attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.kv.layout import Layout
from omni_backend.ops.device import upload

if TYPE_CHECKING:  # they need msgspec
    from omni_backend.kv.sequences import Span
    from omni_backend.scheduler.output import ScheduledSequence

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_CONTEXT = 1
_PAGE_COUNT = 2


class KVMode(Enum):
    """What becomes of the step's own keys and values."""

    STORED = 0  # written to the pages, after the context
    UNCACHED = 1  # attended to after the context, and then dropped
    NONE = 2  # there are none, as in cross-attention


@dataclass(frozen=True)
class SeqMetadata:
    """One row's queries."""

    pages: Sequence[int]
    context: int  # tokens that the pages hold before this step
    kv_lens: Ints  # for each query
    seq: int = 0  # among its request's
    adapter: str = ""
    second_branch: Flags | None = None  # for each query: whether it takes the blocks' generation branch


@dataclass(frozen=True)
class AttentionMetadata:
    """A step's segments, as a few arrays."""

    mode: KVMode
    segments: Ints  # a line for each: its queries, context, number of pages, row, and place in `adapters`
    pages: Ints  # of all segments, one after another
    kv_lens: Ints
    second_branch: Flags | None = None  # None if no token takes that branch
    adapters: tuple[str, ...] = ("",)

    @classmethod
    def of(cls, mode: KVMode, segments: Sequence[SeqMetadata]) -> AttentionMetadata:
        adapters = {name: place for place, name in enumerate(sorted({"", *(each.adapter for each in segments)}))}
        lines = [(len(s.kv_lens), s.context, len(s.pages), s.seq, adapters[s.adapter]) for s in segments]
        pages = np.fromiter(chain.from_iterable(each.pages for each in segments), np.int64)
        kv_lens = np.concatenate([each.kv_lens for each in segments] or [pages], dtype=np.int64)
        second_branch = None
        if any(each.second_branch is not None for each in segments):
            flags = [np.zeros(len(s.kv_lens), bool) if s.second_branch is None else s.second_branch for s in segments]
            second_branch = np.concatenate(flags)
        return cls(mode, np.array(lines, np.int64).reshape(-1, 5), pages, kv_lens, second_branch, tuple(adapters))

    @classmethod
    def causal(cls, seqs: Sequence[ScheduledSequence]) -> AttentionMetadata:
        """As `of` gives for their `prompt_segment`s, with no array made for each row."""
        adapters = {name: place for place, name in enumerate(sorted({"", *[seq.adapter for seq in seqs]}))}
        lines = [(len(r.tokens), r.start, len(r.block_table) // 4, r.index, adapters[r.adapter]) for r in seqs]
        segments = np.fromiter(chain.from_iterable(lines), np.int64, 5 * len(lines)).reshape(-1, 5)
        pages = np.frombuffer(b"".join([seq.block_table for seq in seqs]), np.int32).astype(np.int64)
        counts, ends = segments[:, 0], segments[:, 0].cumsum()
        kv_lens = np.arange(1, ends[-1] + 1) + (segments[:, 1] + counts - ends).repeat(counts)
        return cls(KVMode.STORED, segments, pages, kv_lens, None, tuple(adapters))

    def to_bytes(self) -> bytes:
        second_branch = np.zeros(0, bool) if self.second_branch is None else self.second_branch
        sizes = [self.mode.value, self.segments.size, len(self.pages), len(self.kv_lens), len(second_branch)]
        numbers = np.concatenate([sizes, self.segments.ravel(), self.pages, self.kv_lens], dtype=np.int64)
        return numbers.tobytes() + second_branch.tobytes() + ",".join(self.adapters).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> AttentionMetadata:
        mode, *sizes, flags = np.frombuffer(data, np.int64, 5).tolist()
        numbers = np.frombuffer(data, np.int64, 5 + sum(sizes)).copy()
        segments, pages, kv_lens = np.split(numbers[5:], np.cumsum(sizes[:2]))
        second_branch = np.frombuffer(data, bool, flags, numbers.nbytes) if flags else None
        adapters = data[numbers.nbytes + flags :].decode().split(",")
        return cls(KVMode(mode), segments.reshape(-1, 5), pages, kv_lens, second_branch, tuple(adapters))

    @property
    def counts(self) -> Ints:
        return self.segments[:, 0]

    @property
    def contexts(self) -> Ints:
        return self.segments[:, 1]

    @property
    def page_counts(self) -> Ints:
        return self.segments[:, 2]

    @property
    def seqs(self) -> Ints:
        return self.segments[:, 3]

    @property
    def adapter_ids(self) -> Ints:
        return self.segments[:, 4]

    @property
    def first_tokens(self) -> Ints:
        return self.counts.cumsum() - self.counts

    @property
    def first_pages(self) -> Ints:
        return self.page_counts.cumsum() - self.page_counts

    @property
    def paged_lens(self) -> Ints:
        """How many of each segment's keys lie in pages, once the step has stored its own."""
        return self.contexts + self.counts if self.mode is KVMode.STORED else self.contexts

    def slots(self, cache: KVCache) -> Ints:
        """Where each token's key and value are stored."""
        segment = np.repeat(np.arange(len(self.segments)), self.counts)
        place = np.arange(len(segment)) + (self.contexts - self.first_tokens)[segment]
        page, slot = np.divmod(place, cache.layout.block_size)
        return self.pages[self.first_pages[segment] + page] * cache.page_stride + slot

    def select(self, segments: Ints) -> tuple[AttentionMetadata, Ints]:
        """The plan of some segments, given in order, and their tokens' places in this one."""
        chosen = np.isin(np.arange(len(self.segments)), segments)
        tokens, pages = np.flatnonzero(chosen.repeat(self.counts)), self.pages[chosen.repeat(self.page_counts)]
        second_branch = None if self.second_branch is None else self.second_branch[tokens]
        return AttentionMetadata(
            self.mode, self.segments[chosen], pages, self.kv_lens[tokens], second_branch, self.adapters
        ), tokens

    def of_group(self, group: int, layout: Layout) -> AttentionMetadata:
        """Returns the metadata of one group of layers, from that of a step whose pages interleave all groups.

        The pages before the group's window have been freed. They are cut off, and each sequence is shortened by their
        tokens. The masks stay the same, since they depend only on distances.
        """
        num_groups = len(layout.groups)
        window = layout.groups[group].window
        segments = self.segments.copy()
        segments[:, _PAGE_COUNT] //= num_groups
        pages = self.pages[group::num_groups]
        if window is None:
            return replace(self, segments=segments, pages=np.ascontiguousarray(pages))
        cut_pages = np.maximum(self.contexts + 1 - window, 0) // layout.block_size  # as in `first_page_read`
        cut_tokens = cut_pages * layout.block_size
        segments[:, _CONTEXT] -= cut_tokens
        segments[:, _PAGE_COUNT] -= cut_pages
        page_counts = segments[:, _PAGE_COUNT]
        kept = np.arange(page_counts.sum()) + cut_pages.cumsum().repeat(page_counts)
        kv_lens = self.kv_lens - cut_tokens.repeat(self.counts)
        return replace(self, segments=segments, pages=pages[kept], kv_lens=kv_lens)

    def check(self, cache: KVCache) -> None:
        """Kernels check nothing, and would read or write outside the pool."""
        paged = self.paged_lens
        keys = self.contexts + self.counts if self.mode is KVMode.UNCACHED else paged
        if (
            ((self.contexts < 0) | (paged > self.page_counts * cache.layout.block_size)).any()
            or (self.kv_lens > keys.repeat(self.counts)).any()
            or (self.pages.view(np.uint64) >= cache.pages).any()  # a negative page is then a very large one
        ):
            raise ValueError("this step reaches outside its pages")


def prompt_segment(
    seq: ScheduledSequence, spans: Sequence[Span] = (), second_branch: Flags | None = None
) -> SeqMetadata:
    """Causal, but for the spans."""
    kv_lens = np.arange(seq.start + 1, seq.start + len(seq.tokens) + 1)
    for span in spans:
        kv_lens[(kv_lens > span.start) & (kv_lens <= span.end)] = span.end
    return SeqMetadata(seq.pages, seq.start, kv_lens, seq.index, seq.adapter, second_branch)


def last_of(seqs: Sequence[ScheduledSequence], wanted: Sequence[int], hidden: Tensor) -> Tensor:
    """The hidden state of each wanted row's last token."""
    if len(wanted) == len(hidden):
        return hidden
    last = np.cumsum([len(seq.tokens) for seq in seqs])[list(wanted)] - 1
    return hidden.index_select(0, upload(last, hidden.device))
