"""Serves /v1/completions."""

import asyncio
import codecs
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Events, Model, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import FailFastList, Json, refused
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.generation import TextGenerationBody, UsageTracker, token_bytes, token_name, with_top_tokens
from omni_backend.gateway.large_bodies import LargeBodyRoute
from omni_client import Result

router = APIRouter(route_class=LargeBodyRoute)
MAX_PROMPTS = 2048
OUTPUTS_AT_ONCE = 64  # of one request's outputs, this many are in Triton at a time
Prompt = str | list[int]


class CompletionBody(TextGenerationBody):
    prompt: str | FailFastList[str] | FailFastList[int] | FailFastList[FailFastList[int]]
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None

    UNUSED = {
        "suffix": refused("no model here fills in a middle"),
        "prompt_embeds": refused("a prompt is text or token ids"),
    }

    @property
    def prompts(self) -> Sequence[Prompt]:
        given: Any = self.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one_prompt else given
        if len(prompts) > MAX_PROMPTS:
            raise bad("prompt", f"there are {len(prompts)}, and the limit is {MAX_PROMPTS}")
        return prompts


class _Completion:
    """Runs one prompt of a request, and turns its results into OpenAI's `choices`."""

    def __init__(self, triton: Backend, model: Model, body: CompletionBody, prompt_index: int, prompt: Prompt) -> None:
        self._triton = triton
        self._model = model
        self._body = body
        self._first_choice_index = prompt_index * (body.n or 1)
        self._text = prompt if isinstance(prompt, str) else ""
        self._token_ids = None if isinstance(prompt, str) else prompt
        self._echoes_logprobs = body.echo and body.logprobs is not None
        self._only_echoes = body.echo and body.max_tokens == 0
        self._echoed_text = self._text
        self._first_token = ""  # the text of the prompt's first token, which has no log probability
        self._prompt_logprobs: list[Any] | None = None
        self._offsets: dict[int, int] = {}  # the next `text_offset` of each output that has started
        self._finished: set[int] = set()  # the outputs whose finish reason has been sent
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}

    async def events(self, stream: bool) -> Events:
        options = self._body.sampling()
        options["logprobs"] = self._body.logprobs
        if self._echoes_logprobs:
            options["prompt_logprobs"] = self._body.logprobs
        if self._only_echoes:
            options["max_tokens"] = 1  # the fewest that Triton's model takes; the token is dropped below
        if self._body.echo and (self._token_ids or self._echoes_logprobs):
            await self._prepare_echo(options)
        if self._echoes_logprobs and (self._body.n or 1) > 1:
            stream = False  # only the first output has the prompt's log probabilities, and every choice needs them
        options["prompt_token_ids"] = self._token_ids
        options["stream"] = stream
        async with aclosing(self._triton.events(self._model, self._text, "prompt", **options)) as events:
            async for event in events:
                if self._only_echoes:
                    num_outputs = len(event.texts)
                    event = replace(event, texts=[""] * num_outputs, logprobs=[], num_output_tokens=[0] * num_outputs)
                yield event

    def choices(self, event: Result) -> list[Json]:
        if event.prompt_logprobs:
            self._prompt_logprobs = event.prompt_logprobs
        choices = []
        for index, text in enumerate(event.texts):
            outputs = outputs_field(event, index)
            reason = "length" if self._only_echoes else event.finish_reasons[index]
            if index in self._finished:  # Its further outputs come only when all of the `n` outputs have finished.
                reason = None
            if not (event.num_output_tokens[index] or text or outputs or reason):
                continue
            if reason:
                self._finished.add(index)
            is_first = index not in self._offsets
            if is_first:
                self._offsets[index] = 0 if self._echoes_logprobs else len(self._echoed_text)
                if self._body.echo:
                    text = self._echoed_text + text
            choice: Json = {
                "index": self._first_choice_index + index,
                "text": text,
                "logprobs": None if self._body.logprobs is None else self._logprobs(event, index, is_first),
                "finish_reason": reason,
                **outputs,
            }
            if self._body.prompt_logprobs is not None and event.prompt_logprobs:
                choice["prompt_logprobs"] = event.prompt_logprobs
            choices.append(choice)
        return choices

    async def _prepare_echo(self, options: Json) -> None:
        """Asks Triton for the text of the prompt as the model reads it, and of its first token."""
        tokenized = await self._tokenize(self._text, self._token_ids, options)
        if self._token_ids or self._body.truncate_prompt_tokens:
            self._echoed_text = tokenized["prompt"]
        first = await self._tokenize("", tokenized["tokens"][:1], {})
        self._first_token = first["prompt"]

    async def _tokenize(self, text: str, token_ids: list[int] | None, options: Json) -> Json:
        answer = await self._triton.answer(
            self._model,
            text,
            "prompt",
            prompt_token_ids=token_ids,
            tokenize=True,
            add_special_tokens=options.get("add_special_tokens"),
            truncate_prompt_tokens=options.get("truncate_prompt_tokens"),
            max_tokens=options.get("max_tokens"),
        )
        return answer.stats or {}

    def _logprobs(self, event: Result, index: int, is_first: bool) -> Json:
        """Returns a choice's `logprobs`. With `echo`, an output's first event also has the prompt's tokens."""
        top = self._body.logprobs or 0
        tokens: list[tuple[Json, list[Json] | None]] = []
        if is_first and self._echoes_logprobs and self._prompt_logprobs:
            first_token = {"decoded_token": self._first_token, "logprob": None}
            tokens.append((first_token, None))
            tokens += with_top_tokens(self._prompt_logprobs[1:], top)
        if event.logprobs:
            tokens += with_top_tokens(event.logprobs[index], top)

        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        decoder = self._decoders.setdefault(index, codecs.getincrementaldecoder("utf-8")("replace"))
        for token, likeliest in tokens:
            top_logprobs = None
            if likeliest is not None:
                top_logprobs = {token_name(each): each["logprob"] for each in (*likeliest, token)}
            logprobs["tokens"].append(token_name(token))
            logprobs["token_logprobs"].append(token["logprob"])
            logprobs["top_logprobs"].append(top_logprobs)
            logprobs["text_offset"].append(self._offsets[index])
            text = decoder.decode(token_bytes(token))
            # A first token that the tokenizer added, such as BOS, is not part of the echoed text.
            was_added = likeliest is None and not self._echoed_text.startswith(self._first_token)
            if not was_added:
                self._offsets[index] += len(text)
        return logprobs


@router.post("/v1/completions")
async def completions(body: CompletionBody, triton: Triton) -> Response:
    model = await triton.choose(body.model, "text")
    if body.best_of not in (None, 1, body.n):
        raise bad("best_of", "must equal n: every output that is made is given")
    runs = [_Completion(triton, model, body, index, prompt) for index, prompt in enumerate(body.prompts)]
    tracker = UsageTracker("cmpl", body.model or model.pipeline)
    if body.stream:
        return await _stream(runs, tracker, body)
    outputs_per_prompt = max(body.n or 1, 1)
    slots = asyncio.Semaphore(max(OUTPUTS_AT_ONCE // outputs_per_prompt, 1))

    async def complete(run: _Completion) -> Result:
        async with slots:
            (result,) = [event async for event in run.events(stream=False)]
        return result

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(complete(run)) for run in runs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    choices = []
    for run, task in zip(runs, tasks, strict=True):
        tracker.count(task.result())
        choices += run.choices(task.result())
    return wire.as_json(tracker.body("text_completion", choices, usage=True))


async def _stream(runs: Sequence[_Completion], tracker: UsageTracker, body: CompletionBody) -> Response:
    """Streams the completions of the prompts, one prompt after another."""
    current = runs[0]

    async def events() -> Events:
        nonlocal current
        for current in runs:
            async with aclosing(current.events(stream=True)) as results:
                async for event in results:
                    yield event

    async def choices(event: Result) -> list[Json]:
        return current.choices(event)

    chunks = tracker.chunks("text_completion", events(), choices, body.stream_options)
    return await wire.server_sent(chunks, done=True)
