"""Serves /v1/audio/speech."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.config.query import MAX_FILE_BYTES
from omni_backend.config.roles import SPEECH_ROLES, TEXT_ROLES, Role
from omni_backend.errors import warn, warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Events, Model, Task, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json, StrictModel, no_effect, refused
from omni_backend.gateway.further_outputs import outputs_field, with_headers
from omni_backend.media.audio_encoder import MEDIA_TYPES, RATE, Encoder, Format
from omni_client import Result

router = APIRouter()

Chunks = AsyncGenerator[tuple[bytes, Result], None]  # each part of an audio file, with the event that it is from
_PASSED_ON = ("speed", "voice_temperature", "task_type", "ref_text", "x_vector_only_mode", "non_streaming_mode")


class VoiceId(StrictModel):
    id: str


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class VoiceBody(wire.Body):
    """Holds the fields that choose a voice and how it speaks: OpenAI's, and those that vLLM-Omni adds."""

    voice: str | VoiceId | None = None
    speaker: str | None = None  # vLLM-Omni's other name for `voice`
    speed: float | None = None
    voice_temperature: float | None = None
    instructions: str | None = None
    language: str | None = None
    task_type: str | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    non_streaming_mode: bool | None = None
    max_new_tokens: int | None = None

    UNUSED = {
        "initial_codec_chunk_frames": no_effect("the setting first_chunk_size gives the first chunk's size"),
        "word_timestamps": no_effect("no word is aligned to the audio", False),
        "sample_rate": refused(f"the audio always has {RATE} samples a second", RATE),
        "speaker_embedding": refused("is not supported; send the recording as ref_audio"),
        "extra_params": refused("is not supported; voice_temperature sets the temperature"),
    }

    def voice_parameters(self, model: Model) -> Json:
        """Returns the parameters for `Backend.events`, with the common ones. It warns of those that it leaves out."""
        if self.speaker is not None and self.voice is not None:
            raise bad("speaker", "give it or voice, not both")
        parameters = {name: getattr(self, name) for name in _PASSED_ON}
        parameters["voice"] = voice_name(self.voice) or self.speaker or None
        parameters["max_audio_tokens"] = self.max_new_tokens
        if self.ref_audio:
            parameters["ref_audio"] = _recording(self.ref_audio)
        if model.has_role(Role.SYNTHESIZE):
            parameters["instructions"] = self.instructions
            parameters["language"] = self.language
        else:  # The pipeline's own warnings come with its last response, which is too late for a stream's header.
            if self.instructions:
                warn("instructions", "has no effect: a voice here has one speaking style")
            if self.language and self.language.lower() != "auto":
                warn("language", "has no effect: a voice here cannot be given a language")
        return parameters | self.parameters()


class SpeechBody(VoiceBody):
    input: str
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse", "json"] | None = None
    stream: bool | None = None  # vLLM-Omni's, which `stream_format` overrides


def _recording(text: str) -> bytes:
    if len(text) > MAX_FILE_BYTES:
        raise bad("ref_audio", f"has {len(text)} bytes, and the limit is {MAX_FILE_BYTES}")
    return wire.inline_file("ref_audio", text)


def _streams(body: SpeechBody) -> bool:
    """Tells whether the audio is sent while it is synthesized."""
    if body.stream_format is not None:
        return body.stream_format != "json"
    if body.stream is not None:
        return body.stream
    if body.outputs:  # They are known only at the end, and go in a header.
        return False
    return body.response_format != "flac"  # Many readers refuse a FLAC file whose header lacks its length.


@router.post("/v1/audio/speech")
async def speech(body: SpeechBody, triton: Triton) -> Response:
    try:
        return await _speak(body, triton)
    except ApiError as error:
        if error.param == "max_audio_tokens":
            raise error.renamed("max_new_tokens") from None
        raise


async def _speak(body: SpeechBody, triton: Backend) -> Response:
    model = await triton.choose(body.model, "speech", tasks=[Task.SPEAK])
    stream = _streams(body)
    events = speech_events(triton, model, body, body.input, stream)
    media_type = MEDIA_TYPES[body.response_format]
    chunks = encoded_chunks(events, body.response_format)
    if body.stream_format == "sse" or (body.stream and body.stream_format is None):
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


def is_users_own(model: Model) -> bool:
    """Tells whether functions or Triton models make the audio. They speak any text, and know no voices."""
    return bool(model.roles) and not model.has_role(*SPEECH_ROLES, *TEXT_ROLES)


def speech_events(triton: Backend, model: Model, body: VoiceBody, text: Any, stream: bool) -> Events:
    verbatim = None if is_users_own(model) else True
    return triton.events(model, text, "input", verbatim=verbatim, stream=stream, **body.voice_parameters(model))


async def encoded_chunks(events: Events, audio_format: Format) -> Chunks:
    """Fails if the audio is incomplete. A stream of bytes has no place for a warning, and would look whole."""
    encoder = Encoder(audio_format)
    async with aclosing(events):
        async for event in events:
            if event.stats and "incomplete_audio" in event.stats:
                raise ApiError(500, f"the audio is incomplete: {event.stats['incomplete_audio']}")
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
