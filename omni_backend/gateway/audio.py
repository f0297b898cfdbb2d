"""Serves /v1/audio/speech and /v1/audio/voices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.config.roles import SPEECH_ROLES, TEXT_ROLES
from omni_backend.errors import warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Events, Model, Task, Triton
from omni_backend.gateway.fields import Json, StrictModel, no_effect
from omni_backend.gateway.further_outputs import outputs_field, with_headers
from omni_backend.media.audio_encoder import MEDIA_TYPES, Encoder, Format
from omni_client import Result

router = APIRouter()

Chunks = AsyncGenerator[tuple[bytes, Result], None]  # each part of an audio file, with the event that it is from


class VoiceId(StrictModel):
    id: str


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class SpeechBody(wire.Body):
    input: str
    voice: str | VoiceId | None = None
    speed: float | None = None
    voice_temperature: float | None = None
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse", "json"] | None = None

    UNUSED = {"instructions": no_effect("a voice here has one speaking style")}


@router.get("/v1/audio/voices")
async def voices(triton: Triton, model: str | None = None) -> Response:
    chosen = await triton.choose(model, "speech", tasks=[Task.SPEAK])
    return wire.as_json({"voices": await voices_of(triton, chosen)})


async def voices_of(triton: Backend, model: Model) -> list[str]:
    if not model.has_role(*SPEECH_ROLES):  # A function or a Triton model that gives audio lists no voices.
        return []
    answer = await triton.answer(model, "", "model", list_voices=True)
    return (answer.stats or {})["voices"]


def _streams(body: SpeechBody) -> bool:
    """Tells whether the audio is sent while it is synthesized."""
    if body.stream_format is not None:
        return body.stream_format != "json"
    if body.outputs:  # They are known only at the end, and go in a header.
        return False
    return body.response_format != "flac"  # Many readers refuse a FLAC file whose header lacks its length.


@router.post("/v1/audio/speech")
async def speech(body: SpeechBody, triton: Triton) -> Response:
    model = await triton.choose(body.model, "speech", tasks=[Task.SPEAK])
    stream = _streams(body)
    # A pipeline of functions or Triton models speaks whatever text it gets, and knows no voices.
    is_users_own = bool(model.roles) and not model.has_role(*SPEECH_ROLES, *TEXT_ROLES)
    events = triton.events(
        model,
        body.input,
        "input",
        verbatim=None if is_users_own else True,
        stream=stream,
        voice=voice_name(body.voice),
        speed=body.speed,
        voice_temperature=body.voice_temperature,
        **body.parameters(),
    )
    media_type = MEDIA_TYPES[body.response_format]
    chunks = _encoded(events, body.response_format)
    if body.stream_format == "sse":
        return await wire.server_sent(_deltas(chunks))
    if stream:
        response = await wire.streamed(_only_audio(chunks), media_type)
        return with_headers(response, warnings_so_far())

    ((audio, result),) = [chunk async for chunk in chunks]
    warnings = (result.stats or {}).get("warnings", [])
    if body.stream_format == "json":
        fields = {"audio_data": wire.to_base64(audio), "media_type": media_type}
        return with_headers(wire.as_json(fields | outputs_field(result)), warnings)
    return with_headers(Response(audio, media_type=media_type), warnings, result)


async def _encoded(events: Events, audio_format: Format) -> Chunks:
    encoder = Encoder(audio_format)
    async with aclosing(events):
        async for event in events:
            is_last = event.stats is not None
            if event.audio_files or is_last:
                yield await asyncio.to_thread(encoder.push, event, is_last), event


async def _only_audio(chunks: Chunks) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        async for audio, _ in chunks:
            yield audio


async def _deltas(chunks: Chunks) -> AsyncGenerator[Json | None, None]:
    async with aclosing(chunks):
        async for audio, event in chunks:
            yield {"type": "speech.audio.delta", "audio": wire.to_base64(audio)} if audio else None
            if event.stats is not None:
                yield {"type": "speech.audio.done", **outputs_field(event)}
