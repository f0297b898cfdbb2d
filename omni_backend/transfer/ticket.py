"""The ticket that a producer gives for its held pages, and a consumer's check of it."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from omni_backend.kv.groups import NO_PAGE, first_page_read
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.kv.sequences import SequenceSpec, extend_hashes


class Shard(Struct, frozen=True):
    """One rank's pool."""

    rank: int
    layers: tuple[int, ...]
    heads: tuple[int, int]  # the first, and one past the last
    num_pages: int
    address: bytes  # only the connector can read it

    @classmethod
    def of(cls, rank: int, layout: Layout, num_pages: int, address: bytes) -> "Shard":
        return cls(rank, layout.layers, (layout.first_head, layout.first_head + layout.heads), num_pages, address)

    def layout(self, reader: Layout) -> Layout:
        """Returns this shard's layout. It differs from that of a stage that may read it only in layers and heads."""
        first_head, end = self.heads
        return replace(reader, layers=self.layers, heads=end - first_head, first_head=first_head)


class TicketSequence(Struct, frozen=True):
    pages: tuple[int, ...]  # the groups of layers are interleaved, and have NO_PAGE before their windows
    hashes: tuple[bytes, ...]
    num_tokens: int


class Ticket(Struct, frozen=True):
    transfer_id: str
    engine_id: str
    incarnation: int  # grows with each start of the engine
    fingerprint: str  # of the model, the page layout and the connector
    lease: float  # seconds
    shards: tuple[Shard, ...]
    seqs: tuple[TicketSequence, ...]
    payload: bytes | None = None  # the pages themselves, with the inline connector
    producer: bytes = b""  # its control channel's address; none if the ticket has its own copy of the pages


class BadTicket(Exception):
    pass


def sources(shards: Sequence[Shard], layout: Layout) -> list[tuple[Shard, int, range]]:
    """Where each of the layout's layers and heads comes from. Of shards that have the same, the first is taken."""
    found = []
    for layer in layout.layers:
        holders = [shard for shard in shards if layer in shard.layers]
        if not holders:
            raise BadTicket("it lacks layers that this stage reads")
        head, end = layout.first_head, layout.first_head + layout.heads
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
    """Raises unless the ticket brings the first `reusable` tokens of each of `rows`, in a form that fits."""
    if ticket.fingerprint != fingerprint:
        raise BadTicket("its fingerprint differs: the stages have different weights, dtypes, pages or connectors")
    if len(ticket.seqs) != len(seqs):
        raise BadTicket(f"it has {len(ticket.seqs)} rows, and the request has {len(seqs)}")
    sources(ticket.shards, layout)
    num_pages = min(shard.num_pages for shard in ticket.shards)
    for index, (seq, spec, tokens) in enumerate(zip(ticket.seqs, seqs, reusable, strict=True)):
        groups = len(layout.windows)
        if not 0 <= tokens <= seq.num_tokens or groups * pages_for(seq.num_tokens, layout.block_size) > len(seq.pages):
            raise BadTicket(
                f"row {index} has {seq.num_tokens} tokens in {len(seq.pages)} pages, and {tokens} are needed"
            )
        for group, window in enumerate(layout.windows):
            read = seq.pages[group::groups][first_page_read(tokens, window, layout.block_size) :]
            if window is not None and NO_PAGE in read:
                raise BadTicket(f"row {index} lacks a page that a window of this stage reaches")
            if not all(0 <= page < num_pages for page in read):
                raise BadTicket(f"row {index} names a page outside the producer's pool")
        if list(seq.hashes) != extend_hashes([], spec, spec.tokens, layout.block_size):
            raise BadTicket(f"row {index} holds other tokens than the request's")
