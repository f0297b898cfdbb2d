"""Text that is streamed to the voices which have a talker."""

import pytest

from omni_backend.engine import text_inbox
from omni_backend.errors import RequestError
from omni_backend.pipeline.frontend import NoCoordinator
from tests.support.local import assert_nothing_leaks, local, result
from tests.support.qwen3_tts import ASKS, assert_same_samples
from tests.support.sound import samples_of, sounds_in


def segment(pipeline, text, last, **parameters):
    tensors = {"session_id": [b"s"], "end_of_segment": [last]}
    return pipeline.submit(text, stream=True, tensors=tensors, **{"verbatim": True} | parameters)


def test_a_talker_that_has_given_up_its_place_goes_on_to_the_same_sampled_audio(tts_folders, monkeypatch):
    monkeypatch.setattr(text_inbox, "STARVED_SECONDS", 0.1)
    ask = ASKS["streaming"].but(temperature=1, seed=3)
    with local("speech", tts_folders[ask.checkpoint], "max_model_len=512") as pipeline:
        whole = sounds_in(ask.submit(pipeline))
        responses = iter(segment(pipeline, ask.text[:40], last=False, **ask.options()))
        first = next(responses)
        assert_nothing_leaks(pipeline)
        assert result(segment(pipeline, ask.text[40:], last=True, segment_index=1)).stats == {}
        for ours, expected in zip(sounds_in([first, *responses]), whole, strict=True):
            assert_same_samples(samples_of(ours), samples_of(expected))


def test_qwen3_omni_speaks_the_text_once_it_has_ended_also_while_the_server_drains(qwen_folder, monkeypatch):
    options = {"max_audio_tokens": 8, "temperature": 0}
    with local("speech", qwen_folder) as pipeline:
        whole = sounds_in(pipeline.submit("a red cat", stream=True, verbatim=True, **options))
        responses = segment(pipeline, "a r", last=False, **options)
        monkeypatch.setattr(NoCoordinator, "draining", lambda self: True)
        segment(pipeline, "ed cat", last=True, segment_index=1)
        assert sounds_in(responses) == whole != []
        with pytest.raises(RequestError, match="shutting down"):
            segment(pipeline, "a dog", last=False).last()
