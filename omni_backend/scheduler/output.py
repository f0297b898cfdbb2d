"""What one step computes. Plain data, so that it can be sent to another process."""

from array import array
from collections.abc import Iterable, Sequence

from msgspec import Struct

from omni_backend.scheduler.request import SequenceState

PAGE_BYTES = 4  # of a page's number


def block_table(pages: Iterable[int]) -> bytes:
    """In this form, a row's pages cost a step no more than copying them."""
    return array("i", pages).tobytes()


class ScheduledSequence(Struct, frozen=True, array_like=True, gc=False):
    """Of one row: the tokens to compute, after the `start` that its pages hold. Denoising has none."""

    index: int  # among its request's
    block_table: bytes
    start: int
    tokens: tuple[int, ...]
    adapter: str = ""
    pending: bool = False  # its one token is being sampled by the step before, and a 0 stands in its place

    @property
    def pages(self) -> Sequence[int]:
        return memoryview(self.block_table).cast("i")


class ScheduledRequest(Struct, frozen=True, array_like=True, gc=False):
    request_id: str
    seqs: tuple[ScheduledSequence, ...]
    cost: int
    catches_up: bool  # every token is computed after this step, so the request gets a result
    encoder_blocks_done: int = 0  # if not 0, the step computes no token of the request, and runs its encoder this far


def chunk_ends(seqs: Sequence[SequenceState], budget: int) -> list[int]:
    """How far each row gets with `budget` tokens. A chunk may start inside a span, but never ends in one."""
    ends = []
    for seq in seqs:
        end = min(len(seq.tokens), seq.planned + budget)
        if span := seq.spec.span_around(end):
            end = max(span.start, seq.planned)
        ends.append(end)
        # A later row may share the pages that this one has yet to fill.
        budget = budget - (end - seq.planned) if end == len(seq.tokens) else 0
    return ends
