"""Joins the windows of one recording into its transcript."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from omni_backend.media.quiet_point import quietest_point
from omni_backend.media.voice_activity import RATE
from omni_backend.models.qwen3_asr.output import OutputParser
from omni_backend.runners.transcription.windows import Span, Window, WindowReader

UNSPACED_LANGUAGES = ("Chinese", "Cantonese", "Japanese")  # Thai has no spaces between words, but has one in a pause.
FRAMES_PER_SECOND = 100  # the unit of a segment's `seek`


@dataclass
class Recording:
    reader: WindowReader
    text: str = ""  # all that is final so far
    segments: list[dict[str, Any]] = field(default_factory=list)  # one for each finished window that has text
    characters: Counter[str] = field(default_factory=Counter)  # of the finished windows, by language
    _window_has_text: bool = False

    @property
    def language(self) -> str | None:
        """Returns the language that most of the text is in."""
        return max(self.characters, key=self.characters.__getitem__, default=None)

    def next_window(self) -> Window:
        """Speech without a pause is cut where it is quietest, since the model gives no times to find a word's end."""
        window = self.reader.window()
        if not window.cuts_speech:
            return window
        length = quietest_point(window.samples, RATE)
        end = window.start + length
        speech = [Span(span.start, min(span.end, end)) for span in window.speech if span.start < end]
        return Window(window.start, end, window.samples[:length], speech, cuts_speech=True)

    def add_text(self, fresh: str, language: str | None) -> None:
        """Adds the next part of the current window's text."""
        if not fresh:
            return
        if self.text and not self._window_has_text and _needs_space(self.text[-1], fresh[0], language):
            self.text += " "
        self.text += fresh
        self._window_has_text = True

    def finish_window(self, window: Window, output: OutputParser, temperature: float) -> None:
        self._window_has_text = False
        self.reader.advance(window.end)
        if not output.text:
            return
        if output.language:
            self.characters[output.language] += len(output.text)
        segment = {
            "id": len(self.segments),
            "seek": window.start * FRAMES_PER_SECOND // RATE,
            "start": round(window.speech[0].start / RATE, 2),
            "end": round(window.speech[-1].end / RATE, 2),
            "text": output.text,
            "tokens": output.tokens,
            "temperature": temperature,
        }
        self.segments.append(segment)


def _needs_space(before: str, after: str, language: str | None) -> bool:
    """Tells whether a space separates two windows. In any language it does between Latin words or numbers."""
    return language not in UNSPACED_LANGUAGES or (before + after).isascii()
