"""Decides whether a window is decoded again. The thresholds and temperatures are those of openai/whisper."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

MAX_COMPRESSION_RATIO = 2.4
MIN_MEAN_LOGPROB = -1.0
MAX_NO_SPEECH_PROB = 0.6
TEMPERATURE_STEP = 0.2
MAX_TEMPERATURE = 1.0
# Unlike in openai/whisper, a window shorter than this is retried only if it loops. In a conversation, an unclear
# utterance would otherwise take six times as long, mostly to end with the same words.
SHORT_SECONDS = 10


@dataclass(frozen=True)
class Attempt:
    """Holds what Whisper generated for one window at one temperature."""

    temperature: float
    text: str
    tokens: list[int]  # text tokens and timestamp tokens
    logprobs: list[float]  # one for each token, and one for the end token if there was one
    no_speech_prob: float
    ended: bool  # True if Whisper generated its end token, and False if it was stopped
    times: Sequence[float] = ()  # each token's start, then the last token's end; empty without word timestamps

    @property
    def unlikely(self) -> bool:
        return is_unlikely(self.logprobs)

    @property
    def silent(self) -> bool:
        return self.unlikely and self.no_speech_prob > MAX_NO_SPEECH_PROB

    @property
    def acceptable(self) -> bool:
        return self.silent or not (self.unlikely or is_repetitive(self.text))


def compression_ratio(text: str) -> float:
    encoded = text.encode()
    return len(encoded) / len(zlib.compress(encoded))


def is_repetitive(text: str) -> bool:
    return compression_ratio(text) > MAX_COMPRESSION_RATIO


def is_unlikely(logprobs: Sequence[float]) -> bool:
    return fmean(logprobs) < MIN_MEAN_LOGPROB


def temperature_after(first: float, attempts: int) -> float:
    """Returns the temperature to use after the given number of attempts, which began at the temperature `first`."""
    return round(first + attempts * TEMPERATURE_STEP, 6)


def choose(attempts: Sequence[Attempt], seconds: float) -> Attempt | None:
    """Returns the attempt to keep for a window that lasts `seconds`, or None if the window must be decoded again.

    When no attempt is acceptable, openai/whisper keeps the last, which is the most random. We keep the first that
    reached its end token, so a speaker who really repeats a sentence is transcribed as well as without retries.
    """
    latest = attempts[-1]
    if latest.acceptable:
        return latest
    if len(attempts) == 1 and seconds < SHORT_SECONDS and not is_repetitive(latest.text):
        return latest
    if temperature_after(latest.temperature, 1) <= MAX_TEMPERATURE:
        return None
    return next((attempt for attempt in attempts if attempt.ended), latest)
