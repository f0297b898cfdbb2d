"""/v1/realtime. The gateway holds the conversation, and each response sends all of it, to the prefix cache."""

import asyncio
import json
import secrets
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from omni_backend.gateway import realtime_events as events
from omni_backend.gateway import wire
from omni_backend.gateway.audio import voice_name
from omni_backend.gateway.backend import Backend, Triton
from omni_backend.gateway.chat import UNLIMITED, Chat
from omni_backend.gateway.completions import Json
from omni_backend.gateway.errors import ApiError, bad, from_validation
from omni_backend.gateway.sound import Encoder, wav_header
from omni_backend.gateway.turns import BYTES_PER_MS, Listening

router = APIRouter()
IDLE_SECONDS = 600.0
MAX_ITEMS, MAX_BYTES = 1024, 32 << 20
MIN_SPEECH_MS = 100
CHARACTERS_PER_MS = 0.015  # of speech, about


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


@dataclass(eq=False)
class Item:
    id: str
    role: str
    text: str = ""
    images: list[bytes] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)  # WAV files, until they are transcribed
    spoken: bool = False
    status: str = "completed"
    milliseconds: int = 0  # of an answer's sound

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.images + self.audio))

    def shown(self) -> Json:
        way = "output" if self.role == "assistant" else "input"
        part = (
            {"type": f"{way}_audio", "transcript": self.text}
            if self.spoken
            else {"type": f"{way}_text", "text": self.text}
        )
        facts = {"id": self.id, "object": "realtime.item", "type": "message", "role": self.role, "status": self.status}
        return facts | {"content": [] if self.status == "in_progress" else [part]}


class Session:
    def __init__(self, socket: WebSocket, triton: Backend, model: str, kind: str) -> None:
        self._socket, self._triton, self._model, self._speaks = socket, triton, model, kind == "speech"
        self._id = _new_id("sess")
        self._settings = events.Settings(model=model, output_modalities=["audio" if self._speaks else "text"])
        self._items: list[Item] = []
        self._listening = Listening()
        self._heard_id = _new_id("item")  # of the item that the buffer will become
        self._transcribes = self._speaks
        self._response: asyncio.Task[None] | None = None
        self._generation: asyncio.Task[None] | None = None  # the part of it that a cancel stops
        self._cancel_reason = ""

    async def run(self) -> None:
        await self._send("session.created", session=self._described())
        try:
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    message = await self._socket.receive()
                if message["type"] == "websocket.disconnect":
                    return
                await self._take(message.get("text") or message.get("bytes") or "")
        finally:
            if self._response:
                self._response.cancel()
                await asyncio.gather(self._response, return_exceptions=True)

    async def _take(self, message: str | bytes) -> None:
        fields = None
        try:
            try:
                fields = json.loads(message)
            except (ValueError, RecursionError):
                raise ApiError(400, "the event is not valid JSON") from None
            try:
                await self._obey(events.parse_event(fields))
            except ValidationError as error:
                raise from_validation(error.errors()) from None
        except ApiError as error:
            event_id = fields.get("event_id") if isinstance(fields, dict) else None
            await self._send("error", error=error.body | {"event_id": event_id if isinstance(event_id, str) else None})

    async def _obey(self, event: events.Event) -> None:
        match event:
            case events.SessionUpdate():
                self._settings = await self._checked(event.session)
                await self._send("session.updated", session=self._described())
            case events.Append():
                await self._append(wire.inline_file("audio", event.audio))
            case events.BufferEvent(type="input_audio_buffer.commit"):
                await self._commit(self._listening.take_all())
            case events.BufferEvent():
                self._listening.take_all()
                await self._send("input_audio_buffer.cleared")
            case events.ItemCreate():
                await self._create(event)
            case events.ItemEvent(type="conversation.item.retrieve"):
                await self._send("conversation.item.retrieved", item=self._find(event.item_id).shown())
            case events.ItemEvent():
                self._items.remove(self._find(event.item_id))
                await self._send("conversation.item.deleted", item_id=event.item_id)
            case events.Truncate():
                await self._truncate(event)
            case events.ResponseCreate():
                await self._respond(await self._checked(event.response))
            case events.ResponseCancel():
                if not await self._cancel("client_cancelled"):
                    raise ApiError(400, "no response is under way", code="response_cancel_not_active")

    async def _checked(self, changes: Json) -> events.Settings:
        settings = self._settings.updated(changes)
        if (await self._triton.choose(settings.model, "speech", "text"))[0] != self._model:
            raise bad("model", "cannot change within a session")
        if "audio" in settings.output_modalities and not self._speaks:
            raise bad("output_modalities", "this model gives only text")
        return settings

    def _described(self) -> Json:
        settings = self._settings.model_dump(exclude_none=True)
        settings["audio"]["input"]["turn_detection"] = settings["audio"]["input"]["turn_detection"] or None
        return {"id": self._id, "object": "realtime.session", **settings}

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": _new_id("event"), **fields}))

    # The conversation.

    def _find(self, item_id: str) -> Item:
        if found := [item for item in self._items if item.id == item_id]:
            return found[0]
        raise bad("item_id", "no item has it")

    def _insert(self, item: Item, after: str | None = None) -> str | None:
        """Returns the id of the item before it."""
        if len(self._items) >= MAX_ITEMS or sum(each.size for each in (*self._items, item)) > MAX_BYTES:
            raise bad("item", f"the conversation is at its limit of {MAX_ITEMS} items or {MAX_BYTES} bytes")
        if any(each.id == item.id for each in self._items):
            raise bad("item.id", "is in use")
        at = len(self._items) if after is None else 0 if after == "root" else self._items.index(self._find(after)) + 1
        self._items.insert(at, item)
        return self._items[at - 1].id if at else None

    async def _create(self, event: events.ItemCreate) -> None:
        parts = event.item.content
        item = Item(event.item.id or _new_id("item"), event.item.role, "\n".join(p.text for p in parts if p.text))
        item.images = [wire.inline_file("image_url", part.image_url) for part in parts if part.type == "input_image"]
        item.audio = [self._wav(wire.inline_file("audio", part.audio)) for part in parts if part.type == "input_audio"]
        item.spoken = bool(item.audio)
        await self._announce(item, self._insert(item, event.previous_item_id))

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
        item.text, item.audio = f"{heard}\n{item.text}".strip(), []
        await self._send(
            "conversation.item.input_audio_transcription.completed", **about, transcript=heard, usage=usage
        )

    async def _truncate(self, event: events.Truncate) -> None:
        """The model should not remember having said what was never played."""
        item = self._find(event.item_id)
        if item.role != "assistant" or event.audio_end_ms > item.milliseconds:
            raise bad("audio_end_ms", f"is beyond the {item.milliseconds} ms of sound that the item has")
        if item.status == "in_progress":
            await self._cancel("client_cancelled")
        if item.status != "completed" or event.audio_end_ms < item.milliseconds:
            pace = len(item.text) / item.milliseconds if item.status == "completed" else CHARACTERS_PER_MS
            item.text, item.milliseconds = item.text[: int(pace * event.audio_end_ms)], event.audio_end_ms
        await self._send(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=event.audio_end_ms
        )

    # Audio in.

    def _wav(self, audio: bytes) -> bytes:
        if not self._speaks:
            raise bad("audio", "this model reads only text")
        if len(audio) < MIN_SPEECH_MS * BYTES_PER_MS:
            cause = f"there are {len(audio) // BYTES_PER_MS} ms of audio, and {MIN_SPEECH_MS} are needed"
            raise ApiError(400, cause, "audio", "input_audio_buffer_commit_empty")
        return wav_header(len(audio)) + audio

    async def _append(self, audio: bytes) -> None:
        detection = self._settings.audio.input.turn_detection or None
        for at, speech in list(self._listening.append(audio, detection)):
            assert detection is not None
            if speech is None:
                await self._send("input_audio_buffer.speech_started", audio_start_ms=at, item_id=self._heard_id)
                if detection.interrupt_response:
                    await self._cancel("turn_detected")
            else:
                await self._send("input_audio_buffer.speech_stopped", audio_end_ms=at, item_id=self._heard_id)
                await self._commit(speech)
                if detection.create_response:
                    await self._respond(self._settings)

    async def _commit(self, audio: bytes) -> None:
        item = Item(self._heard_id, "user", audio=[self._wav(audio)], spoken=True)
        previous, self._heard_id = self._insert(item), _new_id("item")
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await self._announce(item, previous)

    # Responses.

    async def _respond(self, settings: events.Settings) -> None:
        if self._response and not self._response.done():
            raise ApiError(400, "a response is under way", code="conversation_already_has_active_response")
        chat = Chat()
        if settings.instructions:
            chat.add("system", settings.instructions)
        for item in self._items:
            chat.add(item.role, item.text, item.images, item.audio)
        answer = Item(_new_id("item"), "assistant", spoken="audio" in settings.output_modalities, status="in_progress")
        previous, usage = self._insert(answer), {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        head: Json = {
            "id": _new_id("resp"),
            "object": "realtime.response",
            "metadata": settings.metadata,
            "usage": usage,
        }
        head["output_modalities"] = ["audio" if answer.spoken else "text"]
        where = {"response_id": head["id"], "output_index": 0}
        await self._send("response.created", response=head | {"status": "in_progress", "output": []})
        await self._send("response.output_item.added", **where, item=answer.shown())
        await self._send("conversation.item.added", item=answer.shown(), previous_item_id=previous)
        where |= {"item_id": answer.id, "content_index": 0}
        await self._send("response.content_part.added", **where, part=_part(answer))
        self._generation = asyncio.create_task(self._generate(settings, chat, answer, where, usage))
        self._response = asyncio.create_task(self._conclude(self._generation, head, answer, where))

    async def _cancel(self, reason: str) -> bool:
        if not (self._response and self._generation) or self._response.done():
            return False
        self._cancel_reason = reason
        self._generation.cancel()
        await asyncio.wait([self._response])
        return True

    async def _generate(self, settings: events.Settings, chat: Chat, answer: Item, where: Json, usage: Json) -> None:
        limit, output = settings.max_output_tokens, settings.audio.output
        options: Json = {
            **(UNLIMITED if limit == "inf" else {"max_tokens": limit}),
            "temperature": settings.temperature,
        }
        if answer.spoken:
            options |= {"voice": voice_name(output.voice), "speed": output.speed}
        elif self._speaks:
            options["modalities"] = ["text"]
        encoder = Encoder("pcm")
        results = self._triton.events(
            self._model, chat.messages, "item", images=chat.images, audio=chat.audio, **options
        )
        async with aclosing(results):
            async for result in results:
                usage["input_tokens"] = result.num_input_tokens or usage["input_tokens"]
                usage["output_tokens"] += sum(result.num_output_tokens)
                usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
                if result.text:
                    answer.text += result.text
                    await self._send(f"{_text_event(answer)}.delta", **where, delta=result.text)
                if sound := encoder.push(result, result.stats is not None):
                    answer.milliseconds += -(-len(sound) // BYTES_PER_MS)
                    await self._send("response.output_audio.delta", **where, delta=wire.encoded(sound))
        answer.status = "incomplete" if result.finish_reasons == ["length"] else "completed"

    async def _conclude(self, generation: asyncio.Task[None], head: Json, answer: Item, where: Json) -> None:
        details: Json | None = None
        try:
            await generation
            if answer.status == "incomplete":
                details = {"type": "incomplete", "reason": "max_output_tokens"}
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():  # the session is over
                raise
            details = {"type": "cancelled", "reason": self._cancel_reason}
        except ApiError as error:
            details = {"type": "failed", "error": error.body}
        answer.status = "incomplete" if details else "completed"
        if not answer.text and answer in self._items:
            self._items.remove(answer)
        if answer.spoken:
            await self._send("response.output_audio.done", **where)
        await self._send(
            f"{_text_event(answer)}.done", **where, **{"transcript" if answer.spoken else "text": answer.text}
        )
        await self._send("response.content_part.done", **where, part=_part(answer))
        await self._send("response.output_item.done", response_id=head["id"], output_index=0, item=answer.shown())
        await self._send("conversation.item.done", item=answer.shown())
        outcome = {"status": details["type"] if details else "completed", "status_details": details}
        await self._send("response.done", response=head | outcome | {"output": [answer.shown()]})


def _text_event(answer: Item) -> str:
    return "response.output_audio_transcript" if answer.spoken else "response.output_text"


def _part(answer: Item) -> Json:
    return {"type": "audio", "transcript": answer.text} if answer.spoken else {"type": "text", "text": answer.text}


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, triton: Triton, model: str | None = None) -> None:
    try:
        chosen = await triton.choose(model, "speech", "text")
    except ApiError as error:
        return await socket.send_denial_response(error.response())
    await socket.accept()
    with suppress(WebSocketDisconnect, TimeoutError):
        await Session(socket, triton, *chosen).run()
