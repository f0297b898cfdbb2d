"""Holds what the text generation routes share: their sampling fields, their usage, and their log probabilities."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Events
from omni_backend.gateway.context import CALL
from omni_backend.gateway.fields import FailFastList, Json, StrictModel, ignored, no_effect, refused
from omni_client import Result

# Every text generation route has these fields, and none implements them.
COMMON_FIELDS = {
    **ignored("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "mm_payload", "return_mm_kwargs"),
    **dict.fromkeys(
        ("kv_transfer_params", "ec_transfer_params"), refused("the pipeline transfers its KV cache itself")
    ),
    "spaces_between_special_tokens": no_effect("text is decoded as the tokenizer has it", True),
    "thinking_token_budget": refused("is not supported; the whole answer has one limit", -1),
}
_TOKEN_DETAIL_FIELDS = ("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text")


class Sampling(BaseModel):
    """Holds the sampling parameters. Triton's models know them by the same names, and check their ranges."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    UNUSED = ignored("include_obfuscation")


_GUIDED_DECODING = refused("is vLLM's former name; give it inside structured_outputs")


class TextGenerationBody(wire.Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    UNUSED = {
        **COMMON_FIELDS,
        **ignored("length_penalty", "guided_decoding_backend"),  # a length penalty applies only to beam search
        **ignored("stream_interval", "routed_experts_prompt_start"),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _GUIDED_DECODING),
        **dict.fromkeys(_TOKEN_DETAIL_FIELDS, refused("is not supported; use /tokenize", False)),
        "use_beam_search": refused("there is no beam search", False),
        "allowed_token_ids": refused("is not supported; use structured_outputs or logit_bias"),
        "bad_words": refused("is not supported; use logit_bias"),
        "logits_processors": refused("this server runs no code that a request names"),
        "logprob_token_ids": refused("is not supported; only the likeliest tokens have scores"),
        "truncation_side": refused("a prompt is cut only at its start", "left"),
        "repetition_detection": refused("is not supported"),
        "return_weight_versions": refused("weights have no versions here", False),
    }

    def sampling(self) -> Json:
        """Returns the sampling parameters without those that ask for nothing, which an image pipeline would refuse."""
        neutral_values: tuple[object, ...] = ([], {}, {"type": "text"})
        given = self.parameters(Sampling)
        return {name: value for name, value in given.items() if name == "outputs" or value not in neutral_values}


class UsageTracker:
    """Counts one response's tokens, and builds its body or its chunks, with their id and `usage`."""

    def __init__(self, prefix: str, model: str) -> None:
        request_id = CALL.get({}).get("request_id", "")
        self.id = f"{prefix}-{request_id}"
        self._header = {"id": self.id, "created": int(time.time()), "model": model}
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._current_prompt_tokens = 0  # the length of the prompt whose events are arriving
        self.stats: Json | None = None

    def count(self, event: Result) -> None:
        """Adds an event to the usage. With several prompts, all events of one must come before those of the next."""
        if event.num_input_tokens:
            self.prompt_tokens += event.num_input_tokens - self._current_prompt_tokens
            self._current_prompt_tokens = event.num_input_tokens
        self.stats = event.stats
        self.completion_tokens += sum(event.num_output_tokens)
        if event.stats:  # only a prompt's last event has them
            cached = max(stage["cached_tokens"] for stage in event.stats["stages"].values())
            self.cached_tokens += min(cached, self._current_prompt_tokens)
            self._current_prompt_tokens = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
        }
        if self.stats:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage

    def body(self, object_type: str, choices: list[Json], usage: bool) -> Json:
        body = {**self._header, "object": object_type, "choices": choices}
        if usage:
            body["usage"] = self.usage
        if self.stats:
            body["stats"] = self.stats
        return body

    async def chunks(
        self,
        object_type: str,
        events: Events,
        choices: Callable[[Result], Awaitable[list[Json]]],
        options: StreamOptions,
    ) -> AsyncGenerator[Json, None]:
        """Yields a chunk for each choice of each event, and then the usage if the client asked for it."""
        async with aclosing(events):
            async for event in events:
                self.count(event)
                for choice in await choices(event):
                    yield self.body(object_type, [choice], usage=options.continuous_usage_stats)
        if options.include_usage:
            yield self.body(object_type, [], usage=True)


def with_top_tokens(entries: Any, top: int) -> Iterator[tuple[Json, list[Json]]]:
    """Yields the sampled token at each position, with the `top` likeliest tokens at that position."""
    for entry in entries or ():
        tokens = list(entry.values())  # the sampled token is first
        by_rank = sorted(tokens, key=lambda token: token["rank"])
        yield tokens[0], by_rank[:top]


def token_bytes(token: Json) -> bytes:
    return bytes(token["bytes"]) if "bytes" in token else token["decoded_token"].encode()


def token_name(token: Json) -> str:
    """Returns a token's text. As at OpenAI, a token that holds part of a character is shown as escaped bytes."""
    if "bytes" not in token:
        return token["decoded_token"]
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token["bytes"])


def chat_logprobs(event: Result, index: int, top: int) -> list[Json]:
    """Returns the log probabilities of one output's new tokens, in the form of the chat route."""
    if not event.logprobs:
        return []
    content = []
    for token, likeliest in with_top_tokens(event.logprobs[index], top):
        entry = _chat_logprob(token)
        entry["top_logprobs"] = [_chat_logprob(each) for each in likeliest]
        content.append(entry)
    return content


def _chat_logprob(token: Json) -> Json:
    return {"token": token_name(token), "logprob": token["logprob"], "bytes": list(token_bytes(token))}
