"""Moves pages inside the ticket, through Triton's tensors. It is the baseline for the other connectors."""

from itertools import count

import torch
from msgspec.structs import replace

from omni_backend.errors import invalid
from omni_backend.host.work_queue import WorkQueue
from omni_backend.kv.groups import NO_PAGE
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Moves, ReadEnded
from omni_backend.transfer.extents import extents
from omni_backend.transfer.ticket import Ticket

MAX_PAYLOAD_BYTES = 1 << 30  # an element of a Triton string tensor has a 32-bit length


class InlineConnector:
    address = b""
    carries_pages = True

    def __init__(self, memory: torch.Tensor, layout: Layout) -> None:
        self._memory = memory
        self._layout = layout
        self._work = WorkQueue("omni-inline", 1)

    def start(self, read_ended: ReadEnded) -> None:
        self._read_ended = read_ended

    def export(self, ticket: Ticket) -> Ticket:
        """Copies the pages into the ticket, and numbers them by their order in its payload."""
        pages = [page for seq in ticket.seqs for page in seq.pages if page != NO_PAGE]
        pages += ticket.state
        if len(pages) * self._layout.page_bytes > MAX_PAYLOAD_BYTES:
            raise invalid("text_input", f"its KV is over the inline connector's limit of {MAX_PAYLOAD_BYTES} bytes")
        numbers = count()
        seqs = []
        for seq in ticket.seqs:
            in_payload = [NO_PAGE if page == NO_PAGE else next(numbers) for page in seq.pages]
            seqs.append(replace(seq, pages=tuple(in_payload)))
        return replace(
            ticket,
            shards=(replace(ticket.shards[0], num_pages=len(pages)),),
            seqs=tuple(seqs),
            state=tuple(next(numbers) for _ in ticket.state),
            payload=self._memory.view(-1, self._layout.page_bytes)[pages].cpu().numpy().tobytes(),
        )

    def read(self, ticket: Ticket, pages: Moves) -> None:
        def copy() -> None:
            self._read_ended(ticket.transfer_id, self._copy(ticket, pages))

        self._work.submit(ticket.transfer_id, ticket.transfer_id, copy)

    def disconnect(self, address: bytes) -> None:
        pass

    def close(self) -> None:
        self._work.close()

    def _copy(self, ticket: Ticket, pages: Moves) -> str | None:
        """Copies pages from the payload into the pool, and returns an error or None."""
        shard = ticket.shards[0]
        if not ticket.payload or len(ticket.payload) != shard.num_pages * shard.layout(self._layout).page_bytes:
            return "the payload is not whole pages"
        payload = torch.frombuffer(bytearray(ticket.payload), dtype=torch.uint8)
        for source, target, length in extents(pages, [shard], self._layout, ticket.state)[shard].tolist():
            self._memory[target : target + length] = payload[source : source + length]
        return None
