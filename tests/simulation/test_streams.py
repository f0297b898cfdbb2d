"""Chunk streams. The world checks after each event that no sound is wrong, lost or repeated."""

import pytest

from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.transfer.control import Chunk, Claim, Want
from omni_backend.transfer.streams import WINDOW
from omni_backend.transfer.turns import CLAIM_SECONDS, URGENT_SECONDS
from tests.simulation.test_faults import states
from tests.simulation.world import World

PAGES = (200, 200)


def speech(tokens=20, seed=1, **params):
    return Query(SpeechParams(max_tokens=tokens, **params), seed, "1212")


def notes_of(world, kind):
    messages = []
    world.intercept = lambda message: isinstance(message, kind) and messages.append(message)
    return messages


@pytest.mark.parametrize("kind", ["speech", "speech-split", "omni"])
def test_sound_starts_before_the_text_is_finished(kind):
    world = World(kind, pages=PAGES)
    call = world.submit(speech())
    world.run_until(lambda: call.sounds[0])
    assert len(call.outputs[0]) < 10
    world.settle()
    assert call.outcome == "completed"


def test_the_end_arrives_once_with_or_without_data_and_no_other_chunk_is_empty():
    endings = set()
    for tokens in range(1, 12):
        world = World("speech", pages=PAGES)
        chunks = notes_of(world, Chunk)
        call = world.submit(speech(tokens))
        world.settle()
        assert call.outcome == "completed"
        assert [chunk.number for chunk in chunks] == list(range(len(chunks)))
        assert chunks[-1].last and all(chunk.data and not chunk.last for chunk in chunks[:-1])
        endings.add(bool(chunks[-1].data))
    assert endings == {True, False}


def test_a_stalled_consumer_stops_its_producer_and_holds_up_nobody_who_needs_no_sound():
    world = World("speech", pages=PAGES, max_num_seqs=1)
    producer, consumer = world.stages
    call = world.submit(speech(90))
    world.run_until(lambda: call.sounds[0])
    consumer.frozen_until = world.now + 20
    world.run_for(10)
    assert states(producer) == ["blocked"]
    assert len(call.outputs[0]) < 5 * WINDOW
    silent = Query(SpeechParams(max_tokens=3, modalities=("text",)), 1, "22")
    assert world.router.submit(silent, Ending(), world.now)
    world.run_until(lambda: len(world.router.stage_requests) == 1, 1)
    world.settle()
    assert call.outcome == "completed"


class Ending:
    def output(self, *payload, last):
        pass

    def finish(self, stats):
        assert list(stats) == ["ar"]


def test_a_blocked_stream_gives_its_pages_to_the_one_that_the_next_stage_is_waiting_for():
    world = World("speech", pages=(24, 0), active_stream_window=1)
    first = world.submit(speech(40, priority=1))
    world.run_until(lambda: len(first.sounds[0]) > 10)
    world.stages[1].frozen_until = world.now + 2  # the first is blocked, and the urgent one runs until it is too
    urgent = world.submit(speech(40, seed=2))
    world.settle(20)
    assert (first.outcome, urgent.outcome) == ("completed", "completed")
    assert world.seen["omni_preemptions_total"]


def in_a_long_clause(cpus):
    """The consumer has begun a step for a listener who is about to run out, and stands still in it."""
    world = World("speech", pages=PAGES, cpus=cpus)
    call = world.submit(speech(90))
    consumer = world.stages[1]
    world.run_until(lambda: consumer._steps)
    consumer.frozen_until = world.now + 20
    world.run_for(0.1)
    return world, call


@pytest.mark.parametrize(
    ("cpus", "waits"), [(("a", "a"), True), (("a", "b"), False), (("", "a"), False), (("", ""), False)]
)
def test_a_producer_leaves_the_cores_that_it_shares_to_a_listener_in_need_but_not_for_long(cpus, waits):
    world, call = in_a_long_clause(cpus)
    written = len(call.outputs[0])
    world.run_for(CLAIM_SECONDS / 2)
    assert (len(call.outputs[0]) == written) == waits
    world.run_for(CLAIM_SECONDS)
    assert len(call.outputs[0]) > written
    world.settle()
    assert call.outcome == "completed"


def test_a_request_for_text_alone_does_not_wait_for_a_listener():
    world, _ = in_a_long_clause(("a", "a"))
    assert world.router.submit(Query(SpeechParams(max_tokens=3, modalities=("text",)), 1, "22"), Ending(), world.now)
    world.run_until(lambda: len(world.router.stage_requests) == 1, CLAIM_SECONDS / 2)


def test_the_producer_keeps_the_cores_while_the_listener_who_runs_out_first_lacks_a_chunk():
    world = World("speech", pages=PAGES, cpus=("a", "a"))
    world.intercept = lambda message: isinstance(message, Chunk)
    world.submit(speech())
    world.run_for(1)
    (starved,) = world.stages[1].core.scheduler.requests
    claims = []

    def intercept(message):
        claims.extend([message] if isinstance(message, Claim) else [])
        return isinstance(message, Chunk) and message.stream == starved

    world.intercept = intercept
    other = world.submit(speech(seed=2))
    world.run_until(lambda: other.outcome)
    assert (other.outcome, claims) == ("completed", [])


def test_a_claim_ends_with_the_work_that_it_was_for():
    world = World("speech", pages=PAGES, cpus=("a", "a"))
    call = world.submit(speech(10))
    world.run_until(lambda: call.outcome, 1.5 * CLAIM_SECONDS)
    assert call.outcome == "completed"


def test_a_new_listener_yields_to_those_who_would_have_a_gap_but_not_for_long():
    world = World("speech", pages=PAGES, max_num_seqs=8, overlap=True, saturation=1)
    world.step_seconds = lambda: 0.4  # so whoever plays is always about to run out
    playing = [world.submit(speech(90, seed)) for seed in range(4)]
    world.run_until(lambda: all(len(call.sounds[0]) > 5 for call in playing))
    newcomer = world.submit(speech(seed=4))
    world.run_until(lambda: newcomer.sounds[0])
    assert URGENT_SECONDS < world.now - newcomer.started < URGENT_SECONDS + 2.2  # and the round under way
    assert not any(call.outcome for call in playing)


def test_a_window_of_one_serves_streams_in_their_order_of_arrival():
    world = World("omni", pages=PAGES, active_stream_window=1, max_num_seqs=4)
    calls = []
    for seed in range(4):
        calls.append(world.submit(speech(seed=seed)))
        world.run_for(0.1)
    for earlier, later in zip(calls, calls[1:], strict=False):  # noqa: RUF007
        world.run_until(lambda earlier=earlier: earlier.outcome)
        assert len(later.sounds[0]) <= 1
    world.settle()


def test_a_sender_keeps_its_last_chunk_until_it_has_arrived():
    world = World("speech", pages=PAGES)
    world.intercept = lambda message: isinstance(message, Chunk) and message.last and world.now < 5
    call = world.submit(speech(4))
    world.run_for(4)
    assert (states(world.stages[0]), len(world.stages[0].core.outboxes), call.outcome) == ([], 1, None)
    world.settle()
    assert call.outcome == "completed"


def test_a_sender_that_never_hears_of_its_last_chunk_is_cleaned_up():
    world = World("speech", pages=PAGES)
    world.intercept = lambda message: isinstance(message, Want) and message.received
    call = world.submit(speech(3))
    world.settle(2)
    assert call.outcome == "completed"


def test_a_consumer_that_ends_first_does_not_block_its_producer():
    world = World("omni", pages=PAGES)
    call = world.submit(speech(60, max_audio_tokens=1))
    world.settle(10)
    assert (call.outcome, len(call.sounds[0]), len(call.outputs[0])) == ("completed", 1, 60)


@pytest.mark.parametrize("stage", range(3))
@pytest.mark.parametrize("text_is_done", [False, True])
def test_after_a_death_in_mid_stream_the_sound_goes_on_where_it_was(stage, text_is_done):
    world = World("omni", pages=PAGES)
    call = world.submit(speech())
    world.run_until(lambda: len(call.outputs[0]) == 20 if text_is_done else len(call.sounds[0]) == 5)
    assert call.outcome is None
    world.kill(stage)
    world.settle()
    assert call.outcome == "completed"
