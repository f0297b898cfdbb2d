from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from omni_backend.kv.pool import PagePool, Use
from omni_backend.kv.sequences import SequenceSpec, Span, extend_hashes


def test_all_rows_are_reserved_together_or_none():
    pool = PagePool(5)
    assert pool.reserve([[], []], [3, 3]) is None
    assert pool.counts()["free"] == 5
    assert pool.reserve([[], []], [3, 2]).seqs == [[0, 1, 2], [3, 4]]


def test_a_late_second_release_does_not_free_the_successor():
    pool = PagePool(2)
    first = pool.reserve([[]], [2])
    pool.release(first)
    second = pool.reserve([[]], [2])
    pool.release(first)
    assert second.seqs == first.seqs
    assert pool.available == 0


def test_the_oldest_cached_tail_is_evicted_first_and_a_hit_is_never_evicted_for_its_own_request():
    pool = PagePool(3)
    owner = pool.reserve([[]], [3])
    for page, content in zip(owner.seqs[0], [b"a", b"b", b"c"], strict=True):
        pool.publish(page, content)
    pool.release(owner)
    assert pool.reserve([pool.lookup([b"a", b"b", b"c"])], [4]) is None
    pool.release(pool.reserve([[]], [1]))
    assert pool.lookup([b"a", b"b", b"c"]) == [0, 1]


@given(st.lists(st.tuples(st.sampled_from(["reserve", "release", "grow", *Use]), st.integers(0, 5), st.integers(0, 2))))
def test_every_page_is_in_exactly_one_state(actions):
    pool = PagePool(12)
    live = []
    for action, size, prompt in actions:
        if action == "reserve":
            hashes = [bytes([prompt, page]) for page in range(size)]
            if reservation := pool.reserve([pool.lookup(hashes)], [size]):
                live.append(reservation)
                for page, content in zip(reservation.seqs[0], hashes, strict=True):
                    pool.publish(page, content)
        elif live and action == "release":
            pool.release(live.pop(size % len(live)))
        elif live and action == "grow":
            pool.grow(live[0], [live[0].size + size])
        elif live:
            live[-1].use = action
        assert sum(pool.counts().values()) == 12
    for reservation in live:
        pool.release(reservation)
    assert pool.available == 12


def test_a_hash_covers_all_that_changes_a_pages_content():
    base = SequenceSpec(tuple(range(9)), spans=(Span(3, 6, b"cat"),))
    others = [
        replace(base, tokens=(9, *base.tokens[1:])),
        replace(base, salt="tenant"),
        replace(base, first_position=-1),
        replace(base, variant=1),
        replace(base, spans=(Span(3, 6, b"dog"),)),
        replace(base, spans=(Span(3, 7, b"cat"),)),
    ]
    hashes = [extend_hashes([], spec, spec.tokens, 4) for spec in (base, *others)]
    assert {len(each) for each in hashes} == {2}
    assert len({page for each in hashes for page in each}) == 2 * len(hashes)
