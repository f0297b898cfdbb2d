"""Serves /v1/realtime, and runs a conversation's session: it keeps the client's items, and starts responses."""

from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from omni_backend.errors import shown, warn
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Model, Task, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json
from omni_backend.gateway.large_bodies import parse
from omni_backend.gateway.realtime import events
from omni_backend.gateway.realtime.connection import Connection
from omni_backend.gateway.realtime.items import Conversation, Item, chat_of
from omni_backend.gateway.realtime.response import Response
from omni_backend.gateway.realtime.transcription import TranscriptionSession, Update
from omni_backend.gateway.realtime.turns import TurnDetection
from omni_backend.gateway.response_events import new_id

router = APIRouter()


class Session(Connection):
    """Holds one client's settings, conversation and audio buffer, and has at most one response under way."""

    def __init__(self, socket: WebSocket, triton: Backend, model: Model) -> None:
        super().__init__(socket, triton, model)
        self._has_audio = model.kind == "speech"
        self._settings = events.Settings(
            model=model.adapter or model.pipeline, output_modalities=["audio" if self._has_audio else "text"]
        )
        self._conversation = Conversation()
        self._transcribes = self._has_audio
        self._response: Response | None = None
        self._successor: TranscriptionSession | None = None  # set once the client has changed the session's type

    @property
    def _audio_in(self) -> events.AudioIn:
        return self._settings.audio.input

    async def run(self) -> None:
        await self._send("session.created", session=self._to_json())
        try:
            while self._successor is None and await self._handle_next_message():
                pass
        finally:
            await self._cancel("client_cancelled")
        if self._successor:
            await self._successor.serve()

    async def _handle_event(self, event: events.Event, size: int) -> None:
        match event:
            case events.TranscriptionSessionUpdate() | events.SessionUpdate(session={"type": "transcription"}):
                await self._become_transcription_session(event, size)
            case events.SessionUpdate():
                self._settings = await self._updated_settings(event.session, events.Settings, size)
                self._conversation.truncates = self._settings.truncation != "disabled"
                await self._send_updated("session.updated", self._to_json())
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

    async def _become_transcription_session(self, event: Update, size: int) -> None:
        if Task.TRANSCRIBE not in self._model.tasks:
            raise bad("session.type", "this model cannot transcribe")
        if self._conversation.latest() or self._input_audio.milliseconds:
            raise bad("session.type", "cannot change once the session has items or audio")
        successor = TranscriptionSession(self._socket, self._triton, self._model)
        successor.continue_session(self._id, self._audio_in)
        await successor.update(event, size)
        self._successor = successor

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
        settings["audio"]["input"] = self._audio_in.to_json()
        return {"id": self._id, "object": "realtime.session", **settings}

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
            try:
                await self._transcribe(item, self._model, self._audio_in.transcription.parameters)
            except ApiError as error:
                if error.param == "transcribe":  # no stage transcribes, since the model takes audio directly
                    self._transcribes = False
                else:
                    await self._report_failed_transcript(item, error)
        await self._send("conversation.item.done", item=item.to_json(), previous_item_id=previous_id)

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

    async def _start_turn(self, time_ms: int, detection: TurnDetection) -> None:
        await super()._start_turn(time_ms, detection)
        if detection.interrupt_response:
            await self._cancel("turn_detected")

    async def _end_turn(self, time_ms: int, speech: bytes, detection: TurnDetection) -> None:
        await super()._end_turn(time_ms, speech, detection)
        if detection.create_response:
            await self._respond(events.updated(self._settings, {}, events.ResponseSettings))

    async def _commit(self, audio: bytes) -> None:
        item = self._audio_item(audio)
        previous_id = self._conversation.insert(item)
        await self._confirm_commit(item, previous_id)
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


async def _open_session(
    socket: WebSocket, triton: Backend, name: str | None, intent: str | None
) -> Session | TranscriptionSession:
    """Makes the session that a URL asks for. A pipeline that only transcribes needs no `intent`."""
    if intent == "transcription":
        return TranscriptionSession(socket, triton, await triton.choose(name, "speech", tasks=[Task.TRANSCRIBE]))
    try:
        return Session(socket, triton, await triton.choose(name, "speech", "text", tasks=[Task.ANSWER]))
    except ApiError:
        with suppress(ApiError):
            return await _open_session(socket, triton, name, "transcription")
        raise


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, triton: Triton, model: str | None = None, intent: str | None = None) -> None:
    try:
        session = await _open_session(socket, triton, model, intent)
    except ApiError as error:
        return await socket.send_denial_response(error.response())
    await socket.accept()
    try:
        await session.run()
    except* (WebSocketDisconnect, TimeoutError):
        pass
