"""Holds one recording's progress: the windows that are being decoded, and the transcript so far.

A window that ends in a pause is independent of the next one, so several are decoded at once. Where the windows lie
never depends on the order in which they finish.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor

from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.transcript import WindowTranscript, transcript_of
from omni_backend.models.whisper.vocabulary import WhisperVocabulary
from omni_backend.models.whisper.window_state import DecodingOptions, WindowState
from omni_backend.runners.transcription.windows import Window, WindowReader

# A word or two do not identify the language. So it is detected again in each window that has more speech than the
# last, until a window has this many samples of speech.
LANGUAGE_SPEECH = 5 * RATE
# A recording that has no window to decode waits this long for its reader in each step, so that empty steps do not spin.
IDLE_SECONDS = 0.001


class Recording:
    def __init__(
        self,
        reader: WindowReader,
        language: str | None,
        options: DecodingOptions,
        vocabulary: WhisperVocabulary,
        delivered: Sequence[WindowTranscript] = (),
    ) -> None:
        """`delivered` has the windows that the client got before a fault. They are not decoded again."""
        self.reader = reader
        self.language = language
        self.ready: deque[WindowState] = deque()  # the windows that may start
        self._options = options
        self._vocabulary = vocabulary
        self._delivered = {transcript.start: transcript for transcript in delivered}
        self._transcripts = dict(self._delivered)  # of the finished windows, by their start
        self._unfinished: set[int] = set()  # the starts of the windows that are ready or running
        # The next window waits for either of these.
        self._cut_window: Window | None = None  # it ends in speech, so its result says where the next one starts
        self._detecting: WindowState | None = None  # it detects the language, which counts only if it is not silent
        # Counts the samples of speech in the window that the language was detected from.
        self._language_speech = LANGUAGE_SPEECH if language else 0

    @property
    def finished(self) -> bool:
        return self.reader.finished and not self._unfinished

    def transcripts(self) -> list[WindowTranscript]:
        """Returns the transcripts of the windows before the first unfinished one, in order."""
        end = min(self._unfinished, default=self.reader.length)
        return [self._transcripts[start] for start in sorted(self._transcripts) if start < end]

    def read_window(self, threads: Executor | None = None) -> None:
        """Makes the next window ready, if none is. In silence, it skips only one window's length.

        With `threads`, they decode the audio and detect its speech, and a later call makes the window ready.
        """
        if self._detecting and self._detecting.hears_speech:
            self._take_language(self._detecting.window, self._detecting.language)
        if self.ready or self._cut_window or self._detecting or self.reader.finished:
            return
        if threads and not self.reader.poll(threads, timeout=0 if self._unfinished else IDLE_SECONDS):
            return
        window = self.reader.window()
        if not window.speech:
            self.reader.advance(window.end)
            return
        if window.cuts_speech:
            self._cut_window = window
        else:
            self.reader.advance(window.end)
        detects_language = self._language_speech < min(window.speech_after(0), LANGUAGE_SPEECH)
        self._add(window, None if detects_language else self.language)

    def finish(self, state: WindowState) -> None:
        """Takes in a window that has finished."""
        assert state.chosen is not None
        self._unfinished.remove(state.window.start)
        transcript = transcript_of(state.window, state.chosen, state.language, self._vocabulary)
        if state is self._detecting:
            self._take_language(state.window, transcript.language)
        self._accept(state.window, transcript)

    def _add(self, window: Window, language: str | None) -> None:
        """Makes a window ready, unless it was delivered. Without a `language`, the window detects it."""
        delivered = self._delivered.get(window.start)
        if delivered:
            if language is None:
                self._take_language(window, delivered.language)
            self._accept(window, delivered)
            return
        state = WindowState(window, language, self._options, self._vocabulary)
        self._unfinished.add(window.start)
        self.ready.append(state)
        if language is None:
            self._detecting = state

    def _accept(self, window: Window, transcript: WindowTranscript) -> None:
        self._transcripts[window.start] = transcript
        if window is self._cut_window:
            self._cut_window = None
            self.reader.advance(transcript.end)
        elif transcript.end < window.end:  # Whisper stopped early, and later windows may have started already
            self._add(window.rest_after(transcript.end), transcript.language)

    def _take_language(self, window: Window, language: str | None) -> None:
        """Takes the language that a window has detected, which is None if the window is silent."""
        self._detecting = None
        if language:
            self.language = language
            self._language_speech = window.speech_after(0)
