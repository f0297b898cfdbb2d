"""Where Whisper's windows lie, what is kept of each, and when one is retried. No model runs here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.media.voice_activity import FRAME, RATE, VoiceActivity, speech_probabilities
from omni_backend.models.whisper.attempts import Attempt, choose, temperature_after
from omni_backend.models.whisper.segments import seconds_of, segments_of
from omni_backend.runners.transcription.windows import Span, Window, WindowReader

SIZE = 30 * RATE
FIRST_TIMESTAMP = 1000
WORD = 1


def recording(seconds, *speech):
    """Returns samples that are 1 in each (start, end) of speech, and else 0."""
    samples = np.zeros(int(seconds * RATE), np.float32)
    for start, end in speech:
        samples[int(start * RATE) : int(end * RATE)] = 1
    return samples


def detect(samples):
    return np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME).max(1)


def windows_of(samples):
    blocks = (samples[start : start + 10 * FRAME] for start in range(0, len(samples), 10 * FRAME))
    reader = WindowReader(blocks, len(samples), SIZE, detect)
    windows = []
    while not reader.finished:
        window = reader.window()
        assert window.start < window.end <= window.start + SIZE
        assert np.array_equal(window.samples, samples[window.start : window.end])
        reader.advance(window.end)
        if window.speech:
            windows.append(window)
    return windows


@pytest.mark.parametrize(
    ("seconds", "speech", "expected"),
    [
        (3, [(0.5, 2.5)], [(0, 3)]),
        (30, [(0, 30)], [(0, 30)]),
        (100, [], []),
        (10, [(5, 5.01)], []),
        (40, [(29.3, 31)], [(29, 31.3)]),
        (130, [(119.9, 122)], [(119.6, 122.3)]),
        (9, [(0, 2), (4.5, 9)], [(0, 9)]),
        (20, [(0, 2), (10, 12)], [(0, 2.3), (9.7, 12.3)]),
        (40, [(0, 5), (7, 20), (21, 28), (28.2, 40)], [(0, 20.3), (20.3, 40)]),
        (40, [(0, 17), (19, 27), (27.8, 29), (29.2, 40)], [(0, 27.3), (27.3, 40)]),
        (40, [(0, 17), (17.4, 27), (27.2, 40)], [(0, 17.2), (17.2, 40)]),
        (70, [(0, 70)], [(0, 30), (30, 60), (60, 70)]),
    ],
)
def test_windows_follow_the_speech(seconds, speech, expected):
    found = [(window.start / RATE, window.end / RATE) for window in windows_of(recording(seconds, *speech))]
    assert found == [pytest.approx(each, abs=0.05) for each in expected]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0, 65), st.floats(0.3, 35)), min_size=1, max_size=5))
def test_all_speech_is_in_exactly_one_window(pauses_and_lengths):
    speech = []
    end = 0
    for pause, length in pauses_and_lengths:
        start = end + pause
        end = start + length
        speech.append((start, end))
    samples = recording(end + 2, *speech)
    assert sum(window.samples.sum(dtype=int) for window in windows_of(samples)) == samples.sum(dtype=int)


def test_one_call_of_the_detector_equals_its_streaming_model():
    time = np.arange(20 * FRAME, dtype=np.float32) / RATE
    samples = (140 * time % 1) * np.sin(20 * time)
    streaming = VoiceActivity()
    expected = [streaming(frame) for frame in samples.reshape(-1, FRAME)]
    assert speech_probabilities(samples) == pytest.approx(expected, abs=1e-4)


def window_with(*speech, cuts_speech=False):
    spans = [Span(int(start * RATE), int(end * RATE)) for start, end in speech]
    return Window(0, SIZE, np.zeros(0), spans, cuts_speech)


def at(seconds):
    return FIRST_TIMESTAMP + round(50 * seconds)


@pytest.mark.parametrize(
    ("tokens", "window", "ends", "following"),
    [
        ([at(0), WORD, at(9), at(9), WORD, at(30)], window_with((0, 29.8)), [9, 30], 30),
        ([at(0), WORD, at(9), at(9), WORD, at(30)], window_with((0, 30), cuts_speech=True), [9], 9),
        ([at(0), WORD, at(9), at(9), WORD], window_with((0, 30), cuts_speech=True), [9], 9),
        ([at(0), WORD, at(30)], window_with((0, 30), cuts_speech=True), [30], 30),
        ([at(0), WORD, at(9)], window_with((0, 29.8)), [9], 30),  # its time is wrong, and its words would come twice
        ([at(0), WORD, at(9), at(9)], window_with((0, 29.8)), [9], 9),
        ([at(0), WORD, at(9), at(9), WORD], window_with((0, 29.8)), [9], 9),
        ([at(0), WORD, at(29.4), at(29.4)], window_with((0, 29.8)), [29.4], 30),
        # Too few tokens for their speech: Whisper has skipped what follows the pause after them.
        ([at(0), WORD, at(2), at(2), WORD, at(30)], window_with((0, 2), (2.5, 3), (3.5, 29.8)), [2, 3.25], 3.25),
        ([at(0), WORD, at(20), at(20), WORD, at(30)], window_with((0, 2), (3, 29.8)), [2.3], 2.3),
        ([at(0), *[WORD] * 30, at(30)], window_with((0, 9), (10, 29.8)), [30], 30),
        ([at(0), WORD, at(30)], window_with((0, 1), (28, 29)), [30], 30),
        ([at(0)], window_with((0, 29.8)), [], 30),
    ],
)
def test_the_next_window_takes_what_was_cut_or_left_out(tokens, window, ends, following):
    segments, position = segments_of(tokens, FIRST_TIMESTAMP, window)
    assert [segment.span.end / RATE for segment in segments] == ends
    assert position / RATE == following


@pytest.mark.parametrize(
    ("given_times", "expected"),
    [((0, 4.6), (0, 2.3)), ((2, 7), (4.2, 7)), ((1.8, 7), (4.2, 7)), ((0, 7), (0, 7)), ((4.5, 4.7), (4.5, 4.7))],
)
def test_a_cue_neither_begins_nor_ends_with_a_pause(given_times, expected):
    start, end = given_times
    assert seconds_of(Span(int(start * RATE), int(end * RATE)), window_with((0, 2), (4.5, 7))) == expected


def attempt(temperature=0.0, text="It is late.", logprob=-0.3, no_speech_prob=0.0, ended=True):
    return Attempt(
        temperature=temperature,
        text=text,
        tokens=[WORD],
        logprobs=[logprob],
        no_speech_prob=no_speech_prob,
        ended=ended,
    )


LOOP = "We are sorry. " * 20


@pytest.mark.parametrize(
    ("first", "seconds", "retried", "silent"),
    [
        (attempt(), 30, False, False),
        (attempt(text=LOOP), 30, True, False),
        (attempt(text=LOOP), 2, True, False),
        (attempt(logprob=-1.1), 30, True, False),
        (attempt(logprob=-1.1), 2, False, False),
        (attempt(logprob=-1.1, no_speech_prob=0.7), 30, False, True),
        (attempt(no_speech_prob=0.7), 30, False, False),
        (attempt(text=LOOP, no_speech_prob=0.7), 30, True, False),
    ],
)
def test_a_repetitive_or_unlikely_window_is_retried_unless_it_is_silent(first, seconds, retried, silent):
    assert (choose([first], seconds) is None) == retried
    assert first.silent == silent


@pytest.mark.parametrize(
    ("first", "temperatures"), [(0, [0, 0.2, 0.4, 0.6, 0.8, 1]), (0.5, [0.5, 0.7, 0.9]), (1.5, [1.5])]
)
def test_retries_end_at_a_temperature_of_one_with_the_first_attempt_that_was_not_stopped(first, temperatures):
    attempts = [attempt(first, LOOP, ended=False)]
    while choose(attempts, 30) is None:
        attempts.append(attempt(temperature_after(first, len(attempts)), LOOP))
    assert [each.temperature for each in attempts] == temperatures
    assert choose(attempts, 30) is next((each for each in attempts if each.ended), attempts[0])
