"""Serves /v1/chat/completions, for text, speech and image pipelines."""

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
from omni_backend.gateway.fields import ONLY_FUNCTIONS, FailFastList, Json, StrictModel, ignored, no_effect, refused
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.generation import TextGenerationBody, UsageTracker, chat_logprobs
from omni_backend.gateway.images import ImageGenerationBody, data_url
from omni_backend.gateway.large_bodies import LargeBodyRoute, parse_for
from omni_backend.gateway.messages import ChatMessage, File, chat_of, content_of, text_of
from omni_backend.gateway.spoken_answers import SpokenAnswer
from omni_backend.media.audio_encoder import Encoder, Format
from omni_client import Result

router = APIRouter(route_class=LargeBodyRoute)


class AudioOptions(StrictModel):
    voice: str | VoiceId | None = None
    format: Format | Literal["pcm16"] = "wav"


class Templating(BaseModel):
    """Holds the chat template's parameters. Triton's models know them by the same names."""

    tools: Annotated[FailFastList[Json] | None, ONLY_FUNCTIONS] = None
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


def with_reasoning_effort(variables: Json | None, effort: str | None) -> Json | None:
    """Adds a reasoning effort to the chat template's variables. As in vLLM, "none" turns a model's thinking off."""
    merged: Json = {}
    if effort == "none":
        merged["enable_thinking"] = False
    elif effort is not None:
        merged["reasoning_effort"] = effort
    merged.update(variables or {})
    return merged or None


class ChatBody(TextGenerationBody, ImageGenerationBody, Templating):
    messages: FailFastList[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    modalities: FailFastList[Literal["text", "audio", "image"]] | None = None
    audio: AudioOptions | None = None
    speed: float | None = None
    voice_temperature: float | None = None
    max_audio_tokens: int | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True

    UNUSED = {
        **ignored("metadata", "prediction"),
        **TEMPLATE_FIELDS,
        **dict.fromkeys(("functions", "function_call"), refused("is OpenAI's former name; use tools and tool_choice")),
        "store": no_effect(wire.NO_STORE, False),
        "verbosity": no_effect("no model here has such a setting", "medium"),
        "moderation": no_effect("this server moderates nothing", "auto"),
        "web_search_options": refused("this server searches nothing"),
        "echo": refused("is not supported in a chat", False),
    }

    @model_validator(mode="before")
    @classmethod
    def _flatten_extra_body(cls, fields: Any) -> Any:
        """Moves the fields of `extra_body` to the top level. vLLM-Omni's clients put an image's parameters there."""
        if not (isinstance(fields, dict) and isinstance(fields.get("extra_body"), dict)):
            return fields
        top_level = {name: value for name, value in fields.items() if name != "extra_body"}
        return top_level | fields["extra_body"]


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, triton: Triton, request: Request) -> Response:
    model = await _choose_model(body, triton)
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true")
    options = _generation_options(body)
    tracker = UsageTracker("chatcmpl", body.model or model.pipeline)
    prompt: Any
    if model.kind == "image":
        prompt, files = await parse_for(request, _last_user_message, body, model)
        options["images"] = [file.content for file in files if file.kind == "image"]
        options["audio"] = [file.content for file in files if file.kind == "audio"]
        options["place_images"] = True
        if body.modalities != ["text"]:
            return await _generate_images(triton, model, prompt, body, options, tracker)
    else:
        chat = await parse_for(request, chat_of, body.messages, model)
        prompt = chat.messages
        if "max_tokens" not in options:
            options = UNLIMITED | options
        options |= chat.files
        options |= body.parameters(Templating)
        options["separate_reasoning"] = True
        options["chat_template_kwargs"] = with_reasoning_effort(body.chat_template_kwargs, body.reasoning_effort)
    if model.kind != "text":
        options["modalities"] = body.modalities

    choices = _ChoiceBuilder(body, may_have_audio=model.kind == "speech" and body.modalities != ["text"])
    if body.stream:
        events = triton.events(model, prompt, "messages", **options)
        chunks = tracker.chunks("chat.completion.chunk", events, choices.deltas, body.stream_options)
        return await wire.server_sent(chunks, done=True)
    result = await triton.answer(model, prompt, "messages", **options)
    tracker.count(result)
    completion = tracker.body("chat.completion", await choices.complete(result), usage=True)
    if result.prompt_logprobs:
        completion["prompt_logprobs"] = result.prompt_logprobs
    return wire.as_json(completion)


def _generation_options(body: ChatBody) -> Json:
    """Returns the parameters for every kind of pipeline. Triton's model refuses those that its kind does not have."""
    options = body.sampling() | body.image_parameters()
    options["speed"] = body.speed
    options["voice_temperature"] = body.voice_temperature
    options["max_audio_tokens"] = body.max_audio_tokens
    options["voice"] = voice_name(body.audio.voice) if body.audio else None
    if body.logprobs:
        options["logprobs"] = body.top_logprobs or 0
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    return options


async def _choose_model(body: ChatBody, triton: Backend) -> Model:
    wanted = body.modalities or ()
    if "image" in wanted:
        return await triton.choose(body.model, "image", tasks=[Task.ANSWER])
    if "audio" in wanted:
        return await triton.choose(body.model, "speech", tasks=[Task.ANSWER, Task.SPEAK])
    if any(message.has_recording for message in body.messages):
        return await triton.choose(body.model, "speech", "text", "image", tasks=[Task.ANSWER])
    return await triton.choose(body.model, "text", "speech", "image", tasks=[Task.ANSWER])


class _ChoiceBuilder:
    """Turns one request's results into OpenAI's `choices`, and encodes their audio."""

    def __init__(self, body: ChatBody, may_have_audio: bool) -> None:
        self._body = body
        self._may_have_audio = may_have_audio
        self._spoken: dict[int, SpokenAnswer] = defaultdict(SpokenAnswer)
        audio_format = "pcm" if body.stream else "wav"
        if body.audio:
            audio_format = body.audio.format.removesuffix("16")
        self._encoders: dict[int, Encoder] = defaultdict(lambda: Encoder(audio_format))
        self._asked_for_audio = bool(body.audio) or "audio" in (body.modalities or ())
        self._started: set[int] = set()  # the choices whose role has been sent

    async def complete(self, result: Result) -> list[Json]:
        """Returns the choices of a response that is not streamed."""
        choices = []
        for index, text in enumerate(result.texts):
            message: Json = {"role": "assistant", "content": text, **self._reasoning_and_calls(result, index)}
            for call in message.get("tool_calls", ()):
                del call["index"]  # only a streamed call has one
                message["content"] = text or None
            audio = await self._audio(result, index, text)
            if audio:
                message["audio"] = audio | {"transcript": text}
            choices.append(self._choice(result, index, result.finish_reasons[index], message=message))
        return choices

    async def deltas(self, event: Result) -> list[Json]:
        """Returns the choices for one streamed event. Finish reasons wait for the last event, after all the audio."""
        choices = []
        for index in range(self._body.n or 1):
            delta: Json = {} if index in self._started else {"role": "assistant", "content": ""}
            self._started.add(index)
            other_parts = self._reasoning_and_calls(event, index)
            delta |= other_parts
            has_new_tokens = event.texts and (event.num_output_tokens[index] or event.texts[index])
            if has_new_tokens and (event.texts[index] or not other_parts):
                delta["content"] = event.texts[index]
            audio = await self._audio(event, index, delta.get("content", ""))
            if audio:
                delta["audio"] = audio
            reason = event.finish_reasons[index] if event.stats is not None else None
            if delta or reason or event.transcript is not None:
                choices.append(self._choice(event, index, reason, delta=delta))
        return choices

    def _reasoning_and_calls(self, event: Result, index: int) -> Json:
        parts: Json = {}
        if self._body.include_reasoning and event.reasonings and event.reasonings[index]:
            parts["reasoning_content"] = event.reasonings[index]
        if event.tool_calls and event.tool_calls[index]:
            parts["tool_calls"] = event.tool_calls[index]
        return parts

    async def _audio(self, event: Result, index: int, text: str) -> Json:
        """Returns a choice's `audio` field for this event. `text` is the new part of its transcript."""
        if not self._may_have_audio:
            return {}
        spoken = self._spoken[index]
        spoken.add(text)
        is_last = event.stats is not None
        has_audio = bool(event.audio_files) or (is_last and index in self._encoders)
        has_transcript = self._body.stream and self._asked_for_audio and bool(text)
        if not (has_audio or has_transcript):
            return {}
        audio: Json = {"id": spoken.id}
        if has_transcript:
            audio["transcript"] = text
        if has_audio:
            choice_event = replace(event, audio_files=event.audio_files[index : index + 1])
            data = await asyncio.to_thread(self._encoders[index].push, choice_event, is_last)
            audio["data"] = wire.to_base64(data)
            if is_last:
                audio["expires_at"] = spoken.expires_at
        return audio

    def _choice(self, event: Result, index: int, reason: str | None, **content: Json) -> Json:
        logprobs = chat_logprobs(event, index, self._body.top_logprobs or 0)
        choice = {
            "index": index,
            **content,
            "logprobs": {"content": logprobs} if logprobs else None,
            "finish_reason": reason,
            **outputs_field(event, index),
        }
        if event.transcript is not None:
            choice["input_transcript"] = event.transcript
        return choice


def _last_user_message(body: ChatBody, model: Model) -> tuple[str, list[File]]:
    """Returns the text and the files of the last user message, which is an image model's whole prompt."""
    for name in ("tools", "chat_template_kwargs", "reasoning_effort"):
        if getattr(body, name):
            warn(name, "has no effect on an image model")
    if body.tool_choice not in (None, "auto", "none"):
        raise bad("tool_choice", "an image model calls no tools")
    contents = [content_of(index, message) for index, message in enumerate(body.messages)]
    file_kinds = ("image", "audio") if "audio" in model.inputs else ("image",)
    prompt = None
    for message, content in zip(body.messages, contents, strict=True):
        for part in content:
            if isinstance(part, File) and part.kind not in file_kinds:
                raise bad("messages", f"this model takes no {part.kind} input")
        if message.role == "user":
            prompt = content
    if prompt is None:
        raise bad("messages", "must have one from the user, which is the prompt")
    return text_of(prompt), [part for part in prompt if isinstance(part, File)]


async def _generate_images(
    triton: Backend, model: Model, prompt: str, body: ChatBody, options: Json, tracker: UsageTracker
) -> Response:
    """Responds as vLLM-Omni does, with a message whose content is a list of images."""
    if body.logprobs:
        raise bad("logprobs", "an image has none")
    if (body.think or body.recaption) and (body.n or 1) > 1:
        raise bad("n", "a chat response holds the reasoning for only one image; use /v1/images/generations")

    def choice(result: Result) -> Json:
        urls = [data_url(file, body.output_format) for file in result.image_files]
        message: Json = {"role": "assistant"}
        if result.texts:
            message["reasoning_content"] = result.text
        if urls:
            message["content"] = [
                {"type": "image_url", "image_url": {"url": url}, **outputs_field(result, index)}
                for index, url in enumerate(urls)
            ]
        key = "delta" if body.stream else "message"
        return {"index": 0, key: message, "logprobs": None, "finish_reason": "stop" if urls else None}

    async def chunks() -> AsyncGenerator[Json | None, None]:
        async with aclosing(triton.events(model, prompt, "messages", **options)) as events:
            async for event in events:
                tracker.count(event)
                if event.progress:
                    yield None
                else:
                    usage = bool(event.image_files) and body.stream_options.include_usage
                    yield tracker.body("chat.completion.chunk", [choice(event)], usage)

    if body.stream:
        return await wire.server_sent(chunks(), done=True)
    result = await triton.answer(model, prompt, "messages", **options)
    tracker.count(result)
    return wire.as_json(tracker.body("chat.completion", [choice(result)], usage=True))
