"""Random schedules: python -m tests.simulation.schedules [--first SEED] [--count N]."""

import argparse
import multiprocessing
import random
import re
from collections import Counter
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.params import ImageParams, SpeechParams, TextParams
from omni_backend.config.query import Query
from omni_backend.kv.layout import sequence_pages
from omni_backend.kv.states import most_states
from omni_backend.scheduler import Scheduler
from tests.simulation.world import Weather, World

SPEAKING = ("speech", "speech-split", "omni", "tts")
VOICES = {"speech": "speak", "tts": "synthesize", "omni": "talk"}  # the kinds that get streamed text
WINDOWS = [(1,), (3,), (4, None), (None, 2, 2), (2, 5)]  # of the groups of layers
DRAWING = ("image", "tensors")
RECURRENT = ("text", "text-split", "speech", "speech-split")  # the kinds whose model may have a recurrent state
# A snapshot of a state must save several pages, so such prompts start with one of these. A letter is an image.
LONG_PREFIXES = ("", "122112212", "122112212", "122112212211", "1221a12b")
LONGEST_PREFIX = 12  # in tokens
COUNTED = ["choked", "omni_preemptions_total", "preemptions put off", "reloads", "drained reloads"]
COUNTED += ["started over on a new checkpoint", "a snapshot was shared"]
COUNTED += [f"{cause} met a step in flight" for cause in ("a cancel", "a stop", "a fault")]
PARKED = "a parked request went on"


class ShortestFirst(Scheduler):
    """Its order changes while a request is there: with each new job, and with each token."""

    def order(self, request):
        return request.priority, sum(len(seq.tokens) for seq in request.seqs or request.job.rows), request.arrival


def random_saturation(rng, kind):
    if kind in DRAWING:
        return rng.choice((None, 3))
    if kind in ("speech", "tts"):
        return rng.choice((None, 1))
    return None


def random_query(rng, kind, timeout):
    def seq(alphabet):  # few stems, so that requests share pages
        return rng.choice(("1", "1212", "121221", "22")) + "".join(rng.choices(alphabet, k=rng.randrange(3)))

    common = {"n": rng.choice((1, 1, 1, 2)), "priority": rng.choice((0, 0, 1)), "cache_salt": rng.choice(("", "", "s"))}
    if kind not in DRAWING:
        common["stop"] = rng.choice(((), (), ("2",)))
    if kind in SPEAKING:
        sizes = {"max_tokens": rng.randint(1, 8), "max_audio_tokens": rng.choice((None, None, 3))}
        return Query(SpeechParams(timeout=timeout, **sizes, **common), rng.randrange(9), seq("12"))
    if kind not in DRAWING:
        return Query(TextParams(max_tokens=rng.randint(1, 8), timeout=timeout, **common), rng.randrange(9), seq("12"))
    # Here the height is a step's cost, and the format is the batch key.
    drawing = {
        "height": rng.randint(1, 4),
        "output_format": rng.choice("aab"),
        "num_inference_steps": rng.randint(1, 3),
    }
    if kind == "tensors":
        return Query(ImageParams(timeout=timeout, **common, **drawing), rng.randrange(9), seq("12ab"))
    if rng.random() < 0.3:
        drawing |= {"think": True, "max_tokens": rng.randint(1, 3)}
    prompt = ",".join(seq("12ab") for _ in range(rng.randint(1, 3)))
    return Query(ImageParams(timeout=timeout, **common, **drawing), rng.randrange(9), prompt)


def first_segment(query, kind, characters):
    """Makes a query `verbatim`. Its prompt becomes the text, of which it has only the first characters."""
    params = replace(query.params, verbatim=True, voice=VOICES[kind], n=1)
    return replace(query, params=params, messages=(Message("user", query.prompt[:characters]),), end_of_segment=False)


def stream_text(world, rng, query, kind):
    """Sends a query's text in random segments, with pauses of which some are long enough to lose its place."""
    if kind != "omni":
        query = replace(query, prompt=query.prompt + "".join(rng.choices("12", k=6)))
    cuts = sorted(rng.randint(0, len(query.prompt)) for _ in range(rng.randint(1, 4)))
    call = world.submit(first_segment(query, kind, cuts[0]))
    delay = 0
    for index, (start, end) in enumerate(pairwise([*cuts, None]), 1):
        delay += rng.choice((0.01, 0.1, 1, 1, 6)) * rng.uniform(0.5, 1)
        world.later(delay, call.say, query.prompt[start:end], index == len(cuts))
    return call


def play(seed, streams_text=False):
    """A third are calm, where all must succeed; a third have one death, where all must too; a third have anything.

    Half of each have reloads, which must cost no request but a stream whose checkpoint has gone.
    """
    rng = random.Random(seed)
    stormy = seed % 3 == 2
    kind = rng.choice(("image", "image", "text", "text-split", "text-split"))
    size = rng.choice((2, 3))
    if seed % 4 == 3:
        kind = rng.choice(("speech", "speech-split", "omni", "omni"))
    if seed % 8 == 1:
        kind = "tensors"
    if streams_text:
        kind = rng.choice(("speech", "speech", "tts", "tts", "tts", "omni"))
    has_windows = seed % 11 < 4 and kind != "tensors"
    windows = rng.choice(WINDOWS) if has_windows else (None,)
    step_tokens = rng.randint(4, 5 if has_windows else 12)
    longest = {"image": 12, "omni": 24, "speech": 16, "speech-split": 16}.get(kind, 15)
    state_pages = rng.randint(1, 3) if kind in RECURRENT and seed % 13 < 4 else 0
    if state_pages:
        longest += LONGEST_PREFIX
    largest = sequence_pages(longest, windows, size, step_tokens) + most_states(prefix_caching=True) * state_pages
    if kind == "image":
        largest = 3 * largest + 2 * len(windows)
    faults = [rng.choice((0, 0.03, 0.2)) for _ in range(5)] + [rng.choice((0, 0.02))] if stormy else []
    world = World(
        kind,
        seed,
        pages=[
            rng.randint(largest // 2 if stormy and kind not in ("omni", "tts") else largest, largest * 3 // 2)
            for _ in range(3)
        ],
        weather=Weather(*faults),
        replicas=[rng.choice((1, 2, 3)) if seed % 5 < 2 else 1 for _ in range(3)],
        order=ShortestFirst if seed % 7 < 2 else Scheduler,
        cpus=("one", "one") if seed % 8 == 3 else ("", ""),
        block_size=size,
        max_num_seqs=rng.randint(1, 4),
        max_num_batched_tokens=step_tokens,
        windows=windows,
        state_pages=state_pages,
        max_queue_size=rng.choice((2, 99)) if stormy else 99,
        enable_prefix_caching=rng.random() < 0.8 and kind != "tensors",
        active_stream_window=rng.choice((0, 1, 2)) if kind in SPEAKING else 0,
        admission_wait=rng.choice((0, 0, 0.05)),
        step_execution=rng.random() < 0.8,
        overlap=rng.random() < 0.7,
        saturation=random_saturation(rng, kind),
    )

    def arrive():
        query = random_query(rng, kind, rng.choice((0.2, 5, 12)) if stormy else None)
        if state_pages:
            query = replace(query, prompt=rng.choice(LONG_PREFIXES) + query.prompt)
        query = replace(query, stream=kind not in DRAWING and query.seed % 2 == 0)
        if streams_text and (kind == "tts" or rng.random() < 0.7):
            call = stream_text(world, rng, query, kind)
        else:
            call = world.submit(query)
        if rng.random() < 0.2:
            world.later(rng.uniform(0, 0.3), call.cancel)

    def freeze(index):
        world.stages[index].frozen_until = world.now + rng.uniform(0, 5)

    def drain(index):
        world.router.replica(world.replica_ids[index]).draining = bool(world.replica_ids[index].replica)

    span = rng.choice((0.05, 0.5, 4 if stormy or streams_text else 0.5))
    for _ in range(rng.randint(2, 7)):
        world.later(rng.uniform(0, span), arrive)
    for _ in range(rng.randrange(4) if stormy else seed % 3):
        mishap = rng.choice((world.kill, freeze)) if stormy else world.kill
        world.later(rng.uniform(0, span + 0.3), mishap, rng.randrange(len(world.stages)))
    world.later(rng.uniform(0, span + 1), drain, rng.randrange(len(world.stages)))
    for _ in range(rng.choice((0, 0, 0, 1, 3, 6))):
        reload = rng.choice((world.reload, world.drain_and_reload))
        world.later(rng.uniform(0, span + 0.3), reload, rng.randrange(len(world.stages)), rng.uniform(0, 2))
    if rng.random() < 0.1:
        world.later(rng.uniform(0, span + 0.3), world.roll_out, rng.random() < 0.7)
    world.run_for(span + 0.3)
    world.settle()
    outcomes = Counter(re.sub(r"[\d.]+", "N", call.outcome) for call in world.calls)
    for call in world.calls:
        if "changed its checkpoint" in call.outcome:
            has_had_a_part = call.query.stream and any(call.outputs + call.sounds)
            assert world.seen["new checkpoints"] and has_had_a_part, "it could have gone on"
        else:
            assert stormy or call.outcome in ("completed", "cancelled"), f"requests were lost: {outcomes}"
    return outcomes + Counter({name: world.seen[name] for name in [*COUNTED, PARKED]})


def play_or_name_the_seed(seed, play=play):
    try:
        return play(seed)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}; repeat it with --first {seed} --count 1") from error


def main(play, description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=count)
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    with multiprocessing.Pool() as pool:
        totals = sum(pool.imap_unordered(partial(play_or_name_the_seed, play=play), seeds, 100), Counter())
    print(*(f"{count:8} {name}" for name, count in totals.most_common()), f"{args.count} schedules passed", sep="\n")


if __name__ == "__main__":
    main(play, __doc__, count=100_000)
