"""Runs one WebSocket's realtime session: it handles the client's events and input audio, and starts responses."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from omni_backend.errors import collecting_warnings, shown, warn, warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Model, Task, Triton
from omni_backend.gateway.errors import ApiError, bad, from_validation
from omni_backend.gateway.fields import Json
from omni_backend.gateway.large_bodies import parse
from omni_backend.gateway.realtime import events
from omni_backend.gateway.realtime.items import Conversation, Item, chat_of
from omni_backend.gateway.realtime.response import Response
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_BYTES, InputAudioBuffer, TurnDetection
from omni_backend.gateway.response_events import new_id
from omni_backend.media.audio_encoder import RATE, TelephoneDecoder
from omni_backend.media.voice_activity import VoiceActivity
from omni_backend.media.wav import wav_file

router = APIRouter()
IDLE_SECONDS = 600.0
MIN_SPEECH_MS = 100
PCM_BYTES_PER_TELEPHONE_BYTE = 6  # 8 bits at 8 kHz become 16 bits at 24 kHz


class Session:
    """Holds one client's settings, conversation and audio buffer, and has at most one response under way."""

    def __init__(self, socket: WebSocket, triton: Backend, model: Model) -> None:
        self._socket = socket
        self._triton = triton
        self._model = model
        self._has_audio = model.kind == "speech"
        self._id = new_id("sess")
        self._settings = events.Settings(
            model=model.adapter or model.pipeline, output_modalities=["audio" if self._has_audio else "text"]
        )
        self._conversation = Conversation()
        self._input_audio = InputAudioBuffer(VoiceActivity())
        self._telephone_decoders: dict[str, TelephoneDecoder] = {}
        self._audio_item_id = new_id("item")  # the id that the buffered audio gets when it is committed
        self._transcribes = self._has_audio
        self._response: Response | None = None

    async def run(self) -> None:
        await self._send("session.created", session=self._to_json())
        try:
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    message = await self._socket.receive()
                if message["type"] == "websocket.disconnect":
                    return
                with collecting_warnings():
                    await self._handle_message(message.get("text") or message.get("bytes") or "")
        finally:
            await self._cancel("client_cancelled")

    async def _handle_message(self, message: str | bytes) -> None:
        fields = None
        try:
            fields = await parse(len(message), _parse_message, message)
            try:
                event = await parse(len(message), events.parse_event, fields)
                await self._handle_event(event, len(message))
            except ValidationError as error:
                raise from_validation(error.errors()) from None
        except ApiError as error:
            error.write_to_log()
            event_id = fields.get("event_id") if isinstance(fields, dict) else None
            if not isinstance(event_id, str):
                event_id = None
            await self._send("error", error=error.body | {"event_id": event_id})

    async def _handle_event(self, event: events.Event, size: int) -> None:
        """Acts on one client event. `size` is the length of its JSON."""
        match event:
            case events.SessionUpdate():
                self._settings = await self._updated_settings(event.session, events.Settings, size)
                self._conversation.truncates = self._settings.truncation != "disabled"
                fields: Json = {"session": self._to_json()}
                warnings = warnings_so_far()
                if warnings:
                    fields["warnings"] = warnings
                await self._send("session.updated", **fields)
            case events.Append():
                await self._append(self._decode_audio(event.audio))
            case events.BufferEvent(type="input_audio_buffer.commit"):
                await self._commit(self._input_audio.take_all())
            case events.BufferEvent():
                self._input_audio.take_all()
                await self._send("input_audio_buffer.cleared")
            case events.ItemCreate():
                item = self._item_of(event.item)
                previous_id = self._conversation.insert(item, event.previous_item_id)
                await self._announce(item, previous_id)
            case events.ItemEvent(type="conversation.item.retrieve"):
                item = self._conversation.find(event.item_id)
                await self._send("conversation.item.retrieved", item=item.to_json())
            case events.ItemEvent():
                self._conversation.remove(self._conversation.find(event.item_id))
                await self._send("conversation.item.deleted", item_id=event.item_id)
            case events.Truncate():
                await self._truncate(event)
            case events.ResponseCreate():
                settings = await self._updated_settings(event.response, events.ResponseSettings, size)
                await self._respond(settings)
            case events.ResponseCancel():
                if not await self._cancel("client_cancelled"):
                    raise ApiError(400, "no response is under way", code="response_cancel_not_active")

    async def _updated_settings(self, changes: Json, settings_class: type[events.S], size: int) -> events.S:
        """Returns the session's settings with the changes, after checking them against the session's model."""
        settings = await parse(size, events.updated, self._settings, changes, settings_class)
        if settings.model != self._settings.model:
            try:
                model = await self._triton.choose(settings.model, "speech", "text", tasks=[Task.ANSWER])
            except ApiError:  # clients send their default model's name here, even if the URL names another
                warn("model", f"there is none named {shown(settings.model)}, so the session keeps its own")
                model = self._model
                settings.model = self._settings.model
            if model != self._model:
                raise bad("model", "cannot change within a session")
        if "audio" in settings.output_modalities and not self._has_audio:
            raise bad("output_modalities", "this model gives only text")
        return settings

    def _to_json(self) -> Json:
        settings = self._settings.model_dump(exclude_none=True)
        detection = self._settings.audio.input.turn_detection
        settings["audio"]["input"]["turn_detection"] = detection.to_json() if detection else None
        return {"id": self._id, "object": "realtime.session", **settings}

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    # The conversation.

    def _item_of(self, new: events.NewItem | events.Reference) -> Item:
        if isinstance(new, events.Reference):
            return self._conversation.find(new.id)
        if new.role is None or new.type != "message":
            return Item(
                id=new.id or new_id("item"),
                role=new.type,
                text=new.arguments or new.output,
                call_id=new.call_id or new_id("call"),
                name=new.name,
            )
        texts = []
        audio_parts = []
        for part in new.content:
            # The transcript of input audio is used only where the audio itself is missing.
            if part.type == "input_audio" and (part.audio or not part.transcript):
                audio_parts.append(part)
            elif part.text or part.transcript:
                texts.append(part.text or part.transcript)
        image_parts = [part for part in new.content if part.type == "input_image"]
        return Item(
            id=new.id or new_id("item"),
            role=new.role,
            text="\n".join(texts),
            images=[wire.inline_file("image_url", part.image_url) for part in image_parts],
            audio=[self._to_wav(self._decode_audio(part.audio)) for part in audio_parts],
            spoken=bool(audio_parts),
        )

    async def _announce(self, item: Item, previous_id: str | None) -> None:
        """Sends the events for a new item, and transcribes its audio between them."""
        await self._send("conversation.item.added", item=item.to_json(), previous_item_id=previous_id)
        if item.audio and self._transcribes:
            await self._transcribe(item)
        await self._send("conversation.item.done", item=item.to_json(), previous_item_id=previous_id)

    async def _transcribe(self, item: Item) -> None:
        """Replaces an item's audio by its transcript."""
        location = {"item_id": item.id, "content_index": 0}
        options = {
            "audio": item.audio,
            "transcribe": True,
            "language": self._settings.audio.input.transcription.language,
            "transcription_prompt": self._settings.audio.input.transcription.prompt,
        }
        try:
            result = await self._triton.answer(self._model, "", "audio", **options)
        except ApiError as error:
            if error.param == "transcribe":  # no stage transcribes, since the model takes audio directly
                self._transcribes = False
            else:
                await self._send("conversation.item.input_audio_transcription.failed", **location, error=error.body)
            return
        transcript = result.transcript or ""
        audio_bytes = sum(len(file) for file in item.audio)
        usage = {"type": "duration", "seconds": audio_bytes / BYTES_PER_MS / 1000}
        item.text = f"{transcript}\n{item.text}".strip()
        item.audio = []
        await self._send(
            "conversation.item.input_audio_transcription.completed", **location, transcript=transcript, usage=usage
        )

    async def _truncate(self, event: events.Truncate) -> None:
        item = self._conversation.find(event.item_id)
        if item.role != "assistant" or event.audio_end_ms > item.milliseconds:
            raise bad("audio_end_ms", f"is beyond the {item.milliseconds} ms of audio that the item has")
        if item.status == "in_progress":
            await self._cancel("client_cancelled")
        item.truncate(event.audio_end_ms)
        await self._send(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=event.audio_end_ms
        )

    # Input audio.

    def _decode_audio(self, encoded: str) -> bytes:
        """Decodes base64 audio in the session's input format to 16-bit PCM."""
        audio = wire.inline_file("audio", encoded)
        kind = self._settings.audio.input.format.kind
        if kind == "pcm":
            return audio
        if len(audio) > MAX_BYTES // PCM_BYTES_PER_TELEPHONE_BYTE:
            raise bad("audio", "is longer than the buffer")
        if kind not in self._telephone_decoders:
            self._telephone_decoders[kind] = TelephoneDecoder(kind)
        return self._telephone_decoders[kind](audio)

    def _to_wav(self, audio: bytes) -> bytes:
        """Checks that the PCM audio can be a user's turn, and returns it as a WAV file."""
        if not self._has_audio:
            raise bad("audio", "this model reads only text")
        if len(audio) < MIN_SPEECH_MS * BYTES_PER_MS:
            cause = f"there are {len(audio) // BYTES_PER_MS} ms of audio, and {MIN_SPEECH_MS} are needed"
            raise ApiError(400, cause, "audio", "input_audio_buffer_commit_empty")
        return wav_file(audio, RATE)

    async def _append(self, audio: bytes) -> None:
        """Adds audio to the buffer, and acts on each start and stop of speech in it."""
        detection = self._settings.audio.input.turn_detection or None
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
        if detection.interrupt_response:
            await self._cancel("turn_detected")

    async def _end_turn(self, time_ms: int, speech: bytes, detection: TurnDetection) -> None:
        await self._send("input_audio_buffer.speech_stopped", audio_end_ms=time_ms, item_id=self._audio_item_id)
        await self._commit(speech)
        if detection.create_response:
            await self._respond(events.updated(self._settings, {}, events.ResponseSettings))

    async def _commit(self, audio: bytes) -> None:
        item = Item(self._audio_item_id, "user", audio=[self._to_wav(audio)], spoken=True)
        previous_id = self._conversation.insert(item)
        self._audio_item_id = new_id("item")
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        await self._announce(item, previous_id)

    # Responses.

    async def _respond(self, settings: events.ResponseSettings) -> None:
        if self._response and self._response.active:
            raise ApiError(400, "a response is under way", code="conversation_already_has_active_response")
        await self._cancel("")  # the previous response may still be sending its last events
        if settings.input is None:
            items = self._conversation.latest()
        else:
            items = [self._item_of(new) for new in settings.input]
        response = Response(self._send, settings, self._conversation)
        await response.start(self._triton, self._model, chat_of(settings.instructions, items))
        self._response = response

    async def _cancel(self, reason: str) -> bool:
        """Cancels the current response, and returns whether it was still active."""
        response = self._response
        self._response = None
        active = response is not None and response.active
        if response:
            await response.cancel(reason)
        return active


def _parse_message(message: str | bytes) -> Any:
    wire.check_count(message.encode() if isinstance(message, str) else message)
    return wire.parse_json(message, "event")


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, triton: Triton, model: str | None = None) -> None:
    try:
        chosen = await triton.choose(model, "speech", "text", tasks=[Task.ANSWER])
    except ApiError as error:
        return await socket.send_denial_response(error.response())
    await socket.accept()
    with suppress(WebSocketDisconnect, TimeoutError):
        await Session(socket, triton, chosen).run()
