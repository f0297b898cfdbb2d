"""What every stage that writes text shares: sampling, stopping, log probabilities, and going on after a restart."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from msgspec.structs import replace
from torch import Tensor

from omni_backend.attention.batch import BatchPlan
from omni_backend.config.params import TextParams
from omni_backend.errors import Code, RequestError, invalid, shown
from omni_backend.messages import Add, Logprob, TextOutput
from omni_backend.ops.device import upload
from omni_backend.runners.detokenizer import Detokenizer
from omni_backend.scheduler.plan import ScheduledRow
from omni_backend.worker.result import Result
from omni_backend.worker.sampler import Choice, Latest, SamplingState, Scores

UNSTREAMED_SECONDS = 0.2  # between the outputs of a request that nobody reads along with


@dataclass
class GenerationState(SamplingState):
    detokenizer: Detokenizer
    streams: bool  # the next stage wants its chunks
    patience: float  # for how long its tokens may wait to be sent
    family: Any = None
    unspoken: list[tuple[int, str]] = field(default_factory=list)  # tokens and their text, not yet in any chunk
    finish_reason: str | None = None
    unsent: list[str] = field(default_factory=list)  # the text of each of its last tokens
    unsent_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    send_at: float = 0.0

    @property
    def tokens_left(self) -> int:
        return 0 if self.finish_reason else self.params.max_tokens - len(self.written)


class TextGenerator:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: Collection[int | None] = ()) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos = frozenset(token for token in eos if token is not None and token < vocabulary)
        self._decode: Callable[[list[int], bool], str] = tokenizer.backend_tokenizer.decode  # True: no special tokens
        self._text_of_one = cache(lambda token: self._decode([token], True))
        self._name: Callable[[int], str] = cache(lambda token: tokenizer.decode([token]))

    def begin(
        self, add: Add, params: TextParams, prompt: Sequence[int], longest: int, ends: Collection[int] = ()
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
            Detokenizer(self._text, prompt, params.stop),
            add.streams,
            0.0 if add.query.stream or add.streams else UNSTREAMED_SECONDS,
            ends=ends or self._eos,
            logprobs=logprobs,
        )
        for token in add.delivered:
            self._write(task, token)
        return task

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[Any]:
        """What the next stage gets of these tokens and their texts."""
        return ()

    def advance(self, task: GenerationState, output: Choice | None) -> Result:
        if output is None:
            return Result(done=True)
        token, scores = output
        payload = None
        if task.finish_reason is None:  # else the text is all delivered, and only its audio is not
            if token < 0:
                raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
            task.unsent.append(self._write(task, token))
            if scores:
                task.unsent_logprobs.append(self._logprobs(scores))
            if (now := time.monotonic()) >= task.send_at or task.finish_reason:
                tokens, text, logprobs = task.written[-len(task.unsent) :], "".join(task.unsent), task.unsent_logprobs
                payload = TextOutput(tokens, text, len(task.prompt), task.finish_reason, logprobs or None)
                task.unsent, task.unsent_logprobs, task.send_at = [], [], now + task.patience
        result = Result(token, task.finish_reason is not None, payload)
        if task.streams:
            result.chunks, task.unspoken = self.chunks(task, task.unspoken), []
        return result

    def chat(self, messages: list[dict[str, str]]) -> str:
        if not self.tokenizer.chat_template:
            raise invalid("messages", "this model has no chat template; use text_input")
        try:
            return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise invalid("messages", f"the model's chat template refuses them: {shown(str(error))}") from None

    def encode(self, text: str, **options: bool) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, verbose=False, **options)
        if max(tokens, default=0) >= self._vocabulary:
            raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
        return tokens

    def _write(self, task: GenerationState, token: int) -> str:
        task.written.append(token)
        ended = token in task.ends and not task.params.ignore_eos
        full = len(task.written) >= task.params.max_tokens
        text = task.detokenizer.push(
            None if ended else token, ended or full, len(task.written) > task.params.min_tokens
        )
        task.finish_reason = "stop" if ended or task.detokenizer.stopped else "length" if full else None
        if task.streams:
            task.unspoken.append((token, text))
        return text

    def _text(self, tokens: list[int]) -> str:
        return self._text_of_one(tokens[0]) if len(tokens) == 1 else self._decode(tokens, True)

    def _logprobs(self, scores: Scores) -> dict[int, Logprob]:
        return {token: Logprob(logprob, rank, self._name(token)) for token, logprob, rank in scores}


def input_tokens(rows: Sequence[ScheduledRow], plan: BatchPlan, latest: Latest | None, device: torch.device) -> Tensor:
    """Of a step in which each request has one row."""
    tokens = upload(np.fromiter(chain.from_iterable([row.tokens for row in rows]), np.int64), device)
    return tokens.index_copy(0, upload(plan.first_tokens[latest.requests], device), latest.tokens) if latest else tokens
