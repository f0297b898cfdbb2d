"""Describes what one step computes, as plain data that can be sent to another process."""

from array import array
from collections.abc import Iterable, Sequence

from msgspec import Struct

from omni_backend.scheduler.request import SequenceState

PAGE_NUMBER_BYTES = 4


def block_table(pages: Iterable[int]) -> bytes:
    """Packs page numbers into bytes, so that sending them with each step costs only a copy."""
    return array("i", pages).tobytes()


class ScheduledSequence(Struct, frozen=True, array_like=True, gc=False):
    """Holds the tokens of one sequence that a step computes. A denoising step has none."""

    index: int  # the sequence's index in its request
    block_table: bytes  # with groups of layers, their pages are interleaved
    start: int  # the number of tokens that are computed before this step
    tokens: tuple[int, ...]
    adapter: str = ""
    pending: bool = False  # the previous step is still sampling its one token, and a 0 stands in for that
    states: bytes = b""  # the pages of the recurrent state that the step reads, and then of the one that it writes

    @property
    def pages(self) -> Sequence[int]:
        return memoryview(self.block_table).cast("i")


class ScheduledRequest(Struct, frozen=True, array_like=True, gc=False):
    request_id: str
    seqs: tuple[ScheduledSequence, ...]
    cost: int  # in tokens of the step's budget
    catches_up: bool  # every token is computed after this step, so the request gets a result
    encoder_blocks_done: int = 0  # if not 0, the step computes no token of the request, and runs its encoder this far


def chunk_ends(seqs: Sequence[SequenceState], budget: int) -> list[int]:
    """Returns how far each sequence gets with `budget` tokens. A chunk may start inside a span, but not end in one."""
    ends = []
    for seq in seqs:
        end = min(len(seq.tokens), seq.planned + budget)
        if seq.states:
            end = seq.states.chunk_end(seq.planned, end)
        span = seq.spec.span_around(end)
        if span:
            end = max(span.start, seq.planned)
        ends.append(end)
        if end == len(seq.tokens):
            budget -= end - seq.planned
        else:  # the later sequences wait, since they may share pages that this one has yet to fill
            budget = 0
    return ends
