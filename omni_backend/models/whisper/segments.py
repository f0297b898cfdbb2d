"""Cuts what Whisper has written for a window into segments and words, by its timestamps. Pure."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

TICK = 0.02  # seconds from one timestamp to the next


class Heard(NamedTuple):
    tokens: list[int]
    times: list[float]  # at which each token ends, if words were asked for
    logprobs: list[float]
    silence: float  # the probability that the window has no speech
    language: str | None


class Segment(NamedTuple):
    start: float
    end: float
    places: range  # of its tokens


def segments_of(tokens: Sequence[int], first_time: int, seconds: float, last: bool) -> tuple[list[Segment], float]:
    """With the seconds that they cover. A segment that the window's end has cut is left to the next window."""
    segments, opened, start = list[Segment](), None, 0.0
    for at, token in enumerate(tokens):
        if token >= first_time:
            time = min((token - first_time) * TICK, seconds)
            if opened is None or opened == at:
                opened, start = at + 1, time
            else:
                segments.append(Segment(start, time, range(opened, at)))
                opened, start = None, time
    if opened is None:
        return segments, seconds
    if segments and segments[-1].end >= 1 and not (last and opened < len(tokens)):
        return segments, seconds if last and seconds - segments[-1].end < 1 else segments[-1].end
    return [*segments, Segment(start, seconds, range(opened, len(tokens)))], seconds


def words_of(
    heard: Heard, places: Sequence[int], text_of: Callable[[Sequence[int]], str], offset: float, end: float
) -> list[dict[str, Any]]:
    """A word starts with a space. In a script without spaces, each whole character or token counts as one."""
    groups: list[list[int]] = []
    for at in places:
        before, text = (
            text_of([heard.tokens[each] for each in groups[-1]]) if groups else "",
            text_of([heard.tokens[at]]),
        )
        unspaced = bool(before) and "\u0e00" <= before[-1] < "\uac00" and before[-1].isalpha()
        if not groups or text.startswith(" ") or unspaced:
            groups.append([])
        groups[-1].append(at)
    return [
        {
            "word": text_of([heard.tokens[at] for at in group]).strip(),
            "start": round(offset + min(heard.times[group[0] - 1], end), 2),
            "end": round(offset + min(heard.times[group[-1]], end), 2),
        }
        for group in groups
    ]
