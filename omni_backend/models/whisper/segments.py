"""Splits the tokens that Whisper generated for a window into segments and words, with their times in the recording."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from omni_backend.media.voice_activity import RATE
from omni_backend.runners.transcription.windows import MARGIN, Span, Window, pauses_between

TICK = RATE // 50  # samples from one timestamp token to the next
MIN_PROGRESS = RATE  # so that a recording takes a bounded number of windows
MIN_MISSED_SPEECH = RATE  # less than this after the last segment is only an imprecise timestamp
# Whisper may skip whole sentences, and let the segment before them end after them. Slow speech has about 2 tokens a
# second, so a segment with this much speech and fewer tokens than this has skipped some.
MIN_SKIPPED_SPEECH = 3 * RATE
MIN_TOKENS_PER_SECOND = 1
MIN_TOKEN_SPEECH = RATE // 8  # what a token takes in the fastest speech
MIN_SKIP_PAUSE = RATE // 4  # the skipped speech is taken to begin after a pause of this length
TOLERANCE = int(0.5 * RATE)  # a timestamp may miss a pause's edge by this much
CUE_PAUSE = int(1.5 * RATE)  # a segment or word does not begin or end with a pause of this length


class Segment(NamedTuple):
    span: Span
    indices: range  # the indices of the segment's tokens


def segments_of(tokens: Sequence[int], first_timestamp: int, window: Window) -> tuple[list[Segment], int]:
    """Returns the window's segments, and the position at which the next window starts."""
    segments = []
    start = window.start
    first_index = 0
    for index, token in enumerate(tokens):
        if token < first_timestamp:
            continue
        position = min(window.start + (token - first_timestamp) * TICK, window.end)
        if index > first_index:
            segments.append(Segment(Span(start, position), range(first_index, index)))
        start = position
        first_index = index + 1
    complete = segments.copy()
    # Whisper marks the window's end by closing a segment and opening no other.
    reached_end = bool(segments) and segments[-1].indices.stop == len(tokens) - 1
    if first_index < len(tokens):
        segments.append(Segment(Span(start, window.end), range(first_index, len(tokens))))

    for index, segment in enumerate(complete):
        if skip := _start_of_skip(segment, window):
            shortened = Segment(Span(segment.span.start, skip), segment.indices)
            return [*segments[:index], shortened], skip
    if reached_end and not window.cuts_speech:
        return segments, window.end
    if window.cuts_speech:
        # A segment that reaches the edge may end in half a word, so the next window takes all of it.
        complete = [segment for segment in segments if segment.span.end < window.end - MIN_MISSED_SPEECH]
    if complete:
        end = complete[-1].span.end
        if end - window.start >= MIN_PROGRESS and window.speech_after(end) >= MIN_MISSED_SPEECH:
            return complete, end
    return segments, window.end


def _start_of_skip(segment: Segment, window: Window) -> int | None:
    """Returns a position in the first pause after the segment's words, if Whisper has skipped speech there."""
    start, end = segment.span
    tokens = len(segment.indices)
    speech = window.speech_between(start, end)
    if speech < MIN_SKIPPED_SPEECH or tokens >= MIN_TOKENS_PER_SECOND * speech / RATE:
        return None
    for pause in pauses_between(window.speech):
        position = pause.start + min(pause.length // 2, MARGIN)
        follows_words = window.speech_between(start, position) >= tokens * MIN_TOKEN_SPEECH
        if pause.length >= MIN_SKIP_PAUSE and follows_words and position - window.start >= MIN_PROGRESS:
            return position if window.speech_between(position, end) >= MIN_MISSED_SPEECH else None
    return None


def seconds_of(span: Span, window: Window) -> tuple[float, float]:
    """Returns a segment's or word's start and end, without a pause that Whisper has counted as part of it."""
    start, end = span
    for pause in pauses_between(window.speech):
        if pause.length < CUE_PAUSE or end <= pause.start or start >= pause.end:
            continue
        before = pause.start - start
        after = end - pause.end
        if before < TOLERANCE and after > max(before, 0):
            start = max(start, pause.end - MARGIN)
        elif after < TOLERANCE and before > 0:
            end = min(end, pause.start + MARGIN)
    return round(start / RATE, 2), round(end / RATE, 2)


def words_of(tokens: Sequence[int], indices: range, text_of: Callable[[Sequence[int]], str]) -> list[range]:
    """Groups a segment's tokens into words, each of which starts with a space.

    In a script without spaces, each whole character or token counts as a word.
    """
    starts = [indices.start]
    for index in indices[1:]:
        so_far = text_of(tokens[starts[-1] : index])
        if text_of([tokens[index]]).startswith(" ") or _is_unspaced(so_far[-1:]):
            starts.append(index)
    return [range(start, end) for start, end in pairwise([*starts, indices.stop])]


def _is_unspaced(character: str) -> bool:
    return "\u0e00" <= character < "\uac00" and character.isalpha()  # from Thai up to Korean, which has spaces
