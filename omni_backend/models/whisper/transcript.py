"""Turns the attempt that was chosen for a window into that window's part of the transcript."""

from statistics import fmean
from typing import Any

from msgspec import Struct

from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.attempts import Attempt, compression_ratio
from omni_backend.models.whisper.segments import Segment, seconds_of, segments_of, words_of
from omni_backend.models.whisper.vocabulary import WhisperVocabulary
from omni_backend.runners.transcription.windows import Span, Window

SEEK_UNIT = RATE // 100  # the samples in one unit of a segment's `seek`


class WindowTranscript(Struct, frozen=True):
    """Holds all that is kept of a window. A request that starts again after a fault gets these back."""

    start: int
    end: int  # the position up to which it is transcribed, which may lie before the window's end
    language: str | None = None  # None if Whisper heard no speech
    segments: list[dict[str, Any]] = []  # without their ids
    words: list[dict[str, Any]] = []

    @property
    def text(self) -> str:
        return "".join(segment["text"] for segment in self.segments)


def transcript_of(window: Window, attempt: Attempt, language: str, vocabulary: WhisperVocabulary) -> WindowTranscript:
    if attempt.silent:
        return WindowTranscript(window.start, window.end)
    found, end = segments_of(attempt.tokens, vocabulary.first_timestamp_token, window)
    segments = []
    words = []
    for segment in found:
        indices = [index for index in segment.indices if attempt.tokens[index] < vocabulary.end_token]
        tokens = [attempt.tokens[index] for index in indices]
        text = vocabulary.text_of(tokens)
        if not any(character.isalnum() for character in text):  # for a noise, Whisper may generate only dots
            continue
        start_seconds, end_seconds = seconds_of(segment.span, window)
        segments.append(
            {
                "seek": window.start // SEEK_UNIT,
                "start": start_seconds,
                "end": end_seconds,
                "text": text,
                "tokens": tokens,
                "temperature": attempt.temperature,
                "avg_logprob": fmean(attempt.logprobs[index] for index in indices),
                "compression_ratio": compression_ratio(text),
                "no_speech_prob": attempt.no_speech_prob,
            }
        )
        if attempt.times:
            words += _words(segment, attempt, window, vocabulary)
    return WindowTranscript(window.start, end, language, segments, words)


def _words(segment: Segment, attempt: Attempt, window: Window, vocabulary: WhisperVocabulary) -> list[dict[str, Any]]:
    def position_of(index: int) -> int:
        return min(window.start + round(attempt.times[index] * RATE), segment.span.end)

    words = []
    for word in words_of(attempt.tokens, segment.indices, vocabulary.text_of):
        text = vocabulary.text_of(attempt.tokens[word.start : word.stop])
        start, end = seconds_of(Span(position_of(word.start), position_of(word.stop)), window)
        words.append({"word": text.strip(), "start": start, "end": end})
    return words
