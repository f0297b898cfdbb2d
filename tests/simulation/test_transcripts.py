"""Kills a stage in the middle of a streamed transcript. `GraphCall` checks the parts, and that gates hold them back."""

import random

import pytest

from omni_backend.pipeline.router import Router
from tests.simulation.graphs.blueprint import Blueprint, Request
from tests.simulation.graphs.schedules import can_only_transcribe
from tests.simulation.graphs.world import GraphWorld
from tests.simulation.world import Weather


def worlds():
    for seed in range(150):
        blueprint = Blueprint(random.Random(seed))
        if any(part.sort == "transcribe" for part in blueprint.parts):
            stages = len(blueprint.settings)
            sizes = {"pages": [16] * stages, "replicas": [1] * stages, "max_num_seqs": 2, "max_queue_size": 9}
            world = GraphWorld(blueprint, seed, weather=Weather(), **sizes)
            if can_only_transcribe(world):
                yield world


def transcribe_with_a_death(world):
    options = {"stream": True, "audio": b"4444", "outputs": ["transcript"], "others": {"transcribe": True}}
    call = world.submit(Request(key=world.mint(), text="", seed=1, n=1, **options))
    world.run_until(lambda: any(each.transcribed for each in call.request.stage_requests))
    world.kill(world.names.index(world.oracle.outputs["transcript"].stage))
    world.settle()
    assert call.outcome == "completed"


def test_each_part_arrives_once_with_and_without_a_gate():
    resumed_with_gates = set()
    for world in worlds():
        transcribe_with_a_death(world)
        if world.seen["resumed transcripts"]:
            resumed_with_gates.add(bool(world.blueprint.gates))
    assert resumed_with_gates == {False, True}


def test_a_part_that_is_sent_twice_is_noticed(monkeypatch):
    start = Router._start

    def start_from_the_beginning(router, stage_request):
        stage_request.transcribed.clear()
        start(router, stage_request)

    monkeypatch.setattr(Router, "_start", start_from_the_beginning)
    with pytest.raises(AssertionError, match="wrong parts of a transcript"):
        for world in worlds():
            transcribe_with_a_death(world)
