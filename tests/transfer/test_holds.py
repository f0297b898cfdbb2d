import pytest

from omni_backend.kv.pool import PagePool
from omni_backend.transfer.control import Ack
from omni_backend.transfer.holds import Holds


@pytest.fixture
def pool():
    return PagePool(4)


@pytest.fixture
def holds(pool):
    holds = Holds(pool, lease=10)
    holds.hold("t", pool.reserve([[], []], [1, 1]), now=0)
    return holds


def ack(read="a read"):
    return Ack("t", read)


def test_an_acknowledgement_frees_the_pages_of_its_own_transfer(holds, pool):
    assert not holds.acknowledge(Ack("another", "a read"), 1).held
    assert pool.available == 2
    assert holds.acknowledge(ack(), 1).held
    assert pool.available == 4


def test_a_repeated_acknowledgement_gets_its_answer_again_but_a_later_read_does_not_count(holds):
    assert holds.acknowledge(ack(), 1).held
    assert holds.acknowledge(ack(), 2).held
    assert not holds.acknowledge(ack("another read"), 2).held
    holds.expire(11)
    assert not holds.acknowledge(ack(), 11).held  # and so nothing is remembered for ever


def test_a_lease_runs_out_unless_it_is_renewed(holds, pool):
    holds.renew("t", 9)
    holds.expire(18)
    assert pool.available == 2
    holds.expire(19)
    assert pool.available == 4
    assert not holds.acknowledge(ack(), 19).held


def test_a_page_that_several_tickets_share_counts_once():
    pool = PagePool(100)
    holds = Holds(pool, lease=10)
    first = pool.reserve([[]], [11])
    prompt = first.seqs[0][:10]
    for number, page in enumerate(prompt):
        pool.publish(page, bytes([number]))
    holds.hold("first", first, now=0)
    for number in range(65):
        assert not holds.full
        holds.hold(str(number), pool.reserve([prompt], [11]), now=0)
    assert holds.full
