"""Runs a realtime transcription session, which transcribes the client's audio and generates no response."""

import asyncio
from typing import NamedTuple

from fastapi import WebSocket

from omni_backend.errors import shown, warn
from omni_backend.gateway.backend import Backend, Model, Task
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json
from omni_backend.gateway.large_bodies import parse
from omni_backend.gateway.realtime import beta, events
from omni_backend.gateway.realtime.connection import Connection
from omni_backend.gateway.realtime.items import Item
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_SECONDS

MAX_WAITING_ITEMS = 4  # While this many items wait for their transcripts, the session reads no further event.
APPEND_BYTES = 1000 * BYTES_PER_MS  # Audio enters the buffer in pieces of this size.
# When the buffer holds this much, the session commits it by itself.
MAX_DETECTED_TURN_MS = 28_000  # With one more piece, this still fits in a model's window of 30 s.
MAX_MANUAL_TURN_MS = MAX_SECONDS * 1000 - APPEND_BYTES // BYTES_PER_MS
# OpenAI has no turn detection for these models. So their clients commit the audio, without turning detection off.
MODELS_WITHOUT_DETECTION = ("gpt-realtime-whisper", "gpt-live-transcribe")

Update = events.SessionUpdate | events.TranscriptionSessionUpdate


class _Committed(NamedTuple):
    """Holds an item that waits for its transcript, with the settings that the session had when it was committed."""

    item: Item
    previous_id: str | None
    model: Model
    parameters: Json


class TranscriptionSession(Connection):
    """Transcribes the items one after another, while it goes on detecting speech. It keeps no finished item."""

    def __init__(self, socket: WebSocket, triton: Backend, model: Model) -> None:
        super().__init__(socket, triton, model)
        self._settings = events.TranscriptionSettings()
        self._settings.audio.input.transcription.model = model.pipeline
        self._is_beta = "realtime=v1" in socket.headers.get("openai-beta", "")
        self._waiting: asyncio.Queue[_Committed] = asyncio.Queue(MAX_WAITING_ITEMS)
        self._last_item_id: str | None = None

    @property
    def _audio_in(self) -> events.AudioIn:
        return self._settings.audio.input

    def continue_session(self, session_id: str, audio_in: events.AudioIn) -> None:
        """Takes over from a conversation that has changed its type, with the settings that both types have."""
        self._id = session_id
        self._settings.audio.input = audio_in

    async def run(self) -> None:
        await self._send(f"{self._event_prefix}.created", session=self._to_json())
        await self.serve()

    async def serve(self) -> None:
        """Handles the client's events until it leaves. That cancels the transcripts that are not finished."""
        async with asyncio.TaskGroup() as tasks:
            transcribing = tasks.create_task(self._transcribe_items())
            while await self._handle_next_message():
                pass
            transcribing.cancel()

    async def update(self, event: Update, size: int) -> None:
        """Changes the settings. `size` is the length of the event's JSON."""
        is_beta = isinstance(event, events.TranscriptionSessionUpdate)
        changes = await parse(size, beta.current_form, event.session) if is_beta else event.session
        settings = await parse(size, events.updated, self._settings, changes, events.TranscriptionSettings)
        transcription = settings.audio.input.transcription
        name = transcription.model or self._model.pipeline
        if name.startswith(MODELS_WITHOUT_DETECTION) and not _sets_turn_detection(changes):
            settings.audio.input.turn_detection = False
        try:
            self._model = await self._triton.choose(name, "speech", tasks=[Task.TRANSCRIBE])
        except ApiError:  # Clients send the name of one of OpenAI's models by default.
            warn("model", f"none named {shown(name)} can transcribe, so the session keeps its own")
        transcription.model = self._model.pipeline
        self._settings = settings
        self._is_beta = is_beta
        await self._send_updated(f"{self._event_prefix}.updated", self._to_json())

    async def _handle_event(self, event: events.Event, size: int) -> None:
        if not isinstance(event, Update):
            raise bad("type", f"a transcription session takes no {event.type}")
        await self.update(event, size)

    @property
    def _event_prefix(self) -> str:
        return "transcription_session" if self._is_beta else "session"

    def _to_json(self) -> Json:
        settings = self._settings.model_dump(exclude_none=True)
        settings["audio"]["input"] = self._audio_in.to_json()
        if self._is_beta:
            settings = beta.older_form(settings["audio"]["input"])
        return {"id": self._id, "object": "realtime.transcription_session", **settings}

    async def _append(self, audio: bytes) -> None:
        """Also commits a turn that has become too long, so that speech without a pause never overflows the buffer."""
        limit = MAX_DETECTED_TURN_MS if self._audio_in.turn_detection else MAX_MANUAL_TURN_MS
        for start in range(0, len(audio), APPEND_BYTES):
            await super()._append(audio[start : start + APPEND_BYTES])
            if self._input_audio.milliseconds >= limit:
                await self._commit(self._input_audio.take_to_quietest())

    async def _commit(self, audio: bytes) -> None:
        item = self._audio_item(audio)
        previous_id = self._last_item_id
        self._last_item_id = item.id
        await self._confirm_commit(item, previous_id)
        kind = "conversation.item.created" if self._is_beta else "conversation.item.added"
        await self._send(kind, item=item.to_json(), previous_item_id=previous_id)
        settings = self._settings
        parameters = self._audio_in.transcription.parameters | {"stages": settings.stages, "outputs": settings.outputs}
        await self._waiting.put(_Committed(item, previous_id, self._model, parameters))

    async def _transcribe_items(self) -> None:
        while True:
            item, previous_id, model, parameters = await self._waiting.get()
            try:
                await self._transcribe(item, model, parameters)
            except ApiError as error:
                await self._report_failed_transcript(item, error)
            if not self._is_beta:
                await self._send("conversation.item.done", item=item.to_json(), previous_item_id=previous_id)


def _sets_turn_detection(changes: Json) -> bool:
    match changes:
        case {"audio": {"input": {"turn_detection": _}}}:
            return True
    return False
