"""Describes a step's sequences to the attention backends. The step's tokens are packed, sequence after sequence.

There is no mask tensor. Each query has a KV length `n`, and sees the first `n` keys of its sequence. That is enough for
causal text, for images with bidirectional attention, and for cross-attention.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from omni_backend.attention.cache import KVCache
from omni_backend.kv.layout import Layout

if TYPE_CHECKING:  # these modules need msgspec, and the attention backends must be importable without it
    from omni_backend.kv.sequences import Span
    from omni_backend.scheduler.output import ScheduledSequence

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# The columns of `AttentionMetadata.table`. The properties that read them say what each means.
_COUNT = 0
_CONTEXT = 1
_PAGE_COUNT = 2
_SEQ = 3
_ADAPTER = 4
_COLUMNS = 5

_HEADER_NUMBERS = 6  # the int64 values that `to_bytes` starts with: the mode, and the sizes of five arrays
_PAGE_NUMBER_BYTES = 4  # in a block table


class KVMode(Enum):
    """Says what becomes of the step's own keys and values."""

    STORED = 0  # they are written to the pages, after the context
    UNCACHED = 1  # they are attended to after the context, and then dropped
    NONE = 2  # there are none, as in cross-attention


@dataclass(frozen=True)
class SeqMetadata:
    """Describes one sequence's queries in a step."""

    pages: Sequence[int]
    context: int  # the number of tokens that the pages hold before this step
    kv_lens: Ints  # for each query
    seq: int = 0  # the sequence's index within its request
    adapter: str = ""
    second_branch: Flags | None = None  # for each query: whether it goes through the blocks' second set of weights
    states: bytes = b""  # as in `ScheduledSequence`


@dataclass(frozen=True)
class AttentionMetadata:
    """Holds all of a step's sequences in a few arrays."""

    mode: KVMode
    table: Ints  # [sequences, _COLUMNS]
    pages: Ints  # of all sequences, one after another
    kv_lens: Ints  # for each query
    second_branch: Flags | None = None  # None if no token takes that branch
    adapters: tuple[str, ...] = ("",)  # the names of the step's adapters. The first is "", for no adapter.
    # With recurrent layers, [sequences, 2, pages]: the state that each sequence reads, and the one that it writes.
    state_pages: Ints | None = None

    @classmethod
    def of(cls, mode: KVMode, seqs: Sequence[SeqMetadata]) -> AttentionMetadata:
        adapters = _number_adapters(seq.adapter for seq in seqs)
        rows = [(len(seq.kv_lens), seq.context, len(seq.pages), seq.seq, adapters[seq.adapter]) for seq in seqs]
        table = np.array(rows, np.int64).reshape(-1, _COLUMNS)
        pages = np.fromiter(chain.from_iterable(seq.pages for seq in seqs), np.int64)
        kv_lens = np.concatenate([seq.kv_lens for seq in seqs], dtype=np.int64) if seqs else np.zeros(0, np.int64)
        return cls(mode, table, pages, kv_lens, _joined_branches(seqs), tuple(adapters), _state_pages(seqs))

    @classmethod
    def causal(cls, seqs: Sequence[ScheduledSequence]) -> AttentionMetadata:
        """Describes a step of causal text. It is quicker than `of`, since it makes no array for each sequence."""
        adapters = _number_adapters([seq.adapter for seq in seqs])
        rows = [
            (len(seq.tokens), seq.start, len(seq.block_table) // _PAGE_NUMBER_BYTES, seq.index, adapters[seq.adapter])
            for seq in seqs
        ]
        table = np.fromiter(chain.from_iterable(rows), np.int64, _COLUMNS * len(rows)).reshape(-1, _COLUMNS)
        pages = np.frombuffer(b"".join([seq.block_table for seq in seqs]), np.int32).astype(np.int64)
        counts = table[:, _COUNT]
        ends = counts.cumsum()
        # A token's KV length is its position in its sequence, plus 1.
        kv_lens = np.arange(1, ends[-1] + 1) + (table[:, _CONTEXT] + counts - ends).repeat(counts)
        return cls(KVMode.STORED, table, pages, kv_lens, None, tuple(adapters), _state_pages(seqs))

    def to_bytes(self) -> bytes:
        second_branch = np.zeros(0, bool) if self.second_branch is None else self.second_branch
        states = np.zeros(0, np.int64) if self.state_pages is None else self.state_pages.ravel()
        arrays = [self.table.ravel(), self.pages, self.kv_lens, states]
        header = [self.mode.value, *map(len, arrays), len(second_branch)]
        numbers = np.concatenate([header, *arrays], dtype=np.int64)
        return numbers.tobytes() + second_branch.tobytes() + ",".join(self.adapters).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> AttentionMetadata:
        mode, *sizes, num_flags = np.frombuffer(data, np.int64, _HEADER_NUMBERS).tolist()
        numbers = np.frombuffer(data, np.int64, _HEADER_NUMBERS + sum(sizes)).copy()
        table, pages, kv_lens, states = np.split(numbers[_HEADER_NUMBERS:], np.cumsum(sizes[:-1]))
        table = table.reshape(-1, _COLUMNS)
        state_pages = states.reshape(len(table), 2, -1) if len(states) else None
        second_branch = np.frombuffer(data, bool, num_flags, numbers.nbytes) if num_flags else None
        adapters = data[numbers.nbytes + num_flags :].decode().split(",")
        return cls(KVMode(mode), table, pages, kv_lens, second_branch, tuple(adapters), state_pages)

    @property
    def counts(self) -> Ints:
        """Returns each sequence's number of queries."""
        return self.table[:, _COUNT]

    @property
    def contexts(self) -> Ints:
        """Returns how many tokens each sequence's pages hold before this step."""
        return self.table[:, _CONTEXT]

    @property
    def page_counts(self) -> Ints:
        return self.table[:, _PAGE_COUNT]

    @property
    def seqs(self) -> Ints:
        """Returns each sequence's index among its request's sequences."""
        return self.table[:, _SEQ]

    @property
    def adapter_ids(self) -> Ints:
        """Returns the index of each sequence's adapter in `adapters`."""
        return self.table[:, _ADAPTER]

    @property
    def first_tokens(self) -> Ints:
        """Returns the index at which each sequence starts among the step's tokens."""
        return self.counts.cumsum() - self.counts

    @property
    def first_pages(self) -> Ints:
        """Returns the index at which each sequence starts in `pages`."""
        return self.page_counts.cumsum() - self.page_counts

    @property
    def paged_lens(self) -> Ints:
        """Returns how many of each sequence's keys lie in pages, once the step has stored its own."""
        return self.contexts + self.counts if self.mode is KVMode.STORED else self.contexts

    def slots(self, cache: KVCache) -> Ints:
        """Returns the slot in which each token's key and value are stored."""
        seq_of_token = np.repeat(np.arange(len(self.table)), self.counts)
        positions = np.arange(len(seq_of_token)) + (self.contexts - self.first_tokens)[seq_of_token]
        page, slot = np.divmod(positions, cache.layout.block_size)
        return self.pages[self.first_pages[seq_of_token] + page] * cache.page_stride + slot

    def select(self, indices: Ints) -> tuple[AttentionMetadata, Ints]:
        """Returns the metadata of the sequences at the ascending `indices`, and their tokens' indices in this step."""
        chosen = np.isin(np.arange(len(self.table)), indices)
        tokens = np.flatnonzero(chosen.repeat(self.counts))
        selected = replace(
            self,
            table=self.table[chosen],
            pages=self.pages[chosen.repeat(self.page_counts)],
            kv_lens=self.kv_lens[tokens],
            second_branch=None if self.second_branch is None else self.second_branch[tokens],
            state_pages=None if self.state_pages is None else self.state_pages[chosen],
        )
        return selected, tokens

    def of_group(self, group: int, layout: Layout) -> AttentionMetadata:
        """Returns the metadata for one KV cache group, which is a set of layers with the same sliding window.

        `self.pages` interleaves the pages of all groups, and the result has only this group's.

        The pages before the group's window have been freed. They are left out, and each sequence's context and KV
        lengths are reduced by their tokens. That does not change the masks, which depend only on distances between
        tokens.
        """
        num_groups = len(layout.groups)
        window = layout.groups[group].window
        table = self.table.copy()
        table[:, _PAGE_COUNT] //= num_groups
        pages = self.pages[group::num_groups]
        if window is None:
            return replace(self, table=table, pages=np.ascontiguousarray(pages))
        cut_pages = np.maximum(self.contexts + 1 - window, 0) // layout.block_size  # as in `first_page_read`
        cut_tokens = cut_pages * layout.block_size
        table[:, _CONTEXT] -= cut_tokens
        table[:, _PAGE_COUNT] -= cut_pages
        page_counts = table[:, _PAGE_COUNT]
        kept = np.arange(page_counts.sum()) + cut_pages.cumsum().repeat(page_counts)
        kv_lens = self.kv_lens - cut_tokens.repeat(self.counts)
        return replace(self, table=table, pages=pages[kept], kv_lens=kv_lens)

    def without_first_pages(self, count: int) -> AttentionMetadata:
        """Returns the same step, with `count` pages cut off the front of each sequence's pages."""
        table = self.table.copy()
        table[:, _PAGE_COUNT] -= count
        index_in_seq = np.arange(len(self.pages)) - self.first_pages.repeat(self.page_counts)
        return replace(self, table=table, pages=self.pages[index_in_seq >= count])

    def with_context(self, tokens: int) -> AttentionMetadata:
        """Returns the same step, as if each sequence's pages held so many tokens before it."""
        table = self.table.copy()
        table[:, _CONTEXT] = tokens
        return replace(self, table=table)

    def check(self, cache: KVCache) -> None:
        """Raises if the step would read or write outside its pages. The kernels themselves check nothing."""
        paged = self.paged_lens
        keys = self.contexts + self.counts if self.mode is KVMode.UNCACHED else paged
        lacks_pages = ((self.contexts < 0) | (paged > self.page_counts * cache.layout.block_size)).any()
        lacks_keys = (self.kv_lens > keys.repeat(self.counts)).any()
        # As unsigned, a negative page number is too large.
        leaves_pool = (self.pages.view(np.uint64) >= cache.pages).any()
        if lacks_pages or lacks_keys or leaves_pool:
            raise ValueError("this step reaches outside its pages")


def prompt_segment(
    seq: ScheduledSequence, spans: Sequence[Span] = (), second_branch: Flags | None = None
) -> SeqMetadata:
    """Describes a chunk of a prefill. It is causal, except that each token of an image's span sees the whole span."""
    kv_lens = np.arange(seq.start + 1, seq.start + len(seq.tokens) + 1)
    for span in spans:
        kv_lens[(kv_lens > span.start) & (kv_lens <= span.end)] = span.end
    return SeqMetadata(seq.pages, seq.start, kv_lens, seq.index, seq.adapter, second_branch, seq.states)


def _number_adapters(names: Iterable[str]) -> dict[str, int]:
    """Numbers the distinct adapters. Number 0 stands for no adapter."""
    return {name: number for number, name in enumerate(sorted({"", *names}))}


def _state_pages(seqs: Sequence[SeqMetadata] | Sequence[ScheduledSequence]) -> Ints | None:
    if not (seqs and seqs[0].states):
        return None
    pages = np.frombuffer(b"".join([seq.states for seq in seqs]), np.int32)
    return pages.astype(np.int64).reshape(len(seqs), 2, -1)


def _joined_branches(seqs: Sequence[SeqMetadata]) -> Flags | None:
    if all(seq.second_branch is None for seq in seqs):
        return None
    flags = [np.zeros(len(seq.kv_lens), bool) if seq.second_branch is None else seq.second_branch for seq in seqs]
    return np.concatenate(flags)
