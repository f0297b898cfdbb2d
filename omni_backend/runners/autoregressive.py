"""What every stage that writes text shares: sampling, stopping, log probabilities, and going on after a restart."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from omni_backend.config.params import TextParams
from omni_backend.errors import Code, RequestError, invalid
from omni_backend.executor.result import Result
from omni_backend.messages import Add, Logprob, TextOutput
from omni_backend.sampling.logprobs import PromptScores
from omni_backend.sampling.sampler import Choice, GrammarMatcher, SamplingState
from omni_backend.text.answer_parser import AnswerParser, Parsed
from omni_backend.text.clauses import Clauses
from omni_backend.text.control_tokens import ControlTokens
from omni_backend.text.detokenizer import Detokenizer
from omni_backend.text.vocabulary import Vocabulary

UNSTREAMED_SECONDS = 0.2  # between the outputs of a request that nobody reads along with


@dataclass
class GenerationState(SamplingState):
    detokenizer: Detokenizer
    streams: bool  # the next stage wants its chunks
    patience: float  # for how long its tokens may wait to be sent
    parser: AnswerParser | None = None
    clauses: Clauses | None = None  # for a voice that takes text
    family: Any = None
    prompt_scores: PromptScores | None = None  # until they are sent
    unspoken: list[tuple[int, str]] = field(default_factory=list)  # tokens and their text, not yet in any chunk
    finish_reason: str | None = None
    unsent: list[str] = field(default_factory=list)  # the text of each of its last tokens
    unsent_parts: list[Parsed] = field(default_factory=list)
    unsent_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    send_at: float = 0.0

    @property
    def tokens_left(self) -> int:
        return 0 if self.finish_reason else self.params.max_tokens - len(self.written)


class TextGenerator:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: Collection[int | None] = ()) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = ControlTokens(tokenizer)
        self.vocabulary = Vocabulary(tokenizer)
        self.size = vocabulary
        self.eos = frozenset(token for token in eos if token is not None and token < vocabulary)

    def detokenizer(self, params: TextParams, before: Sequence[int], marks: Sequence[str] = ()) -> Detokenizer:
        """It keeps the special tokens that stand in one of the marks, or in a stop string."""
        words = self.vocabulary
        decode = words.decoder([*marks, *params.stop]) if params.skip_special_tokens else words.whole_text
        return Detokenizer(decode, before, params.stop, params.include_stop_str_in_output)

    def begin(
        self,
        add: Add,
        params: TextParams,
        prompt: Sequence[int],
        longest: int,
        ends: Collection[int] = (),
        *,
        detokenizer: Detokenizer | None = None,
        parser: AnswerParser | None = None,
        guide: GrammarMatcher | None = None,
    ) -> GenerationState:
        """`longest` is the stage's max_model_len. `ends` take the place of the model's own."""
        if params.fit_max_tokens:
            params = replace(params, max_tokens=max(min(params.max_tokens, longest - len(prompt)), 1))
        logprobs = 0 if params.logprobs is None and "cumulative_logprob" in add.query.returns else params.logprobs
        task = GenerationState(
            params,
            (add.query.seed, add.index),
            prompt,
            [],
            detokenizer or self.detokenizer(params, prompt),
            add.streams,
            0.0 if add.query.stream or add.streams else UNSTREAMED_SECONDS,
            parser,
            ends={*(ends or self.eos), *params.stop_token_ids},
            logprobs=logprobs,
            guide=guide,
        )
        for token in add.delivered:
            self._write(task, token)
        task.unsent_parts = []
        if guide and not task.finish_reason:
            guide.expect(task.written)
        return task

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[Any]:
        """What the next stage gets of these tokens and their texts."""
        return ()

    def advance(self, task: GenerationState, output: Choice | Future[bytes] | None) -> Result:
        if output is None:
            return Result(done=True)
        if isinstance(output, Future):  # its mask, which the step did not have
            if output.done():
                output.result()  # raises if the grammar could not be followed
            return Result(waits_for=output)
        token, scores = output
        payload = None
        if task.finish_reason is None:  # else the text is all delivered, and only its audio is not
            if token < 0:
                raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
            task.unsent.append(self._write(task, token))
            if task.guide and not task.finish_reason:
                task.guide.expect(task.written)
            if scores:
                task.unsent_logprobs.append(self.vocabulary.logprobs(scores))
            if (now := time.monotonic()) >= task.send_at or task.finish_reason:
                payload = self._unsent(task)
                task.send_at = now + task.patience
        result = Result(token, task.finish_reason is not None, payload)
        if task.streams:
            result.chunks = self.chunks(task, task.unspoken)
            task.unspoken = []
        return result

    def encode(self, text: str, **options: bool) -> list[int]:
        tokens = self.control_tokens.encode(text, **options)
        if max(tokens, default=0) >= self.size:
            raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
        return tokens

    def _write(self, task: GenerationState, token: int) -> str:
        """Takes in a token, and returns the text that the client gets for it."""
        task.written.append(token)
        params = task.params
        ended = token in task.ends and self._ends_here(task, token)
        full = len(task.written) >= params.max_tokens
        may_stop = len(task.written) > params.min_tokens
        shown = None if ended and not params.include_stop_str_in_output else token
        text = task.detokenizer.push(shown, ended or full, may_stop)
        if ended or task.detokenizer.stopped:
            task.finish_reason = "stop"
        elif full:
            task.finish_reason = "length"
        spoken = text
        if parser := task.parser:
            if len(task.written) == 1:
                parser.note_first_token(token)
            parts = parser.push(text, task.finish_reason is not None, may_stop)
            task.finish_reason = parser.finish_reason(task.finish_reason)
            if parser.separates:
                task.unsent_parts.append(parts)
            text = parts.shown
            spoken = parts.text
        if task.streams:
            task.unspoken.append((token, spoken))
        return text

    def _ends_here(self, task: GenerationState, token: int) -> bool:
        """Tells whether one of the task's `ends` does end it. An ordinary token stops only text, as a string does."""
        if token not in task.params.stop_token_ids:
            return not task.params.ignore_eos
        return task.parser is None or task.parser.in_text or token in self.eos or token in self.vocabulary.added

    def _unsent(self, task: GenerationState) -> TextOutput:
        tokens = task.written[-len(task.unsent) :]
        text = "".join(task.unsent)
        logprobs = task.unsent_logprobs
        output = TextOutput(tokens, text, len(task.prompt), task.finish_reason, logprobs or None)
        task.unsent = []
        task.unsent_logprobs = []
        if parts := task.unsent_parts:
            calls = tuple(delta for each in parts for delta in each.calls)
            output = replace(output, reasoning="".join(p.reasoning for p in parts), calls=calls)
            task.unsent_parts = []
        if scores := task.prompt_scores:
            found = [None, *map(self.vocabulary.logprobs, scores.read())]  # nothing predicts the first token
            output = replace(output, prompt_logprobs=found)
            task.prompt_scores = None
        return output
