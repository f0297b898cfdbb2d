"""Holds one recording's progress: its next window, the attempts at that window, and the transcript so far."""

from statistics import fmean
from typing import Any

from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.attempts import Attempt, choose, compression_ratio, temperature_after
from omni_backend.models.whisper.decoding import DecodingOptions, WindowDecoder
from omni_backend.models.whisper.segments import Segment, seconds_of, segments_of, words_of
from omni_backend.models.whisper.windows import Span, Window, WindowReader

# A word or two do not identify the language. So it is detected again in each window that has more speech than the
# last, until a window has this many samples of speech.
LANGUAGE_SPEECH = 5 * RATE
SEED_RANGE = 2**64


class Recording:
    def __init__(self, reader: WindowReader, options: DecodingOptions, decoder: WindowDecoder) -> None:
        self.reader = reader
        self.language = options.language
        self.tokens: list[int] = []
        self.segments: list[dict[str, Any]] = []
        self.words: list[dict[str, Any]] = []
        self._options = options
        self._decoder = decoder
        self._attempts: list[Attempt] = []  # the attempts at the current window
        # Counts the samples of speech in the window that the language was detected from.
        self._language_speech = LANGUAGE_SPEECH if options.language else 0

    def options_for(self, window: Window) -> DecodingOptions:
        """Returns the options of the next attempt at the window."""
        temperature = temperature_after(self._options.temperature, len(self._attempts))
        seed = (self._options.seed + len(self._attempts)) % SEED_RANGE
        return self._options._replace(
            language=None if self._should_detect_language(window) else self.language,
            temperature=temperature,
            seed=seed if temperature else 0,
        )

    def advance(self, window: Window, attempt: Attempt | None) -> None:
        """Records an attempt at the window, and moves on unless the window needs another attempt.

        `attempt` is None for a window without speech.
        """
        if attempt is None:
            self.reader.advance(window.end)
            return
        self._attempts.append(attempt)
        chosen = choose(self._attempts, window.seconds)
        if chosen is None:
            return
        self._attempts = []
        if chosen.silent:
            self.reader.advance(window.end)
            return
        if self._should_detect_language(window):
            self.language = chosen.language
            self._language_speech = window.speech_after(0)
        segments, position = segments_of(chosen.tokens, self._decoder.first_timestamp_token, window)
        for segment in segments:
            self._add_segment(segment, chosen, window)
        self.reader.advance(position)

    def _should_detect_language(self, window: Window) -> bool:
        return self._language_speech < min(window.speech_after(0), LANGUAGE_SPEECH)

    def _add_segment(self, segment: Segment, attempt: Attempt, window: Window) -> None:
        indices = [index for index in segment.indices if attempt.tokens[index] < self._decoder.end_token]
        tokens = [attempt.tokens[index] for index in indices]
        text = self._decoder.text_of(tokens)
        if not any(character.isalnum() for character in text):  # for a noise, Whisper may generate only dots
            return
        start, end = seconds_of(segment.span, window)
        self.tokens += tokens
        self.segments.append(
            {
                "id": len(self.segments),
                "seek": window.start // self._decoder.features.hop_length,
                "start": start,
                "end": end,
                "text": text,
                "tokens": tokens,
                "temperature": attempt.temperature,
                "avg_logprob": fmean(attempt.logprobs[index] for index in indices),
                "compression_ratio": compression_ratio(text),
                "no_speech_prob": attempt.no_speech_prob,
            }
        )
        if attempt.times:
            self._add_words(segment, attempt, window)

    def _add_words(self, segment: Segment, attempt: Attempt, window: Window) -> None:
        def position_of(index: int) -> int:
            return min(window.start + round(attempt.times[index] * RATE), segment.span.end)

        for word in words_of(attempt.tokens, segment.indices, self._decoder.text_of):
            text = self._decoder.text_of(attempt.tokens[word.start : word.stop])
            start, end = seconds_of(Span(position_of(word.start), position_of(word.stop)), window)
            self.words.append({"word": text.strip(), "start": start, "end": end})
