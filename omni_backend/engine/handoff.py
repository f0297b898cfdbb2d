"""Translates between a request's pages in the scheduler and the pages that a ticket names."""

from omni_backend.kv.groups import NO_PAGE, first_page_read, interleave
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.kv.sequences import extend_hashes
from omni_backend.kv.states import STATE_GROUP
from omni_backend.scheduler.request import Request
from omni_backend.transfer.connector import Move
from omni_backend.transfer.ticket import Ticket, TicketSequence


def ticket_sequences(request: Request, layout: Layout) -> tuple[TicketSequence, ...]:
    """Describes the pages that a producer has computed for a request."""
    seqs = []
    for index, seq in enumerate(request.seqs):
        pages = interleave(request.pages_of(index))
        hashes = extend_hashes(seq.hashes, seq.spec, seq.spec.tokens, layout.block_size)
        seqs.append(TicketSequence(pages=tuple(pages), hashes=tuple(hashes), num_tokens=seq.computed))
    return tuple(seqs)


def state_pages(request: Request) -> tuple[int, ...]:
    """Returns the pages of the request's recurrent state after its computed or imported tokens, if it has one."""
    states = request.seqs[0].states if request.seqs else None
    return tuple(states.current.pages) if states and states.current else ()


def pages_to_read(request: Request, ticket: Ticket, layout: Layout) -> list[Move]:
    """Lists what a consumer must read. It skips the pages that it has cached, and those before a window."""
    assert request.job.imported is not None
    windows = layout.windows
    moves = []
    for index, tokens in enumerate(request.job.imported):
        cached = request.seqs[index].computed // layout.block_size
        end = pages_for(tokens, layout.block_size)
        for group, ours in enumerate(request.pages_of(index)):
            theirs = ticket.seqs[index].pages[group :: len(windows)]
            first = max(cached, first_page_read(tokens, windows[group], layout.block_size))
            moves += [Move(theirs[page], ours[page], index, group) for page in range(first, end)]
    for index, page in enumerate(state_pages(request)):
        moves.append(Move(NO_PAGE, page, group=STATE_GROUP, state_index=index))
    return moves
