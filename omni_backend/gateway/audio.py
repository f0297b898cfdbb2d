"""Serves /v1/audio/speech and /v1/audio/voices."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.errors import warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Task, Triton
from omni_backend.gateway.fields import StrictModel, no_effect
from omni_backend.media.audio_encoder import MEDIA_TYPES, Encoder, Format

router = APIRouter()


class VoiceId(StrictModel):
    id: str


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


def with_warnings(response: Response, warnings: list[str]) -> Response:
    """Puts the warnings in a header, for a response whose body has no field for them."""
    if warnings:
        response.headers["X-Warnings"] = json.dumps(warnings)
    return response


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
    answer = await triton.answer(chosen, "", "model", list_voices=True)
    return wire.as_json({"voices": (answer.stats or {})["voices"]})


def _streams(body: SpeechBody) -> bool:
    """Tells whether the audio is sent while it is synthesized."""
    if body.stream_format is not None:
        return body.stream_format != "json"
    return body.response_format != "flac"  # Many readers refuse a FLAC file whose header lacks its length.


@router.post("/v1/audio/speech")
async def speech(body: SpeechBody, triton: Triton) -> Response:
    model = await triton.choose(body.model, "speech", tasks=[Task.SPEAK])
    stream = _streams(body)
    events = triton.events(
        model,
        body.input,
        "input",
        verbatim=True,
        stream=stream,
        voice=voice_name(body.voice),
        speed=body.speed,
        voice_temperature=body.voice_temperature,
        **body.parameters(),
    )

    async def audio_chunks() -> AsyncGenerator[bytes, None]:
        encoder = Encoder(body.response_format)
        async with aclosing(events):
            async for event in events:
                is_last = event.stats is not None
                if event.audio_files or is_last:
                    yield await asyncio.to_thread(encoder.push, event, is_last)

    async def deltas() -> AsyncGenerator[dict[str, Any] | None, None]:
        async with aclosing(audio_chunks()) as chunks:
            async for chunk in chunks:
                yield {"type": "speech.audio.delta", "audio": wire.to_base64(chunk)} if chunk else None
        yield {"type": "speech.audio.done"}

    if body.stream_format == "sse":
        return await wire.server_sent(deltas())
    media_type = MEDIA_TYPES[body.response_format]
    if body.stream_format == "json":
        audio = b"".join([chunk async for chunk in audio_chunks()])
        response = wire.as_json({"audio_data": wire.to_base64(audio), "media_type": media_type})
    else:
        response = await wire.streamed(audio_chunks(), media_type)
    return with_warnings(response, warnings_so_far())
