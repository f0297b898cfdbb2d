"""Text that a client streams in. The world checks after each event that no sound is wrong, lost or repeated.

More random schedules: python -m tests.simulation.test_streamed_text [--first SEED] [--count N].
"""

from collections import Counter
from functools import partial

import pytest

from omni_backend.config.params import SpeechParams
from omni_backend.config.query import MAX_VERBATIM_CHARACTERS, Query
from omni_backend.engine.text_inbox import CONTENDED_STARVED_SECONDS, STARVED_SECONDS
from omni_backend.transfer.control import Claim
from tests.simulation.schedules import PARKED, first_segment, main, play, play_or_name_the_seed
from tests.simulation.test_faults import states
from tests.simulation.test_streams import PAGES, notes_of, speech
from tests.simulation.world import World

TEXT = "122121121221"
play_with_text = partial(play, streams_text=True)
each_voice = pytest.mark.parametrize("kind", ["speech", "tts"])


def begin(world, kind, characters=4, text=TEXT, **params):
    query = Query(SpeechParams(max_tokens=4, **params), 1, text, stream=True)
    return world.submit(first_segment(query, kind, characters))


def finish(world, call, characters=4):
    call.say(TEXT[characters:], last=True)
    world.settle()
    assert call.outcome == "completed"


def test_random_schedules_keep_every_invariant_and_meet_every_fault():
    totals = sum((play_or_name_the_seed(seed, play_with_text) for seed in range(250)), Counter())
    for fault in (PARKED, "before the text had ended", "cancelled", "reloads", "omni_preemptions_total"):
        assert any(fault in outcome for outcome in totals), fault


@each_voice
def test_what_has_come_is_spoken_before_the_text_ends(kind):
    world = World(kind, pages=PAGES)
    call = begin(world, kind)
    world.run_for(1)
    assert len(call.sounds[0]) == 4
    finish(world, call)


def test_a_language_model_starts_when_the_text_has_ended():
    world = World("omni", pages=(200, 200, 200))
    call = begin(world, "omni")
    world.run_for(1)
    assert all(stage.idle for stage in world.stages)
    finish(world, call)


@each_voice
def test_a_quiet_client_gives_up_its_place_to_one_that_waits(kind):
    world = World(kind, pages=PAGES, max_num_seqs=1)
    quiet = begin(world, kind)
    world.run_until(lambda: len(quiet.sounds[0]) == 4)
    other = begin(world, kind, 1, text="1")
    other.say("", last=True)
    world.run_until(lambda: other.outcome, CONTENDED_STARVED_SECONDS + 1)
    finish(world, quiet)


@each_voice
def test_a_client_that_stays_quiet_holds_nothing_in_any_stage(kind):
    world = World(kind, pages=PAGES)
    call = begin(world, kind)
    world.run_for(STARVED_SECONDS - 1)
    assert states(world.stages[-1]) == ["waiting_for_chunk"]
    world.run_for(2)
    assert all(stage.idle and not stage.has_leaked for stage in world.stages)
    finish(world, call)


def test_a_request_keeps_its_place_until_a_slow_codec_has_decoded_its_codes():
    world = World("tts", pages=PAGES)
    world.stages[1].frozen_until = 2 * STARVED_SECONDS
    call = begin(world, "tts", 3)
    world.run_for(2 * STARVED_SECONDS + 1)
    assert len(call.sounds[0]) == 3
    assert all(stage.idle for stage in world.stages)
    finish(world, call, 3)


def test_a_quiet_client_does_not_cost_another_its_turn_on_the_cores():
    world = World("speech", pages=PAGES, cpus=("one", "one"))
    claims = notes_of(world, Claim)
    begin(world, "speech", 0)
    world.run_for(0.5)
    other = world.submit(speech())
    world.run_until(lambda: other.outcome)
    assert any(claim.seconds for claim in claims)


@pytest.mark.parametrize(("kind", "stage"), [("speech", 1), ("tts", 0), ("tts", 1)])
@pytest.mark.parametrize("mishap", ["kill", "reload", "drain_and_reload"])
def test_the_text_goes_on_after_its_stage_has_gone(kind, stage, mishap):
    world = World(kind, pages=PAGES)
    call = begin(world, kind)
    world.run_until(lambda: len(call.sounds[0]) == 2)
    getattr(world, mishap)(stage)
    call.say(TEXT[4:6])
    world.run_for(3)
    assert len(call.sounds[0]) == 6
    finish(world, call, 6)


@pytest.mark.parametrize("kind", ["speech", "omni"])
def test_a_text_is_bounded_in_length_and_in_time_and_must_not_be_empty(kind):
    world = World(kind, pages=(200, 200, 200))
    long, empty, late = [begin(world, kind, 0, timeout=20) for _ in range(3)]
    long.say("1" * (MAX_VERBATIM_CHARACTERS + 1))
    empty.say("", last=True)
    world.settle()
    assert long.outcome.startswith("text_input: the segments have over 4096 characters")
    assert empty.outcome == "text_input: is empty"
    assert late.outcome == "timeout: 20 s ran out before the text had ended"


if __name__ == "__main__":
    main(play_with_text, __doc__, count=20_000)
