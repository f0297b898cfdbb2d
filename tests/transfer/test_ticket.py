from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from omni_backend.kv.groups import NO_PAGE, LayerGroup
from omni_backend.kv.layout import Layout
from omni_backend.kv.sequences import SequenceSpec, extend_hashes
from omni_backend.transfer.connector import Move
from omni_backend.transfer.extents import extents
from omni_backend.transfer.ticket import BadTicket, Shard, Ticket, TicketSequence, check_ticket

LAYOUT = Layout((1, 2), heads=2, head_dim=4, block_size=4, dtype="float32")
SPEC = SequenceSpec(tuple(range(6)))
ROW = TicketSequence((3, 9), tuple(extend_hashes([], SPEC, SPEC.tokens, 4)), 6)
SHARD = Shard(0, (0, 1, 2), (0, 2), 10, b"")
TICKET = Ticket("t", "engine", 1, "print", 30, (SHARD,), (ROW, ROW))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprint": "other"}, "fingerprint differs"),
        ({"seqs": (ROW,)}, "has 1 sequences, and the request has 2"),
        ({"seqs": (ROW, replace(ROW, pages=(3, 10)))}, "sequence 1 names a page outside"),
        ({"seqs": (ROW, replace(ROW, pages=(-1, 3)))}, "sequence 1 names a page outside"),
        ({"seqs": (ROW, replace(ROW, pages=()))}, "sequence 1 has 6 tokens in 0 pages"),
        ({"seqs": (ROW, replace(ROW, num_tokens=5))}, "6 are needed"),
        ({"seqs": (replace(ROW, hashes=(b"x",)), ROW)}, "sequence 0 holds other tokens"),
        ({"shards": (replace(SHARD, layers=(0, 1)),)}, "lacks layers"),
        ({"shards": (replace(SHARD, heads=(0, 1)),)}, "all heads"),
    ],
    ids=range(9),
)
def test_every_part_of_a_ticket_is_checked(change, cause):
    check_ticket(TICKET, "print", LAYOUT, [SPEC, SPEC], [6, 6])
    with pytest.raises(BadTicket, match=cause):
        check_ticket(replace(TICKET, **change), "print", LAYOUT, [SPEC, SPEC], [6, 6])


def test_adjacent_pages_share_a_descriptor():
    size = LAYOUT.page_bytes
    shard = replace(SHARD, layers=(1, 2))
    assert extents([Move(4, 0), Move(5, 1), Move(6, 2), Move(7, 9)], [shard], LAYOUT)[shard].tolist() == [
        [4 * size, 0, 3 * size],
        [7 * size, 9 * size, size],
    ]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.permutations(range(6)),
    st.sampled_from([[(1, 2)], [(0, 1, 2, 3)], [(0, 1), (2, 3)]]),
    st.sampled_from([[(0, 6)], [(0, 3), (3, 6)], [(0, 2), (0, 2), (2, 4), (4, 6)]]),
    st.sampled_from([(0, 6), (0, 3), (3, 3), (2, 2), (5, 1)]),
)
def test_extents_move_just_the_wanted_layers_and_heads_to_the_right_places(theirs, ours, layers, heads, own):
    layout = Layout((1, 2), own[1], head_dim=1, block_size=2, dtype="float32", first_head=own[0])
    shards = [Shard(rank, *part, 10, b"") for rank, part in enumerate(product(layers, heads))]
    pairs = list(zip(theirs, ours, strict=False))
    moved = []
    for shard, found in extents([Move(*pair) for pair in pairs], shards, layout).items():
        source = list(product(range(10), shard.layers, range(4), range(*shard.heads)))
        moved += [(target + i, source[start + i]) for start, target, length in found // 4 for i in range(length)]
    page = list(product(layout.layers, range(4), range(own[0], sum(own))))
    assert sorted(moved) == sorted(
        (our * len(page) + i, (their, *at)) for their, our in pairs for i, at in enumerate(page)
    )


def test_a_ticket_may_lack_only_the_pages_before_a_window():
    layout = Layout((1, 2), 2, 4, 4, "float32", groups=(LayerGroup((1,), None), LayerGroup((2,), 3)))
    ticket = replace(TICKET, seqs=(replace(ROW, pages=(3, NO_PAGE, 9, 4)),))
    check_ticket(ticket, "print", layout, [SPEC], [6])
    check_ticket(ticket, "print", layout, [SPEC], [0])  # for prompt_logprobs, a decode stage reads no page
    with pytest.raises(BadTicket, match="lacks a page that a window of this stage reaches"):
        check_ticket(ticket, "print", layout, [SPEC], [5])
