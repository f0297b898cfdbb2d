"""Defines the ticket that a producer gives out for its held pages, and a consumer's check of that ticket."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from omni_backend.kv.groups import NO_PAGE, first_page_read
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.kv.sequences import SequenceSpec, extend_hashes


class Shard(Struct, frozen=True):
    """Describes one rank's pool."""

    rank: int
    layers: tuple[int, ...]
    heads: tuple[int, int]  # the first, and one past the last
    num_pages: int
    address: bytes  # in the connector's own format
    state_shard: tuple[int, int] = (0, 1)  # as in `StateLayout`: its share of a recurrent state, and the number of them

    @classmethod
    def of(cls, rank: int, layout: Layout, num_pages: int, address: bytes) -> "Shard":
        heads = (layout.first_head, layout.first_head + layout.heads)
        state_shard = (layout.state.shard, layout.state.shards) if layout.state else (0, 1)
        return cls(rank, layout.layers, heads, num_pages, address, state_shard)

    def layout(self, reader: Layout) -> Layout:
        """Returns this shard's layout. Apart from the layers and heads, it equals the reader's."""
        first_head, end = self.heads
        shard, shards = self.state_shard
        state = reader.state and replace(reader.state, shard=shard, shards=shards)
        return replace(reader, layers=self.layers, heads=end - first_head, first_head=first_head, state=state)


class TicketSequence(Struct, frozen=True):
    pages: tuple[int, ...]  # the groups of layers are interleaved, and have NO_PAGE before their windows
    hashes: tuple[bytes, ...]  # a hash for each full page
    num_tokens: int


class Ticket(Struct, frozen=True):
    transfer_id: str
    engine_id: str
    incarnation: int  # grows with each start of the engine
    fingerprint: str  # a hash of the model, the page layout and the connector
    lease: float  # in seconds
    shards: tuple[Shard, ...]
    seqs: tuple[TicketSequence, ...]
    payload: bytes | None = None  # the pages themselves, with the inline connector
    producer: bytes = b""  # the address of its control channel. It is empty if the ticket has a payload.
    state: tuple[int, ...] = ()  # with recurrent layers, the pages of the state after its one sequence's tokens


class BadTicket(Exception):
    """Says why a consumer cannot use a ticket."""


def sources(shards: Sequence[Shard], layout: Layout) -> list[tuple[Shard, int, range]]:
    """Returns shards, each with a layer and the heads to read from it, that together cover `layout`.

    Where several shards have the same heads, the first is taken.
    """
    found = []
    end = layout.first_head + layout.heads
    for layer in layout.layers:
        holders = [shard for shard in shards if layer in shard.layers]
        if not holders:
            raise BadTicket("it lacks layers that this stage reads")
        head = layout.first_head
        while head < end:
            shard = next((shard for shard in holders if shard.heads[0] <= head < shard.heads[1]), None)
            if shard is None:
                raise BadTicket("it does not have all heads that this stage reads")
            found.append((shard, layer, range(head, min(shard.heads[1], end))))
            head = shard.heads[1]
    return found


def check_ticket(
    ticket: Ticket, fingerprint: str, layout: Layout, seqs: Sequence[SequenceSpec], reusable: Sequence[int]
) -> None:
    """Raises `BadTicket` unless the ticket has the first `reusable` tokens of each sequence, in our layout."""
    if ticket.fingerprint != fingerprint:
        raise BadTicket("its fingerprint differs: the stages have different weights, dtypes, pages or connectors")
    if len(ticket.seqs) != len(seqs):
        raise BadTicket(f"it has {len(ticket.seqs)} sequences, and the request has {len(seqs)}")
    sources(ticket.shards, layout)
    pool_size = min(shard.num_pages for shard in ticket.shards)
    for index, (seq, spec, tokens) in enumerate(zip(ticket.seqs, seqs, reusable, strict=True)):
        name = f"sequence {index}"
        _check_pages(name, seq, tokens, layout, pool_size)
        if layout.state and tokens:
            _check_state(ticket, tokens, layout)
        if list(seq.hashes) != extend_hashes([], spec, spec.tokens, layout.block_size):
            raise BadTicket(f"{name} holds other tokens than the request's")


def _check_state(ticket: Ticket, tokens: int, layout: Layout) -> None:
    assert layout.state is not None
    shards = ticket.shards
    if tokens != ticket.seqs[0].num_tokens:
        raise BadTicket(f"it has the state after {ticket.seqs[0].num_tokens} tokens, and it is needed after {tokens}")
    _, count = shards[0].state_shard
    is_even = count > 0 and not any(part.heads % count for part in layout.state.parts)
    for layer in layout.state_layers:
        shares = {shard.state_shard for shard in shards if layer in shard.layers}
        if not is_even or shares != {(index, count) for index in range(count)}:
            raise BadTicket("it does not have all heads of the state")
    for shard in shards:
        if len(ticket.state) < shard.layout(layout).state_pages:
            raise BadTicket("it lacks a page of the state")
        if not all(0 <= page < shard.num_pages for page in ticket.state):
            raise BadTicket("its state lies outside the producer's pool")


def _check_pages(name: str, seq: TicketSequence, tokens: int, layout: Layout, pool_size: int) -> None:
    groups = len(layout.windows)
    has_all_pages = len(seq.pages) >= groups * pages_for(seq.num_tokens, layout.block_size)
    if not (0 <= tokens <= seq.num_tokens and has_all_pages):
        raise BadTicket(f"{name} has {seq.num_tokens} tokens in {len(seq.pages)} pages, and {tokens} are needed")
    end = pages_for(tokens, layout.block_size)
    for group, window in enumerate(layout.windows):
        first = first_page_read(tokens, window, layout.block_size)
        read = seq.pages[group::groups][first:end]
        if window is not None and NO_PAGE in read:
            raise BadTicket(f"{name} lacks a page that a window of this stage reaches")
        if not all(0 <= page < pool_size for page in read):
            raise BadTicket(f"{name} names a page outside the producer's pool")
