import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from omni_backend.kv.layout import Layout
from omni_backend.kv.rows import RowSpec, extend_hashes
from omni_backend.transfer.extents import extents
from omni_backend.transfer.ticket import BadTicket, Shard, Ticket, TicketRow, check_ticket

LAYOUT = Layout((1, 2), heads=2, head_dim=4, block_size=4, dtype="float32")
SPEC = RowSpec(tuple(range(6)))
ROW = TicketRow((3, 9), tuple(extend_hashes([], SPEC, SPEC.tokens, 4)), 6)
SHARD = Shard(0, (0, 1, 2), (0, 2), 10, b"")
TICKET = Ticket("t", "engine", 1, "print", 30, (SHARD,), (ROW, ROW))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprint": "other"}, "fingerprint differs"),
        ({"rows": (ROW,)}, "has 1 rows, and the request has 2"),
        ({"rows": (ROW, replace(ROW, pages=(3, 10)))}, "row 1 names a page outside"),
        ({"rows": (ROW, replace(ROW, pages=(-1, 3)))}, "row 1 names a page outside"),
        ({"rows": (ROW, replace(ROW, pages=()))}, "row 1 has 6 tokens in 0 pages"),
        ({"rows": (ROW, replace(ROW, num_tokens=5))}, "6 are needed"),
        ({"rows": (replace(ROW, hashes=(b"x",)), ROW)}, "row 0 holds other tokens"),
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
    assert extents([(4, 0), (5, 1), (6, 2), (7, 9)], (1, 2), LAYOUT) == [
        [4 * size, 0, 3 * size],
        [7 * size, 9 * size, size],
    ]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.permutations(range(6)),
    st.sampled_from([(1, 2), (0, 1, 2, 3)]),
)
def test_extents_move_just_the_wanted_layers_to_the_right_places(theirs, ours, their_layers):
    pairs, unit = list(zip(theirs, ours, strict=False)), LAYOUT.layer_bytes
    source = [(page, layer) for page in range(10) for layer in their_layers]
    moved = {}
    for start, target, length in ([n // unit for n in extent] for extent in extents(pairs, their_layers, LAYOUT)):
        moved |= {target + i: source[start + i] for i in range(length)}
    assert moved == {2 * our + i: (their, layer) for their, our in pairs for i, layer in enumerate(LAYOUT.layers)}
