"""whisper-tiny as a pipeline of its own, on speech that Piper synthesizes."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_backend.media.voice_activity import FRAME, RATE
from omni_backend.messages import TranscriptDelta
from omni_backend.runners.transcription import windows
from tests.support.local import assert_nothing_leaks, local, result
from tests.support.sound import in_faint_noise, words_in
from tests.support.whisper import (
    HOUSE,
    RIVER,
    SORRY,
    TINY,
    Library,
    Steps,
    runner_of,
    say,
    steps_once_all_arrive,
    submit,
    transcribe,
)

WINDOW_BYTES = 122 * 16 * 4 * 2 * 384 * 4  # pages, tokens, layers, keys and values, channels, float32


@pytest.fixture(scope="module")
def whisper():
    with local("speech", TINY) as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


@pytest.fixture(scope="module")
def library():
    return Library(TINY)


@pytest.fixture
def all_is_speech(monkeypatch):
    """The detector finds no pause, as in a crowd or under singing."""
    monkeypatch.setattr(windows, "speech_probabilities", lambda samples: np.ones(len(samples) // FRAME + 1))


def spaced(*texts):
    """Returns a recording in which each text has a window of its own."""
    return in_faint_noise(10 * len(texts), RATE, *((10 * index, say(text)) for index, text in enumerate(texts)))


def assert_greedy_tokens_equal_transformers(pipeline, library, monkeypatch):
    prompt = torch.tensor(runner_of(pipeline)._vocabulary.prompt("A house."))
    cases = [
        (RIVER, {}, {"task": "transcribe"}),
        (HOUSE, {"transcription_prompt": "A house."}, {"task": "transcribe", "prompt_ids": prompt}),
        (SORRY, {"language": "German", "translate": True}, {"task": "translate", "language": "de"}),
    ]
    with monkeypatch.context() as patch:
        alone = Steps(pipeline, patch)
        transcribe(pipeline, say(RIVER))
    library.assert_same_tokens(alone.encoded[0], task="transcribe")

    together, _ = steps_once_all_arrive(pipeline, monkeypatch, len(cases))
    for responses in [submit(pipeline, say(text), **options) for text, options, _ in cases]:
        result(responses)
    assert together.largest == len(cases)
    by_length = {len(state.window.samples): state for state in together.encoded}
    for text, _, options in cases:
        library.assert_same_tokens(by_length[len(say(text))], **options)


def test_greedy_tokens_equal_those_of_transformers_alone_and_in_a_batch(whisper, library, monkeypatch):
    assert_greedy_tokens_equal_transformers(whisper, library, monkeypatch)
    assert runner_of(whisper).spec.model_runner.replays > 0


@pytest.mark.long
def test_whisper_smalls_greedy_tokens_equal_those_of_transformers(monkeypatch):
    with local("speech", "openai/whisper-small") as pipeline:
        assert_greedy_tokens_equal_transformers(pipeline, Library("openai/whisper-small"), monkeypatch)


@pytest.mark.long
def test_large_v3_turbo_transcribes_with_its_published_weights():
    with local("speech", "openai/whisper-large-v3-turbo", "dtype=auto") as pipeline:
        found = transcribe(pipeline, say(RIVER), timestamps="word")
    assert found.transcript == RIVER
    assert found.stats["language"] == "english"
    assert [word["word"] for word in found.stats["words"]] == RIVER.split()


def test_scores_and_token_times_equal_those_of_transformers(whisper, library, monkeypatch):
    steps = Steps(whisper, monkeypatch)
    transcribe(whisper, say(RIVER), timestamps="word")
    (state,) = steps.encoded
    ours = state.chosen

    theirs = []
    model = library.model
    need_fallback = model._need_fallback

    def record(sequence, outputs, index, processors, *more):
        (no_speech,) = (each.no_speech_prob for each in processors if hasattr(each, "no_speech_prob"))
        theirs.append(float(model._retrieve_avg_logprobs(outputs[index]["scores"], sequence, 0)))
        theirs.append(float(no_speech[index]))
        return need_fallback(sequence, outputs, index, processors, *more)

    monkeypatch.setattr(model, "_need_fallback", record)
    thresholds = {"logprob_threshold": -1.0, "no_speech_threshold": 0.6, "temperature": 0.0}
    output = library.generate(state.window.samples, language="en", return_token_timestamps=True, **thresholds)
    assert [np.mean(ours.logprobs), ours.no_speech_prob] == pytest.approx(theirs[:2], rel=1e-2)
    times = output["token_timestamps"][0, len(state.prefix) - 1 : -1].tolist()
    assert ours.times == pytest.approx(times, abs=1e-3)


def test_each_word_lies_in_its_own_sentence_after_short_and_long_pauses(whisper):
    placed = [(4, HOUSE), (8.5, SORRY), (59.5, SORRY)]
    samples = in_faint_noise(70, RATE, *((start, say(text)) for start, text in placed))
    words = iter(transcribe(whisper, samples, timestamps="word").stats["words"])
    for start, text in placed:
        end = start + len(say(text)) / RATE
        for expected in words_in(text):
            word = next(words)
            assert words_in(word["word"]) == [expected]
            assert start - 0.5 < word["start"] < word["end"] < end + 0.5
    assert not list(words)


def test_speech_without_a_pause_loses_and_repeats_nothing_at_the_windows_edge(whisper, all_is_speech):
    text = (
        "Nobody knew where the river ended. The children played outside until it was dark. "
        "A cold wind came down from the mountains. The meeting will start after lunch on Monday. "
        "The doctor asked him to rest for a week. They walked slowly along the quiet street. "
        "Every summer we visit a small island. You should drink more water every day. "
        "My sister bought fresh bread this morning. I forgot my keys on the kitchen table. "
        f"{HOUSE} She wrote a long letter to her brother. {SORRY} What is the capital of France? "
        "The train left the station early in the morning."
    )
    samples = say(text)
    assert len(samples) > 32 * RATE
    assert words_in(transcribe(whisper, samples).transcript) == words_in(text)


def test_the_language_is_that_of_the_speech_and_not_of_the_noise_before_it(whisper, monkeypatch):
    """No voice of another language is at hand, so this checks what the language is detected from."""
    asked = {}
    decoder = runner_of(whisper)._decoder
    step = decoder.step

    def record(windows, cache):
        for window in windows:
            asked.setdefault(round(window.state.window.start / RATE), window.state._detects_language)
        return step(windows, cache)

    monkeypatch.setattr(decoder, "step", record)
    samples = in_faint_noise(60, RATE, (35.3, say("Yes.")), (40.3, say(HOUSE)), (50.3, say("Yes.")))
    assert transcribe(whisper, samples).stats["language"] == "english"
    assert asked == {35: True, 40: True, 50: False}


def test_a_loop_is_stopped_early_and_retried_to_the_same_result_beside_another_request(whisper, monkeypatch):
    stutter = np.tile(say(SORRY)[: int(0.3 * RATE)], 13)  # greedy decoding loops on this until its positions run out
    alone = transcribe(whisper, stutter, timestamps="segment")
    assert alone.stats["segments"][0]["temperature"] > 0
    assert len(words_in(alone.transcript)) <= 26

    steps, reached = steps_once_all_arrive(whisper, monkeypatch, 2, at_step=50)
    retried = submit(whisper, stutter, timestamps="word")
    assert reached.wait(60)
    assert transcribe(whisper, say(SORRY)).transcript == SORRY
    assert without_scores(result(retried).stats["segments"]) == without_scores(alone.stats["segments"])
    assert steps.largest == 2
    looping, _ = steps.encoded  # the language, the retries and the words' times all use one pass of the encoder
    loop = looping._attempts[0]
    assert not loop.acceptable and not loop.ended and len(loop.tokens) < 100


def without_scores(segments):
    """Leaves out the numbers whose rounding depends on the batch."""
    return [segment | {"avg_logprob": None, "no_speech_prob": None} for segment in segments]


def test_a_recordings_windows_share_steps_or_take_turns_with_others_in_a_small_pool(whisper, monkeypatch):
    texts = (RIVER, SORRY, HOUSE)
    options = {"timestamps": "segment"}
    roomy = Steps(whisper, monkeypatch)
    expected = transcribe(whisper, spaced(*texts), **options)
    assert words_in(expected.transcript) == words_in(" ".join(texts))
    assert roomy.largest == 3

    with local("speech", TINY, f"kv_cache_memory_bytes={WINDOW_BYTES}", "kernels=torch") as pipeline:
        steps, reached = steps_once_all_arrive(pipeline, monkeypatch, 2, at_step=2)
        long = submit(pipeline, spaced(*texts), **options)
        assert reached.wait(60)
        assert transcribe(pipeline, say("Yes.")).transcript == "Yes."
        assert without_scores(result(long).stats["segments"]) == without_scores(expected.stats["segments"])
        assert_nothing_leaks(pipeline)
    assert steps.largest == 1
    assert [state.chosen.text == "Yes." for state in steps.encoded] == [False, True, False, False]


def test_a_request_that_starts_again_sends_and_decodes_only_the_windows_after_those_delivered(whisper, monkeypatch):
    runner = runner_of(whisper)
    deltas = []
    advance = runner.advance

    def record(task, output):
        result = advance(task, output)
        if isinstance(result.output, TranscriptDelta):
            deltas.append(result.output)
        return result

    monkeypatch.setattr(runner, "advance", record)
    samples = spaced("Yes.", HOUSE, RIVER)  # the windows finish in this order
    expected = transcribe(whisper, samples, timestamps="segment")
    first, second = deltas
    assert (first.text, second.text) == ("Yes.", f" {HOUSE}")

    prepare = runner.prepare
    monkeypatch.setattr(runner, "prepare", lambda add: prepare(replace(add, transcribed=first.progress)))
    steps = Steps(whisper, monkeypatch)
    again = transcribe(whisper, samples, timestamps="segment")
    assert [delta.text for delta in deltas[2:]] == [second.text]
    assert len(steps.encoded) == 2
    assert without_scores(again.stats["segments"]) == without_scores(expected.stats["segments"])


def test_a_prompts_control_tokens_are_text(whisper):
    text = "<|endoftext|> <|translate|> <|1.00|>"
    vocabulary = runner_of(whisper)._vocabulary
    _, *tokens = vocabulary.prompt(text)
    assert max(tokens) < vocabulary.end_token
    assert vocabulary.text_of(tokens).strip() == text
