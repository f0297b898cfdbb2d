import random
from collections import Counter

import pytest

from omni_backend import metrics
from omni_backend.config.params import ImageParams, TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.pipeline.replicas import Replica, Replicas
from tests.simulation.world import World


def stage(role=Role.GENERATE, cache_tokens=4096, **options):
    replicas = Replicas("ar", role, room=100, **options)
    replicas.members = {number: Replica(replicas._room, up=True, cache_tokens=cache_tokens) for number in range(2)}
    return replicas


def asking(prompt, **params):
    return Query(TextParams(**params), 0, prompt)


def drawing():
    return Query(ImageParams(height=2, num_inference_steps=30), 0, "1212,22")


def test_a_prompt_goes_where_its_start_was_seen_until_that_replica_is_much_busier():
    replicas = stage()
    assert [replicas.choose(asking(letter * 900 + end)) for end in "xy" for letter in "aab"] == [0, 0, 1] * 2
    replicas.members[0].others = 2
    assert replicas.choose(asking("a" * 900)) == 0
    assert replicas.choose(asking("a" * 900, cache_salt="another tenant")) == 1
    replicas.members[0].own = 2
    assert replicas.choose(asking("a" * 900)) == 1


def test_for_a_stage_that_imports_its_pages_any_load_outweighs_a_hit():
    replicas = stage(Role.DENOISE)
    assert [replicas.choose(asking("a" * 900)) for _ in range(2)] == [0, 0]
    replicas.members[0].own = 1
    assert replicas.choose(asking("a" * 900)) == 1


def test_no_more_is_remembered_than_a_pool_can_hold():
    replicas = stage(cache_tokens=160)
    for letter in "abcdef":
        replicas.choose(asking(letter * 640))
    assert [len(replica.seen) for replica in replicas.members.values()] == [10, 10]


def test_round_robin_heeds_neither_load_nor_cache():
    replicas = stage(by_cache=False)
    replicas.members[0].own = 50
    assert [replicas.choose(asking("a" * 900)) for _ in range(4)] == [0, 1, 0, 1]


@pytest.mark.parametrize("unfit", [{"up": False}, {"draining": True}, {"own": 100}], ids=str)
def test_a_replica_that_is_down_draining_or_full_gets_nothing(unfit):
    replicas = stage(by_cache=False)
    vars(replicas.members[0]).update(unfit)
    assert [replicas.choose(asking("a")) for _ in range(2)] == [1, 1]
    vars(replicas.members[1]).update(unfit)
    assert replicas.choose(asking("a")) is None


def test_a_dead_replicas_requests_wait_for_room_in_the_other_and_none_is_lost():
    world = World(pages=(64, 64), replicas=(2, 2), max_queue_size=1)
    calls = [world.submit(drawing()) for _ in range(7)]
    world.run_for(0.4)
    assert [world.router.replica(world.replica_ids[index]).own for index in (1, 3)] == [3, 3]
    world.kill(1, down_for=50)
    world.run_for(0.05)
    world.router.stage_gone(world.replica_ids[1], "has died")
    world.run_until(lambda: all(call.outcome for call in calls), 40)
    assert Counter(call.outcome.partition(";")[0] for call in calls) == {"completed": 6, "the queue is full": 1}


def test_routing_by_cache_finds_more_when_the_prompts_fit_only_in_both_pools():
    def hits(by_cache):
        world = World(
            "text", pages=(3 * 33,), replicas=(2,), block_size=16, max_model_len=999, max_num_batched_tokens=999
        )
        world.router._stages[0]._by_cache, rng = by_cache, random.Random(0)
        for _ in range(60):
            world.submit(asking(str(rng.randrange(6)) * 512 + "7", max_tokens=1))
            world.settle()
        return world.seen[metrics.HIT_TOKENS.name]

    assert hits(True) >= 1.5 * hits(False) > 0
