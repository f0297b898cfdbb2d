"""One WebSocket's session: takes its events, and hears its audio."""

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
from omni_backend.gateway.realtime.items import Item, Items, chat_of
from omni_backend.gateway.realtime.response import Response
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_BYTES, Listening
from omni_backend.gateway.response_events import new_id
from omni_backend.media.audio_encoder import RATE, TelephoneDecoder
from omni_backend.media.voice_activity import VoiceActivity
from omni_backend.media.wav import wav_file

router = APIRouter()
IDLE_SECONDS = 600.0
MIN_SPEECH_MS = 100


class Session:
    def __init__(self, socket: WebSocket, triton: Backend, model: Model) -> None:
        self._socket = socket
        self._triton = triton
        self._model = model
        self._speaks = model.kind == "speech"
        self._id = new_id("sess")
        self._settings = events.Settings(
            model=model.adapter or model.pipeline, output_modalities=["audio" if self._speaks else "text"]
        )
        self._items = Items()
        self._listening = Listening(VoiceActivity())
        self._telephones: dict[str, TelephoneDecoder] = {}
        self._heard_id = new_id("item")  # of the item that the buffer will become
        self._transcribes = self._speaks
        self._response: Response | None = None

    async def run(self) -> None:
        await self._send("session.created", session=self._described())
        try:
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    message = await self._socket.receive()
                if message["type"] == "websocket.disconnect":
                    return
                with collecting_warnings():
                    await self._take(message.get("text") or message.get("bytes") or "")
        finally:
            await self._cancel("client_cancelled")

    async def _take(self, message: str | bytes) -> None:
        fields = None
        try:
            fields = await parse(len(message), _json_of, message)
            try:
                event = await parse(len(message), events.parse_event, fields)
                await self._obey(event, len(message))
            except ValidationError as error:
                raise from_validation(error.errors()) from None
        except ApiError as error:
            error.note()
            event_id = fields.get("event_id") if isinstance(fields, dict) else None
            await self._send("error", error=error.body | {"event_id": event_id if isinstance(event_id, str) else None})

    async def _obey(self, event: events.Event, size: int) -> None:
        match event:
            case events.SessionUpdate():
                self._settings = await self._checked(event.session, events.Settings, size)
                self._items.truncates = self._settings.truncation != "disabled"
                warnings = warnings_so_far()
                await self._send(
                    "session.updated", session=self._described(), **{"warnings": warnings} if warnings else {}
                )
            case events.Append():
                await self._append(self._pcm(event.audio))
            case events.BufferEvent(type="input_audio_buffer.commit"):
                await self._commit(self._listening.take_all())
            case events.BufferEvent():
                self._listening.take_all()
                await self._send("input_audio_buffer.cleared")
            case events.ItemCreate():
                item = self._item_of(event.item)
                await self._announce(item, self._items.insert(item, event.previous_item_id))
            case events.ItemEvent(type="conversation.item.retrieve"):
                await self._send("conversation.item.retrieved", item=self._items.find(event.item_id).shown())
            case events.ItemEvent():
                self._items.remove(self._items.find(event.item_id))
                await self._send("conversation.item.deleted", item_id=event.item_id)
            case events.Truncate():
                await self._truncate(event)
            case events.ResponseCreate():
                await self._respond(await self._checked(event.response, events.ResponseSettings, size))
            case events.ResponseCancel():
                if not await self._cancel("client_cancelled"):
                    raise ApiError(400, "no response is under way", code="response_cancel_not_active")

    async def _checked(self, changes: Json, kind: type[events.S], size: int) -> events.S:
        settings = await parse(size, events.updated, self._settings, changes, kind)
        if settings.model != self._settings.model:
            try:
                other = await self._triton.choose(settings.model, "speech", "text", tasks=[Task.ANSWER]) != self._model
            except ApiError:  # clients send their own default, whatever the URL has named
                warn("model", f"there is none named {shown(settings.model)}, so the session keeps its own")
                other = False
                settings.model = self._settings.model
            if other:
                raise bad("model", "cannot change within a session")
        if "audio" in settings.output_modalities and not self._speaks:
            raise bad("output_modalities", "this model gives only text")
        return settings

    def _described(self) -> Json:
        settings = self._settings.model_dump(exclude_none=True)
        detection = self._settings.audio.input.turn_detection
        settings["audio"]["input"]["turn_detection"] = detection.shown() if detection else None
        return {"id": self._id, "object": "realtime.session", **settings}

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    # The conversation.

    def _item_of(self, new: events.NewItem | events.Reference) -> Item:
        if isinstance(new, events.Reference):
            return self._items.find(new.id)
        if new.role is None or new.type != "message":
            call: Json = {"call_id": new.call_id or new_id("call"), "name": new.name}
            return Item(new.id or new_id("item"), new.type, new.arguments or new.output, **call)
        heard = [part for part in new.content if part.type == "input_audio" and (part.audio or not part.transcript)]
        texts = [part.text or part.transcript for part in new.content if not part.audio or part.type != "input_audio"]
        item = Item(new.id or new_id("item"), new.role, "\n".join(filter(None, texts)), spoken=bool(heard))
        item.images = [wire.inline_file("image_url", p.image_url) for p in new.content if p.type == "input_image"]
        item.audio = [self._wav(self._pcm(part.audio)) for part in heard]
        return item

    async def _announce(self, item: Item, previous: str | None) -> None:
        await self._send("conversation.item.added", item=item.shown(), previous_item_id=previous)
        if item.audio and self._transcribes:
            await self._transcribe(item)
        await self._send("conversation.item.done", item=item.shown(), previous_item_id=previous)

    async def _transcribe(self, item: Item) -> None:
        about = {"item_id": item.id, "content_index": 0}
        options = {
            "audio": item.audio,
            "transcribe": True,
            "language": self._settings.audio.input.transcription.language,
            "transcription_prompt": self._settings.audio.input.transcription.prompt,
        }
        try:
            heard = (await self._triton.answer(self._model, "", "audio", **options)).transcript or ""
        except ApiError as error:
            if error.body["param"] == "transcribe":  # the model hears the audio itself
                self._transcribes = False
            else:
                await self._send("conversation.item.input_audio_transcription.failed", **about, error=error.body)
            return
        usage = {"type": "duration", "seconds": sum(map(len, item.audio)) / BYTES_PER_MS / 1000}
        item.text = f"{heard}\n{item.text}".strip()
        item.audio = []
        await self._send(
            "conversation.item.input_audio_transcription.completed", **about, transcript=heard, usage=usage
        )

    async def _truncate(self, event: events.Truncate) -> None:
        item = self._items.find(event.item_id)
        if item.role != "assistant" or event.audio_end_ms > item.milliseconds:
            raise bad("audio_end_ms", f"is beyond the {item.milliseconds} ms of audio that the item has")
        if item.status == "in_progress":
            await self._cancel("client_cancelled")
        item.cut(event.audio_end_ms)
        await self._send(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=event.audio_end_ms
        )

    # Audio in.

    def _pcm(self, encoded: str) -> bytes:
        audio = wire.inline_file("audio", encoded)
        kind = self._settings.audio.input.format.kind
        if kind == "pcm":
            return audio
        if len(audio) > MAX_BYTES // 6:
            raise bad("audio", "is longer than the buffer")
        if kind not in self._telephones:
            self._telephones[kind] = TelephoneDecoder(kind)
        return self._telephones[kind](audio)

    def _wav(self, audio: bytes) -> bytes:
        if not self._speaks:
            raise bad("audio", "this model reads only text")
        if len(audio) < MIN_SPEECH_MS * BYTES_PER_MS:
            cause = f"there are {len(audio) // BYTES_PER_MS} ms of audio, and {MIN_SPEECH_MS} are needed"
            raise ApiError(400, cause, "audio", "input_audio_buffer_commit_empty")
        return wav_file(audio, RATE)

    async def _append(self, audio: bytes) -> None:
        detection = self._settings.audio.input.turn_detection or None
        for at, speech in await asyncio.to_thread(list, self._listening.append(audio, detection)):
            assert detection is not None
            if speech is None:
                await self._send("input_audio_buffer.speech_started", audio_start_ms=at, item_id=self._heard_id)
                if detection.interrupt_response:
                    await self._cancel("turn_detected")
            else:
                await self._send("input_audio_buffer.speech_stopped", audio_end_ms=at, item_id=self._heard_id)
                await self._commit(speech)
                if detection.create_response:
                    await self._respond(events.updated(self._settings, {}, events.ResponseSettings))

    async def _commit(self, audio: bytes) -> None:
        item = Item(self._heard_id, "user", audio=[self._wav(audio)], spoken=True)
        previous = self._items.insert(item)
        self._heard_id = new_id("item")
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await self._announce(item, previous)

    # Responses.

    async def _respond(self, settings: events.ResponseSettings) -> None:
        if self._response and self._response.active:
            raise ApiError(400, "a response is under way", code="conversation_already_has_active_response")
        await self._cancel("")  # the one before may still be sending its last events
        items = self._items.latest() if settings.input is None else [*map(self._item_of, settings.input)]
        response = Response(self._send, settings, self._items)
        await response.start(self._triton, self._model, chat_of(settings.instructions, items))
        self._response = response

    async def _cancel(self, reason: str) -> bool:
        """Whether there was one to cancel."""
        response = self._response
        self._response = None
        active = response is not None and response.active
        if response:
            await response.cancel(reason)
        return active


def _json_of(message: str | bytes) -> Any:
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
