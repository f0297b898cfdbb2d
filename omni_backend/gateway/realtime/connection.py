"""Holds what both types of realtime session do: they read the client's events, and buffer its audio."""

import asyncio
import json
from abc import ABC, abstractmethod
from contextlib import aclosing
from typing import Any

from fastapi import WebSocket
from pydantic import ValidationError

from omni_backend.errors import collecting_warnings, warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Model
from omni_backend.gateway.errors import ApiError, bad, from_validation
from omni_backend.gateway.fields import Json
from omni_backend.gateway.large_bodies import parse
from omni_backend.gateway.realtime import events
from omni_backend.gateway.realtime.items import Item
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_BYTES, InputAudioBuffer, TurnDetection
from omni_backend.gateway.response_events import new_id
from omni_backend.gateway.transcriptions import extra_fields, transcript_deltas
from omni_backend.media.audio_encoder import RATE, TelephoneDecoder
from omni_backend.media.voice_activity import VoiceActivity
from omni_backend.media.wav import wav_file

IDLE_SECONDS = 600.0
MIN_SPEECH_MS = 100
PCM_BYTES_PER_TELEPHONE_BYTE = 6  # 8 bits at 8 kHz become 16 bits at 24 kHz
TRANSCRIPTION_EVENT = "conversation.item.input_audio_transcription"


class Connection(ABC):
    """Is the base of a session. A subclass handles the events that are not about the input audio."""

    def __init__(self, socket: WebSocket, triton: Backend, model: Model) -> None:
        self._socket = socket
        self._triton = triton
        self._model = model
        self._id = new_id("sess")
        self._input_audio = InputAudioBuffer(VoiceActivity())
        self._telephone_decoders: dict[str, TelephoneDecoder] = {}
        self._audio_item_id = new_id("item")  # the id that the buffered audio gets when it is committed

    @property
    @abstractmethod
    def _audio_in(self) -> events.AudioIn:
        """Returns the session's settings for input audio."""

    @abstractmethod
    async def _handle_event(self, event: events.Event, size: int) -> None:
        """Acts on one client event. `size` is the length of its JSON."""

    @abstractmethod
    async def _commit(self, audio: bytes) -> None:
        """Makes a user's item of PCM audio that has left the buffer."""

    async def _handle_next_message(self) -> bool:
        """Waits for a message from the client, and acts on it. Returns False if the client has left."""
        async with asyncio.timeout(IDLE_SECONDS):
            message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            return False
        with collecting_warnings():
            await self._handle_message(message.get("text") or message.get("bytes") or "")
        return True

    async def _handle_message(self, message: str | bytes) -> None:
        fields = None
        try:
            fields = await parse(len(message), _parse_message, message)
            try:
                event = await parse(len(message), events.parse_event, fields)
                if isinstance(event, events.Append | events.BufferEvent):
                    await self._handle_audio_event(event)
                else:
                    await self._handle_event(event, len(message))
            except ValidationError as error:
                raise from_validation(error.errors()) from None
        except ApiError as error:
            error.write_to_log()
            event_id = fields.get("event_id") if isinstance(fields, dict) else None
            if not isinstance(event_id, str):
                event_id = None
            await self._send("error", error=error.body | {"event_id": event_id})

    async def _send(self, kind: str, **fields: Any) -> None:
        message = json.dumps({"type": kind, "event_id": new_id("event"), **fields})
        async with asyncio.timeout(IDLE_SECONDS):  # The client may have stopped reading.
            await self._socket.send_text(message)

    async def _send_updated(self, kind: str, session: Json) -> None:
        """Confirms an update of the session, with the warnings that it has caused."""
        fields: Json = {"session": session}
        warnings = warnings_so_far()
        if warnings:
            fields["warnings"] = warnings
        await self._send(kind, **fields)

    # Input audio.

    async def _handle_audio_event(self, event: events.Append | events.BufferEvent) -> None:
        if isinstance(event, events.Append):
            await self._append(self._decode_audio(event.audio))
        elif event.type == "input_audio_buffer.commit":
            await self._commit(self._input_audio.take_all())
        else:
            self._input_audio.take_all()
            await self._send("input_audio_buffer.cleared")

    def _decode_audio(self, encoded: str) -> bytes:
        """Decodes base64 audio in the session's input format to 16-bit PCM."""
        audio = wire.inline_file("audio", encoded)
        kind = self._audio_in.format.kind
        if kind == "pcm":
            return audio
        if len(audio) > MAX_BYTES // PCM_BYTES_PER_TELEPHONE_BYTE:
            raise bad("audio", "is longer than the buffer")
        if kind not in self._telephone_decoders:
            self._telephone_decoders[kind] = TelephoneDecoder(kind)
        return self._telephone_decoders[kind](audio)

    def _to_wav(self, audio: bytes) -> bytes:
        """Checks that the PCM audio can be a user's turn, and returns it as a WAV file."""
        if self._model.kind != "speech":
            raise bad("audio", "this model reads only text")
        if len(audio) < MIN_SPEECH_MS * BYTES_PER_MS:
            cause = f"there are {len(audio) // BYTES_PER_MS} ms of audio, and {MIN_SPEECH_MS} are needed"
            raise ApiError(400, cause, "audio", "input_audio_buffer_commit_empty")
        return wav_file(audio, RATE)

    async def _append(self, audio: bytes) -> None:
        """Adds audio to the buffer, and acts on each start and stop of speech in it."""
        detection = self._audio_in.turn_detection or None
        # The detector runs as the generator is consumed, which `list` does on another thread.
        boundaries = await asyncio.to_thread(list, self._input_audio.append(audio, detection))
        # The later turns have already left the buffer, so an error in one turn must not end the loop.
        errors = []
        for time_ms, speech in boundaries:
            assert detection is not None
            try:
                if speech is None:  # speech starts here; its audio comes with the boundary at which it stops
                    await self._start_turn(time_ms, detection)
                else:
                    await self._end_turn(time_ms, speech, detection)
            except ApiError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def _start_turn(self, time_ms: int, detection: TurnDetection) -> None:
        await self._send("input_audio_buffer.speech_started", audio_start_ms=time_ms, item_id=self._audio_item_id)

    async def _end_turn(self, time_ms: int, speech: bytes, detection: TurnDetection) -> None:
        await self._send("input_audio_buffer.speech_stopped", audio_end_ms=time_ms, item_id=self._audio_item_id)
        await self._commit(speech)

    def _audio_item(self, audio: bytes) -> Item:
        return Item(self._audio_item_id, "user", audio=[self._to_wav(audio)], spoken=True)

    async def _confirm_commit(self, item: Item, previous_id: str | None) -> None:
        self._audio_item_id = new_id("item")
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)

    # Transcripts.

    async def _transcribe(self, item: Item, model: Model, parameters: Json) -> None:
        """Streams the transcript of an item's audio to the client, and then replaces the audio by it.

        It raises ApiError if the request fails.
        """
        location = {"item_id": item.id, "content_index": 0}
        results = self._triton.events(model, "", "audio", audio=item.audio, transcribe=True, **parameters)
        transcript = ""
        async with aclosing(transcript_deltas(results)) as deltas:
            async for delta, result in deltas:
                transcript += delta
                extras = extra_fields(result)
                if delta:
                    await self._send(f"{TRANSCRIPTION_EVENT}.delta", **location, delta=delta)
        audio_bytes = sum(len(file) for file in item.audio)
        usage = {"type": "duration", "seconds": audio_bytes / BYTES_PER_MS / 1000}
        item.text = f"{transcript}\n{item.text}".strip()
        item.audio = []
        await self._send(f"{TRANSCRIPTION_EVENT}.completed", **location, transcript=transcript, usage=usage, **extras)

    async def _report_failed_transcript(self, item: Item, error: ApiError) -> None:
        error.write_to_log()
        await self._send(f"{TRANSCRIPTION_EVENT}.failed", item_id=item.id, content_index=0, error=error.body)


def _parse_message(message: str | bytes) -> Any:
    wire.check_count(message.encode() if isinstance(message, str) else message)
    return wire.parse_json(message, "event")
