"""A request that fails or is cancelled while its windows share steps with another's, on a small random model."""

import numpy as np
import pytest

from omni_backend.errors import RequestError
from omni_backend.media.voice_activity import FRAME, RATE
from omni_backend.runners.transcription import windows
from omni_backend.scheduler.request import State
from tests.support.local import assert_nothing_leaks, local, result
from tests.support.server import eventually
from tests.support.whisper import runner_of, save_random_whisper, steps_once_all_arrive, submit, transcribe

NOISE = np.random.default_rng(0).normal(0, 0.1, 8 * RATE).astype(np.float32)


def pause_every_second(samples):
    return np.arange(len(samples) // FRAME + 1) * FRAME % RATE < 0.7 * RATE


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "speech_probabilities", pause_every_second)
        with local("speech", save_random_whisper(tmp_path_factory.mktemp("whisper")), "max_num_seqs=6") as pipeline:
            yield pipeline


@pytest.fixture(scope="module")
def expected(whisper):
    return transcribe(whisper, NOISE, language="en").transcript


@pytest.mark.parametrize("fault", ["in the step", "after the step", "cancelled"])
def test_a_request_with_several_running_windows_ends_alone_and_leaks_no_page(whisper, expected, fault, monkeypatch):
    steps_once_all_arrive(whisper, monkeypatch, 2)
    decoder = runner_of(whisper)._decoder
    scheduler = whisper.stages["asr"].engine.core.scheduler
    step = decoder.step
    victims = []

    def fail(*args):
        raise ValueError("this window is faulty")

    def step_with_fault(scheduled, cache):
        german = [window.state for window in scheduled if window.state.language == "de"]
        outputs = step(scheduled, cache)
        if not victims and 1 < len(german) < len(scheduled):
            victims.append(german[-1])
            if fault == "after the step":
                german[-1].advance = fail
            if fault == "cancelled":
                doomed.leaving = True
                eventually(lambda: State.DRAINING in [each.state for each in list(scheduler.requests.values())])
        if fault == "in the step" and any(state in victims for state in german):
            fail()
        return outputs

    monkeypatch.setattr(decoder, "step", step_with_fault)
    doomed = submit(whisper, NOISE, language="de")
    assert result(submit(whisper, NOISE, language="en")).transcript == expected
    with pytest.raises(RequestError, match="cancelled" if fault == "cancelled" else "failed with ValueError"):
        doomed.last()
    assert_nothing_leaks(whisper)
