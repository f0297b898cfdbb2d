"""Cuts a recording into the windows that a model transcribes, so that they begin and end where the speech does.

Whisper hallucinates words in silence, loops on a word that a window's edge has cut, and cannot start a segment later
than one second into a window. All positions here count samples from the recording's start.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omni_backend.config.params import SpeechParams
from omni_backend.media.audio import MAX_SECONDS, MAX_TRANSCRIBED_SECONDS, Samples, blocks_of
from omni_backend.media.inputs import read_once
from omni_backend.media.voice_activity import FRAME, RATE, speech_probabilities

SPEECH_THRESHOLD = 0.25  # white noise reaches 0.15, and one word at -50 dB about 0.4
MIN_SPEECH = 3 * FRAME  # anything shorter is a click
MARGIN = int(0.3 * RATE)  # kept around speech, since the detector misses soft first and last sounds
MAX_EDGE_SILENCE = RATE  # more than this at a window's edge is cut down to the margin
MIN_PAUSE = 3 * FRAME  # a full window may end in a pause of this length
SENTENCE_PAUSE = RATE // 2  # a pause of this length is rarely inside a sentence
LONG_PAUSE = 3 * RATE  # always ends a window; shorter ones do not, since each window costs a pass of the encoder
MAX_KEPT = 30 * RATE  # the longest recording whose samples are kept while its request waits


class Span(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Window:
    start: int
    end: int
    samples: Samples
    speech: list[Span]  # empty if there is nothing to transcribe
    cuts_speech: bool = False  # True if there was no pause to end the window in

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / RATE

    def speech_after(self, position: int) -> int:
        """Counts the window's samples of speech from the position on."""
        return sum(max(span.end - max(span.start, position), 0) for span in self.speech)

    def speech_between(self, start: int, end: int) -> int:
        return max(self.speech_after(start) - self.speech_after(end), 0)

    def rest_after(self, position: int) -> "Window":
        """Returns the part of the window from the position on. There must be speech in it."""
        speech = _speech_from(self.speech, position)
        start = _start_for(speech, position)
        return Window(start, self.end, self.samples[start - self.start :], speech, self.cuts_speech)


def pauses_between(speech: list[Span]) -> list[Span]:
    return [Span(before.end, after.start) for before, after in pairwise(speech)]


class WindowReader:
    """Yields a recording's windows one by one.

    The audio is decoded only a little ahead of the current window, because a small file can hold an hour, and many
    files may be waiting.
    """

    def __init__(self, blocks: Iterator[Samples], length: int, size: int, detect: Callable[[Samples], Samples]) -> None:
        """Starts at the beginning of a recording of `length` samples.

        `size` is the longest window, and `detect` returns the probability of speech for each frame.
        """
        self.length = length
        self.finished = False
        self._blocks = blocks
        self._size = size
        self._detect = detect
        self._position = 0  # the audio before this position has been transcribed
        self._samples: Samples = np.zeros(0, np.float32)  # the decoded audio from the position on
        self._speech: list[Span] = []  # the speech in `_samples`
        self._reading: Future[None] | None = None  # while another thread reads ahead

    def poll(self, threads: Executor, timeout: float) -> bool:
        """Has one of the threads read ahead for the next window, and tells whether that is done within the timeout.

        Once it has returned False, no other method may be called until it returns True.
        """
        if self._reading is None:
            if not self._needs_audio:
                return True
            self._reading = threads.submit(self._read_ahead)
        if not wait([self._reading], timeout).done:
            return False
        self._reading.result()
        self._reading = None
        return True

    def window(self) -> Window:
        """Returns the next window. It stays the same until `advance` is called."""
        self._read_ahead()
        limit = min(self._position + self._size, self._decoded_end)
        if not self._speech or self._speech[0].start - MARGIN >= limit:
            return self._cut(self._position, limit, speech=[])
        return self._window_from(_start_for(self._speech, self._position))

    def advance(self, position: int) -> None:
        """Drops the audio before the position."""
        self._samples = self._samples[position - self._position :]
        self._position = position
        self._speech = _speech_from(self._speech, position)
        self.finished = self._decoded_end >= self.length and not self._speech

    @property
    def _decoded_end(self) -> int:
        return self._position + len(self._samples)

    @property
    def _needs_audio(self) -> bool:
        """Tells whether too little is decoded for a window's length of silence, a window, and the pause after it."""
        return self._decoded_end < min(self._position + 2 * self._size + LONG_PAUSE, self.length)

    def _window_from(self, start: int) -> Window:
        limit = start + self._size
        speech = self._speech_before_long_pause()
        if speech[-1].end <= limit:
            end = self._decoded_end
            if end - speech[-1].end > MAX_EDGE_SILENCE:
                end = speech[-1].end + MARGIN
            return self._cut(start, min(end, limit), speech)
        middle = start + self._size // 2
        pauses = [pause for pause in pauses_between(speech) if middle < pause.start < limit]
        # The last pause between sentences gives the fewest windows. Without one, the longest is the safest.
        chosen = max(reversed(pauses), key=lambda pause: min(pause.length, SENTENCE_PAUSE), default=None)
        if chosen is None or chosen.length < MIN_PAUSE:
            return self._cut(start, limit, speech, cuts_speech=True)
        end = chosen.start + min(chosen.length // 2, MARGIN)
        return self._cut(start, min(end, limit), speech)

    def _speech_before_long_pause(self) -> list[Span]:
        for index, pause in enumerate(pauses_between(self._speech)):
            if pause.length >= LONG_PAUSE:
                return self._speech[: index + 1]
        return self._speech

    def _cut(self, start: int, end: int, speech: list[Span], cuts_speech: bool = False) -> Window:
        samples = self._samples[start - self._position : end - self._position]
        inside = [Span(span.start, min(span.end, end)) for span in speech if span.start < end]
        return Window(start, end, samples, inside, cuts_speech)

    def _read_ahead(self) -> None:
        while self._needs_audio:
            fresh = self._decode(self._size)
            self._speech += _speech_spans(self._detect(fresh), self._decoded_end, len(fresh))
            self._samples = np.concatenate([self._samples, fresh])

    def _decode(self, count: int) -> Samples:
        """Decodes at least `count` samples, or all that are left."""
        parts = []
        for block in self._blocks:
            parts.append(block)
            count -= len(block)
            if count <= 0:
                break
        return np.concatenate(parts)


def open_windows(files: Sequence[bytes], size: int, params: SpeechParams) -> WindowReader:
    """Checks a message's whole recording, and returns a reader of its windows of at most `size` samples."""
    limit = MAX_TRANSCRIBED_SECONDS if params.transcribe else MAX_SECONDS
    blocks = partial(blocks_of, files, RATE, limit)
    length, kept = read_once(("length", *files), lambda: _measure(blocks()))
    return WindowReader(iter(kept) if kept else blocks(), length, size, speech_probabilities)


def _measure(blocks: Iterator[Samples]) -> tuple[int, list[Samples]]:
    """Returns a recording's length. Of a short one it also returns the blocks, to save decoding it again."""
    length = 0
    kept = []
    for block in blocks:
        length += len(block)
        if length <= MAX_KEPT:
            kept.append(block)
    return length, kept if length <= MAX_KEPT else []


def _speech_from(speech: list[Span], position: int) -> list[Span]:
    return [Span(max(start, position), end) for start, end in speech if end > position]


def _start_for(speech: list[Span], position: int) -> int:
    """Returns where a window with this speech starts, if the audio before the position has been transcribed."""
    if speech[0].start - position > MAX_EDGE_SILENCE:
        return speech[0].start - MARGIN
    return position


def _speech_spans(probabilities: Samples, offset: int, length: int) -> list[Span]:
    """Finds the runs of speech among the frames of `length` samples that begin at `offset`."""
    is_speech = np.pad(probabilities > SPEECH_THRESHOLD, 1)
    edges = np.flatnonzero(np.diff(is_speech))
    positions = offset + np.minimum(edges * FRAME, length)
    spans = [Span(start, end) for start, end in positions.reshape(-1, 2).tolist()]
    return [span for span in spans if span.length >= MIN_SPEECH]
