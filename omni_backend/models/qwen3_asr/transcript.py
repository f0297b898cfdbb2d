"""Joins the windows of one recording into its transcript."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from omni_backend.media.voice_activity import RATE
from omni_backend.models.qwen3_asr.output import OutputParser
from omni_backend.runners.transcription.windows import Window, WindowReader

UNSPACED_LANGUAGES = ("Chinese", "Cantonese", "Japanese", "Thai")  # no space is put between their windows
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

    def add_text(self, fresh: str, language: str | None) -> None:
        """Adds the next part of the current window's text."""
        if not fresh:
            return
        if self.text and not self._window_has_text and language not in UNSPACED_LANGUAGES:
            self.text += " "
        self.text += fresh
        self._window_has_text = True

    def finish_window(self, window: Window, output: OutputParser, temperature: float) -> None:
        self.add_text(output.finish(), output.language)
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
