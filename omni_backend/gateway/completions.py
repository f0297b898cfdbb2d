"""/v1/completions, and what it shares with the chat route."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Events, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.middleware import CALL
from omni_client import Result

router = APIRouter()
Json = dict[str, Any]


class Sampling(BaseModel):
    """What the server knows by the same names."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: str | wire.Items[str] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None


class StreamOptions(wire.Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class TextGenerationBody(wire.Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(TextGenerationBody):
    prompt: str | tuple[str]
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class Tally:
    """One answer's heading and usage."""

    def __init__(self, prefix: str, model: str) -> None:
        self.id = f"{prefix}-{CALL.get({}).get('request_id', '')}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._read = self._written = 0
        self._stats: Json | None = None

    def count(self, event: Result) -> None:
        self._read = event.num_input_tokens or self._read
        self._written += sum(event.num_output_tokens)
        self._stats = event.stats

    @property
    def usage(self) -> Json:
        usage: Json = {"prompt_tokens": self._read, "completion_tokens": self._written}
        usage["total_tokens"] = self._read + self._written
        if self._stats:
            cached = max(stage["cached_tokens"] for stage in self._stats["stages"].values())
            usage["prompt_tokens_details"] = {"cached_tokens": min(cached, self._read)}
        return usage

    def body(self, kind: str, choices: list[Json], usage: bool) -> Json:
        body = {**self._head, "object": kind, "choices": choices}
        return body | ({"usage": self.usage} if usage else {}) | ({"stats": self._stats} if self._stats else {})

    async def chunks(
        self, kind: str, events: Events, choices: Callable[[Result], Awaitable[list[Json]]], options: StreamOptions
    ) -> AsyncGenerator[Json, None]:
        async with aclosing(events):
            async for event in events:
                self.count(event)
                for choice in await choices(event):
                    yield self.body(kind, [choice], options.continuous_usage_stats)
        if options.include_usage:
            yield self.body(kind, [], usage=True)


def tokens_of(event: Result, index: int, top: int) -> Iterator[tuple[Json, list[Json]]]:
    """Each new token, with the `top` likeliest in its place."""
    for entry in (event.logprobs[index] or ()) if event.logprobs else ():
        tokens = list(entry.values())  # the chosen one is first
        yield tokens[0], sorted(tokens, key=lambda token: token["rank"])[:top]


@router.post("/v1/completions")
async def completions(body: CompletionBody, triton: Triton) -> Response:
    model, _ = await triton.choose(body.model, "text")
    if body.echo and body.logprobs is not None:
        raise bad("echo", "the prompt's own log probabilities are not computed")
    prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
    tally, options = Tally("cmpl", body.model or model), {"logprobs": body.logprobs, **body.parameters(Sampling)}
    offsets: dict[int, int] = {}

    def logprobs(event: Result, index: int) -> Json:
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, likeliest in tokens_of(event, index, body.logprobs or 0):
            found["tokens"].append(token["decoded_token"])
            found["token_logprobs"].append(token["logprob"])
            found["top_logprobs"].append({each["decoded_token"]: each["logprob"] for each in (*likeliest, token)})
            found["text_offset"].append(offsets[index])
            offsets[index] += len(token["decoded_token"])
        return found

    async def choices(event: Result) -> list[Json]:
        found = []
        for index, text in enumerate(event.texts):
            if event.num_output_tokens[index]:
                text = prompt + text if body.echo and index not in offsets else text
                offsets.setdefault(index, len(prompt))
                details = None if body.logprobs is None else logprobs(event, index)
                found.append(
                    {"index": index, "text": text, "logprobs": details, "finish_reason": event.finish_reasons[index]}
                )
        return found

    if body.stream:
        events = triton.events(model, prompt, "prompt", **options)
        return await wire.server_sent(tally.chunks("text_completion", events, choices, body.stream_options), done=True)
    tally.count(result := await triton.answer(model, prompt, "prompt", **options))
    return wire.as_json(tally.body("text_completion", await choices(result), usage=True))
