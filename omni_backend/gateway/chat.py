"""/v1/chat/completions, for pipelines that write, speak or draw."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, model_validator
from starlette.responses import Response

from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.errors import warn
from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceId, voice_name
from omni_backend.gateway.backend import Backend, Model, Task, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import ONLY_FUNCTIONS, Items, Json, Strict, hints, idle, refused
from omni_backend.gateway.generation import Tally, TextGenerationBody, chat_logprobs
from omni_backend.gateway.images import ImageGenerationBody, data_url
from omni_backend.gateway.large_bodies import LargeBodyRoute, parse_for
from omni_backend.gateway.messages import ChatMessage, File, chat_of, content_of, text_of
from omni_backend.gateway.spoken_answers import SpokenAnswer
from omni_backend.media.audio_encoder import Encoder, Format
from omni_client import Result

router = APIRouter(route_class=LargeBodyRoute)


class AudioOptions(Strict):
    voice: str | VoiceId | None = None
    format: Format | Literal["pcm16"] = "wav"


class Templating(BaseModel):
    """What the server knows by the same names."""

    tools: Annotated[Items[Json] | None, ONLY_FUNCTIONS] = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


TEMPLATE_FIELDS = {
    "documents": refused("put them in a message"),
    "chat_template": refused("this server runs no template that a request brings; see the setting chat_template"),
    "mm_processor_kwargs": refused("an image is read as the checkpoint's own settings say"),
    "media_io_kwargs": refused("a file is read in one way only"),
}


def with_effort(variables: Json | None, effort: str | None) -> Json | None:
    """The template's variables. As in vLLM, an effort of none turns a model's thinking off."""
    own: Json = {}
    if effort == "none":
        own["enable_thinking"] = False
    elif effort is not None:
        own["reasoning_effort"] = effort
    return own | (variables or {}) or None


class ChatBody(TextGenerationBody, ImageGenerationBody, Templating):
    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    modalities: Items[Literal["text", "audio", "image"]] | None = None
    audio: AudioOptions | None = None
    speed: float | None = None
    voice_temperature: float | None = None
    max_audio_tokens: int | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True

    UNUSED = {
        **hints("metadata", "prediction"),
        **TEMPLATE_FIELDS,
        **dict.fromkeys(("functions", "function_call"), refused("is OpenAI's former name; use tools and tool_choice")),
        "store": idle(wire.NO_STORE, False),
        "verbosity": idle("no model here has such a setting", "medium"),
        "moderation": idle("this server moderates nothing", "auto"),
        "web_search_options": refused("this server searches nothing"),
        "echo": refused("is not supported in a chat", False),
    }

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, fields: Any) -> Any:
        """vLLM-Omni takes an image's parameters inside an `extra_body`."""
        if isinstance(fields, dict) and isinstance(fields.get("extra_body"), dict):
            return {name: value for name, value in fields.items() if name != "extra_body"} | fields["extra_body"]
        return fields


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, triton: Triton, request: Request) -> Response:
    model = await _choose_model(body, triton)
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true")
    # The server refuses those that its kind of pipeline does not know.
    options = body.sampling() | body.image_parameters()
    options |= {name: getattr(body, name) for name in ("speed", "voice_temperature", "max_audio_tokens")}
    options |= {"voice": voice_name(body.audio.voice) if body.audio else None}
    options |= {"logprobs": body.top_logprobs or 0} if body.logprobs else {}
    options |= {} if body.max_completion_tokens is None else {"max_tokens": body.max_completion_tokens}
    tally = Tally("chatcmpl", body.model or model.pipeline)
    prompt: Any
    if model.kind == "image":
        prompt, images = await parse_for(request, _last_turn, body)
        options |= {"images": images, "place_images": True}
        if body.modalities != ["text"]:
            return await _draw(triton, model, prompt, body, options, tally)
    else:
        chat = await parse_for(request, chat_of, body.messages, model.kind)
        prompt = chat.messages
        options = ({} if "max_tokens" in options else UNLIMITED) | options | chat.files
        options |= body.parameters(Templating) | {"separate_reasoning": True}
        options["chat_template_kwargs"] = with_effort(body.chat_template_kwargs, body.reasoning_effort)
    options |= {} if model.kind == "text" else {"modalities": body.modalities}
    choices = _Choices(body, may_speak=model.kind == "speech" and body.modalities != ["text"])
    if body.stream:
        events = triton.events(model, prompt, "messages", **options)
        chunks = tally.chunks("chat.completion.chunk", events, choices.deltas, body.stream_options)
        return await wire.server_sent(chunks, done=True)
    tally.count(result := await triton.answer(model, prompt, "messages", **options))
    scores = {"prompt_logprobs": result.prompt_logprobs} if result.prompt_logprobs else {}
    return wire.as_json(tally.body("chat.completion", await choices.whole(result), usage=True) | scores)


async def _choose_model(body: ChatBody, triton: Backend) -> Model:
    wanted = body.modalities or ()
    if "image" in wanted:
        return await triton.choose(body.model, "image", tasks=[Task.ANSWER])
    if "audio" in wanted:
        return await triton.choose(body.model, "speech", tasks=[Task.ANSWER, Task.SPEAK])
    if any(message.has_recording for message in body.messages):
        return await triton.choose(body.model, "speech", "text", "image", tasks=[Task.ANSWER])
    return await triton.choose(body.model, "text", "speech", "image", tasks=[Task.ANSWER])


class _Choices:
    def __init__(self, body: ChatBody, may_speak: bool) -> None:
        self._body = body
        self._may_speak = may_speak
        self._spoken: dict[int, SpokenAnswer] = defaultdict(SpokenAnswer)
        kind = "pcm" if body.stream else "wav"
        if body.audio:
            kind = body.audio.format.removesuffix("16")
        self._encoders: dict[int, Encoder] = defaultdict(lambda: Encoder(kind))
        self._speaks = bool(body.audio) or "audio" in (body.modalities or ())
        self._begun: set[int] = set()

    async def whole(self, result: Result) -> list[Json]:
        choices = []
        for index, text in enumerate(result.texts):
            message: Json = {"role": "assistant", "content": text, **self._parts(result, index)}
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = text or None
            if audio := await self._audio(result, index, text):
                message["audio"] = audio | {"transcript": text}
            choices.append(self._choice(result, index, result.finish_reasons[index], message=message))
        return choices

    async def deltas(self, event: Result) -> list[Json]:
        """The reasons to finish come last, after the audio."""
        choices = []
        for index in range(self._body.n or 1):
            delta: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
            self._begun.add(index)
            delta |= (parts := self._parts(event, index))
            if event.texts and event.num_output_tokens[index] and (event.texts[index] or not parts):
                delta["content"] = event.texts[index]
            if audio := await self._audio(event, index, delta.get("content", "")):
                delta["audio"] = audio
            reason = event.finish_reasons[index] if event.stats is not None else None
            if delta or reason or event.transcript is not None:
                choices.append(self._choice(event, index, reason, delta=delta))
        return choices

    def _parts(self, event: Result, index: int) -> Json:
        thought = event.reasonings[index] if event.reasonings and self._body.include_reasoning else ""
        parts = {"reasoning_content": thought, "tool_calls": event.tool_calls and event.tool_calls[index]}
        return {name: part for name, part in parts.items() if part}

    async def _audio(self, event: Result, index: int, text: str) -> Json:
        """Returns what is new of a choice's audio. `text` is what is new of its transcript."""
        if not self._may_speak:
            return {}
        spoken = self._spoken[index]
        spoken.add(text)
        last = event.stats is not None
        has_audio = bool(event.audio_files) or (last and index in self._encoders)
        has_transcript = self._body.stream and self._speaks and bool(text)
        if not (has_audio or has_transcript):
            return {}
        audio: Json = {"id": spoken.id}
        if has_transcript:
            audio["transcript"] = text
        if has_audio:
            own = replace(event, audio_files=event.audio_files[index : index + 1])
            audio["data"] = wire.encoded(await asyncio.to_thread(self._encoders[index].push, own, last))
        if has_audio and last:
            audio["expires_at"] = spoken.expires_at
        return audio

    def _choice(self, event: Result, index: int, reason: str | None, **content: Json) -> Json:
        found = chat_logprobs(event, index, self._body.top_logprobs or 0)
        choice = {"index": index, **content, "logprobs": {"content": found} if found else None, "finish_reason": reason}
        if event.transcript is not None:
            choice["input_transcript"] = event.transcript
        return choice


def _last_turn(body: ChatBody) -> tuple[str, list[bytes]]:
    for name in ("tools", "chat_template_kwargs", "reasoning_effort"):
        if getattr(body, name):
            warn(name, "has no effect on a model that draws")
    if body.tool_choice not in (None, "auto", "none"):
        raise bad("tool_choice", "a model that draws calls no tools")
    contents = [content_of(at, message) for at, message in enumerate(body.messages)]
    if any(isinstance(each, File) and each.kind == "audio" for content in contents for each in content):
        raise bad("messages", "this model hears no audio")
    asked = [content for content, message in zip(contents, body.messages, strict=True) if message.role == "user"]
    if not asked:
        raise bad("messages", "must have one from the user, which is the prompt")
    return text_of(asked[-1]), [each.content for each in asked[-1] if isinstance(each, File)]


async def _draw(triton: Backend, model: Model, prompt: str, body: ChatBody, options: Json, tally: Tally) -> Response:
    """As vLLM-Omni answers: the content is a list of images."""
    if body.logprobs:
        raise bad("logprobs", "an image has none")
    if (body.think or body.recaption) and (body.n or 1) > 1:
        raise bad("n", "an answer has room for one thought; use /v1/images/generations")

    def choice(result: Result) -> Json:
        urls = [data_url(file, body.output_format) for file in result.image_files]
        message: Json = {"role": "assistant"} | ({"reasoning_content": result.text} if result.texts else {})
        message |= {"content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]} if urls else {}
        reason = "stop" if urls else None
        return {"index": 0, "delta" if body.stream else "message": message, "logprobs": None, "finish_reason": reason}

    async def chunks() -> AsyncGenerator[Json | None, None]:
        async with aclosing(triton.events(model, prompt, "messages", **options)) as events:
            async for event in events:
                tally.count(event)
                usage = bool(event.image_files) and body.stream_options.include_usage
                yield None if event.progress else tally.body("chat.completion.chunk", [choice(event)], usage)

    if body.stream:
        return await wire.server_sent(chunks(), done=True)
    tally.count(result := await triton.answer(model, prompt, "messages", **options))
    return wire.as_json(tally.body("chat.completion", [choice(result)], usage=True))
