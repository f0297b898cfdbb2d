"""Follows one window from its first token, through its attempts, to the times of its tokens."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_backend.config.params import TextParams
from omni_backend.errors import Code, RequestError
from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.alignment import first_frames
from omni_backend.models.whisper.attempts import MAX_NO_SPEECH_PROB, Attempt, choose, is_repetitive, temperature_after
from omni_backend.models.whisper.segments import TICK
from omni_backend.models.whisper.vocabulary import ENGLISH, WhisperVocabulary
from omni_backend.runners.transcription.windows import Window
from omni_backend.sampling.sampler import SamplingState

TOP_K = 50  # when sampling, as in transformers' `generate`
# Repetitive text with more tokens than this is a loop. Fast English has about 6 tokens a second.
LOOP_TOKENS = 16
LOOP_TOKENS_PER_SECOND = 8


class DecodingOptions(NamedTuple):
    """Holds what a request asks of each of its windows."""

    translate: bool = False
    prompt: tuple[int, ...] = ()
    timestamps: str | None = None  # the granularity that the client asked for
    temperature: float = 0.0  # of the first attempt
    seed: int = 0
    max_positions: int = 0  # the most tokens in a window's sequence, with the prompt


class AtStart(NamedTuple):
    """Holds what Whisper predicts after the start token."""

    no_speech_prob: float
    language: str


class Sampled(NamedTuple):
    token: int  # -1 if the logits are not finite
    logprob: float
    at_start: AtStart | None  # only in an attempt's first step


WindowOutput = Sampled | NDArray[np.float32]  # the array has the alignment scores


class WindowState:
    """Says which tokens a window's next step computes, and takes in that step's output.

    All attempts read the same keys and values of the encoder, and write their own tokens over the last attempt's.
    """

    def __init__(
        self, window: Window, language: str | None, options: DecodingOptions, vocabulary: WhisperVocabulary
    ) -> None:
        """Without a `language`, the first step detects it."""
        self.window = window
        # The step that detects the language takes it for English. If that is right, the step need not be repeated.
        self.language = language or ENGLISH
        self.chosen: Attempt | None = None
        self._detects_language = language is None
        self._options = options
        self._vocabulary = vocabulary
        self._attempts: list[Attempt] = []
        self._loop_tokens = LOOP_TOKENS + LOOP_TOKENS_PER_SECOND * window.speech_after(0) / RATE
        self._begin_attempt()

    @property
    def is_aligning(self) -> bool:
        """Tells whether the next step computes the chosen attempt again, to find its tokens' times."""
        chosen = self.chosen
        if chosen is None or self._options.timestamps != "word":
            return False
        return bool(chosen.tokens) and not (chosen.silent or chosen.times)

    @property
    def finished(self) -> bool:
        return self.chosen is not None and not self.is_aligning

    @property
    def hears_speech(self) -> bool:
        """Tells whether its language is known, and whatever it generates from here on, it will not count as silent."""
        return bool(self._logprobs) and self._no_speech_prob <= MAX_NO_SPEECH_PROB

    @property
    def start_index(self) -> int | None:
        """Returns where the start token is among the next step's tokens, if that step begins an attempt."""
        return None if self.sampling.written else self.prefix.index(self._vocabulary.start_token)

    def next_tokens(self) -> tuple[int, tuple[int, ...]]:
        """Returns the position at which the next step starts, and its tokens."""
        if self.chosen:
            return 0, (*self.prefix, *self.chosen.tokens)
        generated = self.sampling.written
        if not generated:
            return 0, self.prefix
        return len(self.prefix) + len(generated) - 1, (generated[-1],)

    def advance(self, output: WindowOutput) -> None:
        if isinstance(output, Sampled):
            self._take_token(output)
            return
        assert self.chosen is not None
        # The step in which a token is the input predicts the next one, so it attends to where the token ends.
        ends = [frame * TICK / RATE for frame in first_frames(output)]
        self.chosen = replace(self.chosen, times=[0.0, *ends])

    def _begin_attempt(self) -> None:
        options = self._options
        prompt = () if self._detects_language else options.prompt  # a prompt would sway the language
        self.prefix = (*prompt, *self._vocabulary.task(self.language, options.translate))
        params = TextParams(temperature=temperature_after(options.temperature, len(self._attempts)), top_k=TOP_K)
        stream = (options.seed, self.window.start, len(self._attempts))
        self.sampling = SamplingState(params, stream, prompt=(), written=[])
        self._logprobs: list[float] = []
        self._no_speech_prob = 0.0

    def _take_token(self, sampled: Sampled) -> None:
        if sampled.token < 0:
            raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
        if sampled.at_start:
            if self._detects_language and not self._accept_language(sampled.at_start.language):
                return
            self._no_speech_prob = sampled.at_start.no_speech_prob
        self._logprobs.append(sampled.logprob)
        if sampled.token == self._vocabulary.end_token:
            self._end_attempt(ended=True)
            return
        generated = self.sampling.written
        generated.append(sampled.token)
        loops = len(generated) > self._loop_tokens and is_repetitive(self._vocabulary.text_of(generated))
        if loops or len(self.prefix) + len(generated) >= self._options.max_positions:
            self._end_attempt(ended=False)

    def _accept_language(self, language: str) -> bool:
        """Takes the detected language. Returns False if the step that detected it had another prefix than it needs."""
        computed_prefix = self.prefix
        self.language = language
        self._detects_language = False
        self._begin_attempt()
        return self.prefix == computed_prefix

    def _end_attempt(self, ended: bool) -> None:
        tokens = self.sampling.written
        attempt = Attempt(
            temperature=self.sampling.params.temperature,
            text=self._vocabulary.text_of(tokens).strip(),
            tokens=tokens,
            logprobs=self._logprobs,
            no_speech_prob=self._no_speech_prob,
            ended=ended,
        )
        self._attempts.append(attempt)
        self.chosen = choose(self._attempts, self.window.seconds)
        if self.chosen is None:
            self._begin_attempt()
