"""Random graphs under random faults: python -m tests.simulation.graphs.schedules [--first SEED] [--count N]."""

import random
import re
from collections import Counter
from dataclasses import replace

from omni_backend.errors import Reason
from tests.simulation.graphs.blueprint import LANGUAGE_MODELS, REQUEST, Blueprint, Request
from tests.simulation.graphs.world import GraphWorld
from tests.simulation.schedules import main
from tests.simulation.world import Weather

MESSAGE_OF_FATE = {
    "refuses": "has refused this request",
    "raises": "the function raises",
    "fails": "the function fails",
    "hangs": "timeout",
}
COUNTED = ["previews", "reloads", "drained reloads", "started over on a new checkpoint", "omni_preemptions_total"]
COUNTED += ["function workers started"]


def can_only_transcribe(world):
    """Tells whether a request to this pipeline may set `transcribe`."""
    if "transcript" not in world.oracle.main_outputs:
        return False
    part = world.blueprint.part_of[world.oracle.outputs["transcript"].stage]
    return part.sources["audio"] == REQUEST["audio"]


def random_request(rng, world, timeout):
    blueprint = world.blueprint
    oracle = world.oracle
    request = Request(
        key=world.mint(),
        text=rng.choice(("1", "12", "345")),
        seed=rng.randrange(1, 9),
        n=rng.choice((1, 1, 2, 3)),
        stream=rng.random() < 0.5,
        others={"priority": rng.choice((0, 0, 1)), "timeout": timeout},
    )
    if rng.random() < 0.5:
        request.outputs = rng.sample(list(oracle.outputs), rng.randint(1, len(oracle.outputs)))
    if world.graph.kind == "image" and request.stream:
        request.others["preview_every"] = 1
    elif world.graph.kind != "image" and rng.random() < 0.4:
        request.history = ("5", "66")
    transcribes = can_only_transcribe(world) and rng.random() < 0.4
    if transcribes:
        others = request.others | {"transcribe": True}
        request = replace(request, text="", n=1, history=(), outputs=["transcript"], others=others)

    parts = [part for part in blueprint.parts if part.name in oracle.needed(request)]
    taken = {given for part in parts for given in part.sources.values()}
    if REQUEST["image"] in taken and not transcribes and rng.random() < 0.5:
        request.image = b"photo"
    only_transcribes = all(part.sort == "transcribe" for part in parts)
    if REQUEST["audio"] in taken and (transcribes or only_transcribes or rng.random() < 0.6):
        request.audio = b"4444"
    for part in parts:
        is_steerable = part.name not in oracle.checking
        if part.sort in LANGUAGE_MODELS and is_steerable and rng.random() < 0.3:
            request.max_tokens[part.name] = rng.randint(1, 4)
        if part.sort == "function" and is_steerable and rng.random() < 0.3:
            request.gain = rng.randrange(9)
        if part.sort == "function" and rng.random() < (0.2 if part.gate else 0.04):
            fates = ("refuses", "refuses", *MESSAGE_OF_FATE) if part.gate else ("raises", "fails", "hangs")
            request.fates[part.name, rng.randrange(request.n)] = rng.choice(fates)
    if "hangs" in request.fates.values():
        request.others["timeout"] = timeout or 3
    return request


def check_failure(world, call, stormy):
    """Checks that a request had a reason to fail."""
    outcome = call.outcome
    asked = call.asked
    fates = {(stage in world.blueprint.gates, fate) for (stage, _), fate in asked.fates.items()}
    has_had_a_part = asked.stream and any(response.keys() - {"progress"} for response in call.responses)
    if call.error.details.reason is Reason.REFUSED_BY_GATE:
        assert fates & {(True, "refuses"), (True, "raises")}, "no gate has refused it"
    elif any(MESSAGE_OF_FATE[fate] in outcome for _, fate in fates):
        assert (False, "raises") in fates or "raises" not in outcome, "a gate's refusal lacks its reason"
    elif "changed its checkpoint" in outcome:
        assert world.seen["new checkpoints"] and asked.stream, "it could have gone on"
    elif "did not repeat" in outcome:
        assert world.blueprint.part_of[outcome.split()[1]].is_random and has_had_a_part, "it could have gone on"
    elif outcome.endswith("is gone") and not outcome.startswith("timeout"):
        assert outcome.split()[1] in call.needed, "it did not need that stage"
    elif outcome != "cancelled":
        faults = ("timeout", "queue is full", "handoff was lost", "model failed", "times under this request")
        assert stormy and any(fault in outcome for fault in faults), f"a request was lost: {outcome}"


def play(seed):
    """A third are calm, a third have one death, and a third have anything. Only the last may lose a request."""
    rng = random.Random(seed)
    stormy = seed % 3 == 2
    blueprint = Blueprint(rng)
    faults = [rng.choice((0, 0.03, 0.1)) for _ in range(5)] + [rng.choice((0, 0.01))] if stormy else []
    stage_count = len(blueprint.settings)
    world = GraphWorld(
        blueprint,
        seed,
        pages=[rng.randint(9, 16) for _ in range(stage_count)],
        weather=Weather(*faults),
        replicas=[rng.choice((1, 2)) if seed % 5 < 2 else 1 for _ in range(stage_count)],
        max_num_seqs=rng.randint(1, 4),
        max_queue_size=rng.choice((2, 99)) if stormy else 99,
        enable_prefix_caching=not any(part.sort == "tensors" for part in blueprint.parts),
        active_stream_window=rng.choice((0, 1, 2)),
        overlap=rng.random() < 0.7,
    )

    def arrive():
        call = world.submit(random_request(rng, world, rng.choice((0.3, 4, 8)) if stormy else None))
        if rng.random() < 0.15:
            world.later(rng.uniform(0, 0.5), call.cancel)

    def freeze(index):
        world.stages[index].frozen_until = world.now + rng.uniform(0, 3)

    def lose(index):
        world.lose(index, rng.uniform(0, 2))

    def drain(index):
        world.router.replica(world.replica_ids[index]).draining = bool(world.replica_ids[index].replica)

    span = rng.choice((0.05, 0.5, 2 if stormy else 0.5))

    def at_random(action, *arguments):
        world.later(rng.uniform(0, span + 0.5), action, rng.randrange(len(world.stages)), *arguments)

    for _ in range(rng.randint(2, 5)):
        world.later(rng.uniform(0, span), arrive)
    for _ in range(rng.randrange(6) if stormy else seed % 3):
        at_random(
            rng.choice((world.kill, world.kill_worker, freeze, lose) if stormy else (world.kill, world.kill_worker))
        )
    at_random(drain)
    for _ in range(rng.choice((0, 0, 0, 1, 3, 6))):
        at_random(rng.choice((world.reload, world.drain_and_reload)), rng.uniform(0, 2))
    if rng.random() < 0.15:
        world.later(rng.uniform(0, span + 0.5), world.roll_out, rng.random() < 0.7)
    world.run_for(span + 0.5)
    world.settle()
    for call in world.calls:
        if call.error:
            check_failure(world, call, stormy)
    outcomes = Counter(re.sub(r"[\d.]+", "N", re.sub(r"stage \w+", "stage S", call.outcome)) for call in world.calls)
    return outcomes + Counter({name: world.seen[name] for name in COUNTED})


if __name__ == "__main__":
    main(play, __doc__, count=10_000)
