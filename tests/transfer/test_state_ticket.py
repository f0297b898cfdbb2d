"""A consumer reads each head of a recurrent state from the right rank, and refuses a ticket that lacks one."""

import numpy as np
import pytest
from msgspec.structs import replace

from omni_backend.config.parallel import ParallelConfig
from omni_backend.kv.groups import NO_PAGE, LayerGroup
from omni_backend.kv.layout import Layout
from omni_backend.kv.sequences import SequenceSpec, extend_hashes
from omni_backend.kv.states import STATE_GROUP, StateLayout, StatePart
from omni_backend.layers.sharding import shard_layout, state_pages
from omni_backend.transfer.connector import Move
from omni_backend.transfer.extents import extents
from omni_backend.transfer.ticket import BadTicket, Shard, Ticket, TicketSequence, check_ticket

STATE = StateLayout(layers=(0, 1, 2, 4), parts=(StatePart(heads=4, size=5), StatePart(heads=8, size=24)))
WHOLE = Layout(tuple(range(6)), 2, 4, 4, "float32", groups=(LayerGroup((3, 5), None),), state=STATE)
POOL_PAGES = 64
SPLITS = [ParallelConfig(), ParallelConfig(tensor=4), ParallelConfig(pipeline=3), ParallelConfig(pipeline=2, tensor=2)]


def layouts_of(parallel):
    return [shard_layout(WHOLE, parallel, parallel.place(rank)) for rank in range(parallel.ranks)]


def shards_of(parallel):
    return tuple(Shard.of(rank, layout, POOL_PAGES, b"") for rank, layout in enumerate(layouts_of(parallel)))


def pool_with_state(layout, pages):
    """Returns a pool in which each value of the state names its part, its layer, its head and its index."""
    pool = np.zeros((POOL_PAGES, layout.page_bytes // 4), np.int32)
    for number, part in enumerate(layout.state_parts):
        heads = [(layer, head) for layer in layout.state_layers for head in part.heads]
        for index, (layer, head) in enumerate(heads):
            page = pool[pages[part.pages[index // part.heads_per_page]]]
            start = index % part.heads_per_page * part.size
            page[start : start + part.size] = (
                100_000 * (number + 1) + 10_000 * layer + 100 * head + np.arange(part.size)
            )
    return pool.view(np.uint8).ravel()


@pytest.mark.parametrize("producer", SPLITS, ids=str)
@pytest.mark.parametrize("consumer", SPLITS, ids=str)
def test_each_rank_gets_exactly_its_heads_whatever_the_ranks_of_both_stages(producer, consumer):
    random = np.random.default_rng(0)
    theirs, ours = (
        random.permutation(POOL_PAGES)[: state_pages(WHOLE, each)].tolist() for each in (producer, consumer)
    )
    their_pools = [pool_with_state(layout, theirs) for layout in layouts_of(producer)]
    for layout in layouts_of(consumer):
        moves = [
            Move(NO_PAGE, ours[index], group=STATE_GROUP, state_index=index) for index in range(layout.state_pages)
        ]
        pool = np.zeros(POOL_PAGES * layout.page_bytes, np.uint8)
        for threads_share in (moves[:2], moves[2:]):
            for shard, ranges in extents(threads_share, shards_of(producer), layout, theirs).items():
                for source, target, length in ranges:
                    pool[target : target + length] = their_pools[shard.rank][source : source + length]
        assert np.array_equal(pool, pool_with_state(layout, ours))


SPEC = SequenceSpec(tuple(range(7)))
SHARDS = shards_of(ParallelConfig(tensor=4))
PAGES = tuple(range(state_pages(WHOLE, ParallelConfig(tensor=4))))
SEQ = TicketSequence(pages=(40, 41), hashes=tuple(extend_hashes([], SPEC, SPEC.tokens, 4)), num_tokens=6)
TICKET = Ticket("transfer", "engine", 1, "fingerprint", 30.0, SHARDS, (SEQ,), state=PAGES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqs": (replace(SEQ, num_tokens=7),)}, "has the state after 7 tokens, and it is needed after 6"),
        ({"shards": SHARDS[:3]}, "does not have all heads of the state"),
        ({"shards": tuple(replace(shard, state_shard=(0, 0)) for shard in SHARDS)}, "does not have all heads"),
        ({"state": PAGES[:-1]}, "lacks a page of the state"),
        ({"state": (*PAGES[:-1], POOL_PAGES)}, "outside the producer's pool"),
        ({"state": (*PAGES[:-1], -1)}, "outside the producer's pool"),
    ],
)
def test_a_ticket_without_the_whole_state_is_refused(changes, message):
    check_ticket(TICKET, "fingerprint", WHOLE, [SPEC], [6])
    with pytest.raises(BadTicket, match=message):
        check_ticket(replace(TICKET, **changes), "fingerprint", WHOLE, [SPEC], [6])
