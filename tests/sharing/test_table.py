"""Which weights the holder keeps, and when it frees them."""

import os

import pytest

from omni_backend.sharing.protocol import Entry, Hello
from omni_backend.sharing.table import WeightTable


@pytest.fixture
def table():
    table = WeightTable()
    yield table
    for descriptor in table.descriptors.values():
        os.close(descriptor)


def load(table, model, *keys, version="1", rank=0, finishes=True):
    """Each key gets a segment of its own."""
    user = table.connect(Hello(model, rank, version))
    for key in keys:
        if table.claim(user, key) is None:
            table.put(user, key, Entry(b"", segment=key), os.open(os.devnull, os.O_RDONLY))
    if finishes:
        table.finish_loading(user, frozenset(keys))
    return user


def kept(table):
    assert table.entries.keys() == table.descriptors.keys()
    return "".join(sorted(table.entries))


def test_a_dead_workers_weights_wait_for_the_next_also_through_failed_starts(table):
    table.disconnect(load(table, "ar", "a", "b"))
    table.disconnect(load(table, "ar", "c", rank=1))
    for _ in range(3):
        table.disconnect(load(table, "ar", finishes=False))
    table.forget_unloaded(lambda model: True)
    assert kept(table) == "abc" and len(table.users) == 2
    load(table, "ar", "a")
    assert kept(table) == "ac"


def test_an_unload_frees_only_what_no_other_stage_uses(table):
    ar = load(table, "ar", "a", "b")
    load(table, "diffusion", "b", "c")
    descriptor = table.descriptors["a"]
    table.disconnect(ar)
    table.forget_unloaded(lambda model: False)
    assert kept(table) == "bc"
    with pytest.raises(OSError):
        os.fstat(descriptor)


def test_changed_weights_are_freed_before_the_new_ones_load_on_every_rank(table):
    table.disconnect(load(table, "ar", "a"))
    table.disconnect(load(table, "ar", "b", rank=1))
    load(table, "ar", version="2", finishes=False)
    assert kept(table) == ""


def test_an_old_worker_that_overlaps_the_new_one_keeps_its_weights_until_it_ends(table):
    old = load(table, "ar", "a")
    load(table, "ar", "b", version="2")
    assert kept(table) == "ab"
    table.disconnect(old)
    assert kept(table) == "b"


def test_a_reload_that_fails_leaves_nothing_beside_the_old_worker(table):
    load(table, "ar", "a")
    table.disconnect(load(table, "ar", "b", version="2", finishes=False))
    assert kept(table) == "a"


def test_a_worker_that_dies_while_it_makes_an_entry_loses_its_claim(table):
    user = load(table, "ar", finishes=False)
    assert table.claim(user, "a") is None and table.claims == {"a": user}
    table.disconnect(user)
    assert table.claims == {}


def test_a_reload_with_fewer_ranks_frees_the_weights_of_all_old_ranks(table):
    old = [load(table, "ar", "a"), load(table, "ar", "b", rank=1)]
    load(table, "ar", "c", version="2")
    for rank in old:
        table.disconnect(rank)
    assert kept(table) == "c"
