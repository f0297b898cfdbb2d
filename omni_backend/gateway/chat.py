"""/v1/chat/completions, for pipelines that write, speak or draw."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field, model_validator
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceId, voice_name
from omni_backend.gateway.backend import Backend, Triton
from omni_backend.gateway.completions import Json, Sampling, Tally, TextGenerationBody, tokens_of
from omni_backend.gateway.errors import bad
from omni_backend.gateway.images import ImageGenerationBody, data_url
from omni_backend.media.audio_encoder import Encoder, Format
from omni_client import Result

router = APIRouter()
UNLIMITED = {"max_tokens": 1 << 20, "fit_max_tokens": True}


class Url(wire.Strict):
    url: str
    detail: Literal["auto", "high"] = "auto"


class InputAudio(wire.Strict):
    data: str
    format: str | None = None  # the file itself says


class TextPart(wire.Strict):
    type: Literal["text"]
    text: str


class ImagePart(wire.Strict):
    type: Literal["image_url"]
    image_url: Url


class AudioPart(wire.Strict):
    type: Literal["input_audio"]
    input_audio: InputAudio


class AudioUrlPart(wire.Strict):
    type: Literal["audio_url"]
    audio_url: Url


Part = Annotated[TextPart | ImagePart | AudioPart | AudioUrlPart, Field(discriminator="type")]
Empty = Annotated[list[Any], Field(max_length=0)]


class ChatMessage(wire.Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | wire.Items[Part]
    # Clients send an answer back as they got it.
    name: str | None = None
    audio: Json | None = None
    annotations: Empty = []
    tool_calls: Empty = []


class AudioOptions(wire.Strict):
    voice: str | VoiceId | None = None
    format: Format | Literal["pcm16"] = "wav"


class TextFormat(wire.Strict):
    type: Literal["text"]


class ChatBody(TextGenerationBody, ImageGenerationBody):
    messages: wire.Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    modalities: wire.Items[Literal["text", "audio", "image"]] | None = None
    audio: AudioOptions | None = None
    speed: float | None = None
    voice_temperature: float | None = None
    max_audio_tokens: int | None = None
    metadata: dict[str, str] | None = None  # only a label
    store: Literal[False] = False
    tools: Empty = []
    tool_choice: Literal["none", "auto"] = "none"
    response_format: TextFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, fields: Any) -> Any:
        """vLLM-Omni takes an image's parameters inside an `extra_body`."""
        if isinstance(fields, dict) and isinstance(fields.get("extra_body"), dict):
            return {name: value for name, value in fields.items() if name != "extra_body"} | fields["extra_body"]
        return fields


@dataclass
class Chat:
    """As the server takes it: messages that point to the files."""

    messages: list[Json] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)

    def add(self, role: str, text: str, images: Sequence[bytes] = (), audio: Sequence[bytes] = ()) -> None:
        parts = [*[{"type": "image"}] * len(images), *[{"type": "audio"}] * len(audio), {"type": "text", "text": text}]
        self.messages.append({"role": role, "content": parts if images or audio else text})
        self.images += images
        self.audio += audio


def _contents(at: int, message: ChatMessage) -> tuple[str, list[bytes], list[bytes]]:
    if isinstance(message.content, str):
        return message.content, [], []
    texts, images, audio = [], [], []
    for index, part in enumerate(message.content):
        name = f"messages.{at}.content.{index}.{part.type}"
        if isinstance(part, TextPart):
            texts.append(part.text)
        elif isinstance(part, ImagePart):
            images.append(wire.inline_file(name, part.image_url.url))
        else:
            audio.append(
                wire.inline_file(name, part.input_audio.data if isinstance(part, AudioPart) else part.audio_url.url)
            )
    return "\n".join(texts), images, audio


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, triton: Triton) -> Response:
    wanted = body.modalities or ()
    order = ("image",) if "image" in wanted else ("speech",) if "audio" in wanted else ("text", "speech", "image")
    model, kind = await triton.choose(body.model, *order)
    if body.top_logprobs is not None and not body.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true")
    # The server refuses those that its kind of pipeline does not know.
    options = body.parameters(Sampling) | body.image_parameters()
    options |= {name: getattr(body, name) for name in ("speed", "voice_temperature", "max_audio_tokens")}
    options |= {"voice": voice_name(body.audio.voice) if body.audio else None}
    options |= {"logprobs": body.top_logprobs or 0} if body.logprobs else {}
    options |= {} if body.max_completion_tokens is None else {"max_tokens": body.max_completion_tokens}
    tally = Tally("chatcmpl", body.model or model)
    prompt: Any
    if kind == "image":
        prompt, images = _last_turn(body)
        options |= {"images": images, "place_images": True}
        if body.modalities != ["text"]:
            return await _draw(triton, model, prompt, body, options, tally)
    else:
        chat = Chat()
        for at, message in enumerate(body.messages):
            chat.add("system" if message.role == "developer" else message.role, *_contents(at, message))
        if chat.audio and kind == "text":
            raise bad("messages", "this model reads only text; audio needs a speech pipeline")
        prompt, options = chat.messages, ({} if "max_tokens" in options else UNLIMITED) | options
        options |= {"images": chat.images, "audio": chat.audio}
    options |= {} if kind == "text" else {"modalities": body.modalities}
    choices = _Choices(body, tally.id)
    if body.stream:
        events = triton.events(model, prompt, "messages", **options)
        chunks = tally.chunks("chat.completion.chunk", events, choices.deltas, body.stream_options)
        return await wire.server_sent(chunks, done=True)
    tally.count(result := await triton.answer(model, prompt, "messages", **options))
    return wire.as_json(tally.body("chat.completion", await choices.whole(result), usage=True))


class _Choices:
    def __init__(self, body: ChatBody, answer_id: str) -> None:
        self._body = body
        self._id = answer_id
        kind = body.audio.format.removesuffix("16") if body.audio else "pcm" if body.stream else "wav"
        self._encoders: dict[int, Encoder] = defaultdict(lambda: Encoder(kind))
        self._speaks = bool(body.audio) or "audio" in (body.modalities or ())
        self._begun: set[int] = set()

    async def whole(self, result: Result) -> list[Json]:
        choices = []
        for index, text in enumerate(result.texts):
            message: Json = {"role": "assistant", "content": text}
            if audio := await self._audio(result, index):
                message["audio"] = audio | {"transcript": text}
            choices.append(self._choice(result, index, result.finish_reasons[index], message=message))
        return choices

    async def deltas(self, event: Result) -> list[Json]:
        """The reasons to finish come last, after the audio."""
        choices = []
        for index in range(self._body.n or 1):
            delta: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
            self._begun.add(index)
            if event.texts and event.num_output_tokens[index]:
                delta["content"] = event.texts[index]
            audio = await self._audio(event, index)
            if self._speaks and delta.get("content"):
                audio |= {"id": f"audio-{self._id}-{index}", "transcript": delta["content"]}
            delta |= {"audio": audio} if audio else {}
            reason = event.finish_reasons[index] if event.stats is not None else None
            if delta or reason:
                choices.append(self._choice(event, index, reason, delta=delta))
        return choices

    async def _audio(self, event: Result, index: int) -> Json:
        last = event.stats is not None
        if not (event.audio_files or (last and index in self._encoders)):
            return {}
        own = replace(event, audio_files=event.audio_files[index : index + 1])
        data = wire.encoded(await asyncio.to_thread(self._encoders[index].push, own, last))
        # Nothing is kept, so the id expires at once.
        return {"id": f"audio-{self._id}-{index}", "data": data} | ({"expires_at": int(time.time())} if last else {})

    def _choice(self, event: Result, index: int, reason: str | None, **content: Json) -> Json:
        def described(token: Json) -> Json:
            text = token["decoded_token"]
            return {"token": text, "logprob": token["logprob"], "bytes": list(text.encode())}

        tokens = tokens_of(event, index, self._body.top_logprobs or 0)
        found = [described(token) | {"top_logprobs": [*map(described, likeliest)]} for token, likeliest in tokens]
        return {"index": index, **content, "logprobs": {"content": found} if found else None, "finish_reason": reason}


def _last_turn(body: ChatBody) -> tuple[str, list[bytes]]:
    contents = [_contents(at, message) for at, message in enumerate(body.messages)]
    if any(audio for *_, audio in contents):
        raise bad("messages", "this model hears no audio")
    asked = [content for content, message in zip(contents, body.messages, strict=True) if message.role == "user"]
    if not asked:
        raise bad("messages", "must have one from the user, which is the prompt")
    return asked[-1][:2]


async def _draw(triton: Backend, model: str, prompt: str, body: ChatBody, options: Json, tally: Tally) -> Response:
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
