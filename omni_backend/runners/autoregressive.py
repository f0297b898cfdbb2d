"""Turns a request's sampled tokens into its output: text, stopping, log probabilities and parsed parts."""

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

UNSTREAMED_SECONDS = 0.2  # a request that does not stream sends its new tokens from the worker at this interval


@dataclass(kw_only=True)
class GenerationState(SamplingState):
    """Holds what one request has generated, and the part of it that has not been sent yet."""

    detokenizer: Detokenizer
    streams: bool  # the next stage takes its text in chunks
    send_interval: float  # for how many seconds its tokens may wait to be sent
    parser: AnswerParser | None = None
    clauses: Clauses | None = None  # cuts its text into chunks for a stage that synthesizes speech
    family: Any = None  # the model family's own state for the request
    finish_reason: str | None = None
    unchunked: list[tuple[int, str]] = field(default_factory=list)  # tokens and their text, not yet in any chunk

    # What its next output will hold.
    unsent_texts: list[str] = field(default_factory=list)  # the text of each token that has not been sent yet
    unsent_parts: list[Parsed] = field(default_factory=list)
    unsent_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_scores: PromptScores | None = None
    send_at: float = 0.0  # the `time.monotonic()` from which the next output may be sent

    @property
    def tokens_left(self) -> int:
        return 0 if self.finish_reason else self.params.max_tokens - len(self.written)


class TextGenerator:
    """Begins and advances the generation of each request, for every stage that generates text."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos: Collection[int | None] = ()) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = ControlTokens(tokenizer)
        self.vocabulary = Vocabulary(tokenizer)
        self.size = vocab_size  # the model's, which may differ from the tokenizer's
        self.eos = frozenset(token for token in eos if token is not None and token < vocab_size)

    def detokenizer(self, params: TextParams, before: Sequence[int], marks: Sequence[str] = ()) -> Detokenizer:
        """Makes a detokenizer for the tokens that follow the tokens `before`.

        `marks` are strings that a parser looks for, such as the tags of a tool call. A special token that occurs in one
        of them, or in a stop string, is kept even with `skip_special_tokens`.
        """
        if params.skip_special_tokens:
            decode = self.vocabulary.decoder([*marks, *params.stop])
        else:
            decode = self.vocabulary.whole_text
        return Detokenizer(decode, before, params.stop, params.include_stop_str_in_output)

    def begin(
        self,
        add: Add,
        params: TextParams,
        prompt: Sequence[int],
        max_model_len: int,
        stop_tokens: Collection[int] = (),
        *,
        detokenizer: Detokenizer | None = None,
        parser: AnswerParser | None = None,
        guide: GrammarMatcher | None = None,
    ) -> GenerationState:
        """Makes a request's generation state.

        A request that is retried after a restart continues after the tokens in `add.delivered`, which the client
        already has. `stop_tokens`, if given, replace the model's EOS tokens. `guide` enforces a structured output.
        """
        if params.fit_max_tokens:
            room = max(max_model_len - len(prompt), 1)
            params = replace(params, max_tokens=min(params.max_tokens, room))
        logprobs = params.logprobs
        if logprobs is None and "cumulative_logprob" in add.query.returns:
            logprobs = 0  # only the sampled token's
        end_tokens = stop_tokens or self.eos
        task = GenerationState(
            params=params,
            stream=(add.query.seed, add.index),
            prompt=prompt,
            written=[],
            ends={*end_tokens, *params.stop_token_ids},
            logprobs=logprobs,
            guide=guide,
            detokenizer=detokenizer or self.detokenizer(params, prompt),
            streams=add.streams,
            send_interval=0.0 if add.query.stream or add.streams else UNSTREAMED_SECONDS,
            parser=parser,
        )
        for token in add.delivered:
            self._append(task, token)
        task.unsent_parts = []  # the client already has the parts of the delivered tokens
        if guide and not task.finish_reason:
            guide.expect(task.written)
        return task

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[Any]:
        """Returns the chunks to stream to the next stage. `fresh` has each new token with its text."""
        return ()

    def advance(self, task: GenerationState, output: Choice | Future[bytes] | None) -> Result:
        """Appends a request's sampled token, and returns the step's result.

        `output` is a future if the grammar's token mask was not ready in time. The request then waits for the mask, and
        repeats the step.
        """
        if output is None:
            return Result(done=True)
        if isinstance(output, Future):
            if output.done():
                output.result()  # raises if the grammar could not be followed
            return Result(waits_for=output)
        token, scores = output
        text_output = None
        if task.finish_reason is None:  # a retried request may have finished its text, and lack only its audio
            if token < 0:
                raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
            task.unsent_texts.append(self._append(task, token))
            if task.guide and not task.finish_reason:
                task.guide.expect(task.written)
            if scores:
                task.unsent_logprobs.append(self.vocabulary.logprobs(scores))
            now = time.monotonic()
            if now >= task.send_at or task.finish_reason:
                text_output = self._take_unsent(task)
                task.send_at = now + task.send_interval
        result = Result(token, task.finish_reason is not None, text_output)
        if task.streams:
            result.chunks = self.chunks(task, task.unchunked)
            task.unchunked = []
        return result

    def encode(self, text: str, **options: bool) -> list[int]:
        tokens = self.control_tokens.encode(text, **options)
        if max(tokens, default=0) >= self.size:
            raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
        return tokens

    def _append(self, task: GenerationState, token: int) -> str:
        """Adds a token to the generation, and returns the text that the client gets for it."""
        task.written.append(token)
        params = task.params
        is_end = token in task.ends and self._ends_generation(task, token)
        at_max_tokens = len(task.written) >= params.max_tokens
        may_stop = len(task.written) > params.min_tokens
        shown_token = None if is_end and not params.include_stop_str_in_output else token
        text = task.detokenizer.push(shown_token, is_end or at_max_tokens, may_stop)
        if is_end or task.detokenizer.stopped:
            task.finish_reason = "stop"
        elif at_max_tokens:
            task.finish_reason = "length"
        chunk_text = text
        parser = task.parser
        if parser:
            if len(task.written) == 1:
                parser.note_first_token(token)
            parts = parser.push(text, task.finish_reason is not None, may_stop)
            task.finish_reason = parser.finish_reason(task.finish_reason)
            if parser.separates:
                task.unsent_parts.append(parts)
            text = parts.shown
            chunk_text = parts.text
        if task.streams:
            task.unchunked.append((token, chunk_text))
        return text

    def _ends_generation(self, task: GenerationState, token: int) -> bool:
        """Tells whether a stop token, which is one of `task.ends`, ends the generation at this point.

        An ordinary token in `stop_token_ids` is treated like a stop string: it has no effect inside reasoning or a tool
        call.
        """
        if token not in task.params.stop_token_ids:
            return not task.params.ignore_eos
        is_special = token in self.eos or token in self.vocabulary.added
        return is_special or task.parser is None or task.parser.in_text

    def _take_unsent(self, task: GenerationState) -> TextOutput:
        tokens = task.written[-len(task.unsent_texts) :]
        text = "".join(task.unsent_texts)
        output = TextOutput(tokens, text, len(task.prompt), task.finish_reason, task.unsent_logprobs or None)
        task.unsent_texts = []
        task.unsent_logprobs = []
        if task.unsent_parts:
            reasoning = "".join(part.reasoning for part in task.unsent_parts)
            calls = tuple(delta for part in task.unsent_parts for delta in part.calls)
            output = replace(output, reasoning=reasoning, calls=calls)
            task.unsent_parts = []
        if task.prompt_scores:
            predicted = map(self.vocabulary.logprobs, task.prompt_scores.read())
            output = replace(output, prompt_logprobs=[None, *predicted])  # nothing predicts the first token
            task.prompt_scores = None
        return output
