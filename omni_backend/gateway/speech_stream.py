"""Serves vLLM-Omni's WebSocket /v1/audio/speech/stream, which speaks a text while it arrives.

An utterance is the text up to an `input.done`. It is spoken in one or more requests, which the protocol calls
sentences. One task reads the client's messages, and another speaks the sentences in order.
"""

import asyncio
import json
import time
from collections import deque
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from omni_backend.errors import collecting_warnings, shown
from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceBody, encoded_chunks, is_users_own, speech_events
from omni_backend.gateway.backend import Backend, Model, Task, Triton
from omni_backend.gateway.errors import ApiError, bad, from_validation
from omni_backend.gateway.fields import Json, refused
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.large_bodies import parse
from omni_backend.media.audio_encoder import RATE, Format
from omni_backend.text.clauses import Sentences
from omni_client._async_verbatim import GrowingText
from omni_client._passages import passages

router = APIRouter()

CONFIG_SECONDS = 10.0
IDLE_SECONDS = 600.0
MAX_UTTERANCE_CHARACTERS = 128 << 10
# While the utterances behind the one that is being spoken are larger than this, the socket is not read. The client's
# pings then have no answer, and it soon gives up, so ordinary use must stay below this.
MAX_WAITING_SIZE = 256 << 10
EMPTY_UTTERANCE_SIZE = 256
MAX_FRAME_BYTES = 512 << 10  # of streamed audio. The `websockets` package refuses more than 1 MiB by default.


class SessionConfig(VoiceBody):
    type: str
    response_format: Format = "wav"
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    text_input_mode: Literal["buffered", "commitment"] = "buffered"

    UNUSED = {"word_timestamps": refused("no word is aligned to the audio", False)}  # It would change the messages.


class _Voice(NamedTuple):
    config: SessionConfig
    model: Model
    warnings: list[str]  # about the config


@dataclass
class _Utterance:
    index: int
    voice: _Voice
    splitter: Sentences | None
    fixed_size: int  # includes its config's size, if it is the first with that config
    text: GrowingText = field(default_factory=GrowingText)  # used only without a splitter
    characters: int = 0
    sentences: int = 0  # those that have been started
    has_failed: bool = False
    is_done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def streams_text(self) -> bool:
        """Tells whether its one request starts with its first word. A single file could not start to play sooner."""
        return self.splitter is None and self.voice.config.stream_audio and not is_users_own(self.voice.model)


class _Job(NamedTuple):
    utterance: _Utterance
    sentence: str | GrowingText | None  # None stands for the utterance's end


class _Session:
    def __init__(self, socket: WebSocket, triton: Backend) -> None:
        self._socket = socket
        self._triton = triton
        self._voice: _Voice | None = None
        self._open: _Utterance | None = None  # the utterance that has text, and no `input.done` yet
        self._ended: deque[_Utterance] = deque()  # those that have had their `input.done`, and no `session.done` yet
        self._next_index = 0
        self._new_config_size = 0  # of a config that no utterance has used yet
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()
        self._active_at = time.monotonic()  # when the last message came, or the last request ended

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._read_messages()), asyncio.create_task(self._speak_jobs())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()
        await self._socket.close()

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, **fields}))

    async def _send_error(self, error: ApiError) -> None:
        error.write_to_log()
        await self._send("error", message=str(error))

    # The client's messages.

    async def _read_messages(self) -> None:
        """Returns when the socket is to be closed. A bad message closes it only before the first valid config."""
        while (message := await self._receive()) is not None:
            try:
                fields = await parse(len(message), _parse_message, message)
                if not isinstance(fields, dict):
                    raise ApiError(400, "a message must be a JSON object")
                if fields.get("type") == "session.close":
                    if self._ended and self._voice and self._voice.config.text_input_mode == "buffered":
                        await self._ended[-1].is_done.wait()
                    return
                await self._handle(fields, len(message))
            except ApiError as error:
                await self._send_error(error)
                if self._voice is None:
                    return

    async def _receive(self) -> str | bytes | None:
        """Returns None if the session has been idle for too long."""
        while self._waiting_size() > MAX_WAITING_SIZE:
            await self._ended[0].is_done.wait()
        seconds = IDLE_SECONDS if self._voice else CONFIG_SECONDS
        message = None
        while message is None:
            # Each request has a deadline of its own, so the wait for an ended utterance needs none.
            left = seconds if self._ended else self._active_at + seconds - time.monotonic()
            if left <= 0:
                await self._send_error(ApiError(408, f"no message has come for {seconds:g} s"))
                return None
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    message = await self._socket.receive()
        self._active_at = time.monotonic()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message.get("text") or message.get("bytes") or ""

    def _waiting_size(self) -> int:
        return sum(utterance.fixed_size + utterance.characters for utterance in islice(self._ended, 1, None))

    async def _handle(self, fields: Json, size: int) -> None:
        kind = fields.get("type")
        if kind == "session.config":
            await self._configure(fields, size)
        elif self._voice is None:
            raise bad("type", f"the first message must be session.config, not {shown(kind)}")
        elif kind == "input.text":
            text = fields.get("text", "")
            if not isinstance(text, str):
                raise bad("text", f"must be a string, not {shown(text)}")
            if text:
                await self._add_text(self._utterance(self._voice), text)
        elif kind == "input.done":
            self._end_text(self._utterance(self._voice))
        else:
            raise bad("type", f"must be session.config, input.text, input.done or session.close, not {shown(kind)}")

    async def _configure(self, fields: Json, size: int) -> None:
        if self._open:
            raise bad("type", "session.config cannot come in the middle of a text; send input.done first")
        with collecting_warnings() as warnings:
            try:
                config = await parse(size, SessionConfig.model_validate, fields)
            except ValidationError as error:
                raise from_validation(error.errors()) from None
            model = await self._triton.choose(config.model, "speech", tasks=[Task.SPEAK])
            await parse(size, config.voice_parameters, model)  # refuses a bad field now, and not at the first text
        self._voice = _Voice(config, model, list(warnings))
        self._new_config_size = size

    def _utterance(self, voice: _Voice) -> _Utterance:
        """Returns the open utterance, or else opens the next."""
        if self._open is None:
            config = voice.config
            splitter = None
            if config.split_granularity != "none" or config.text_input_mode == "commitment":
                splitter = Sentences(at_clauses=config.split_granularity == "clause")
            self._open = _Utterance(self._next_index, voice, splitter, EMPTY_UTTERANCE_SIZE + self._new_config_size)
            self._next_index += 1
            self._new_config_size = 0
        return self._open

    async def _add_text(self, utterance: _Utterance, text: str) -> None:
        if utterance.has_failed:
            return
        utterance.characters += len(text)
        if utterance.characters > MAX_UTTERANCE_CHARACTERS:
            utterance.has_failed = True
            utterance.text.append("", end=True)
            raise bad("text", f"the utterance is over the limit of {MAX_UTTERANCE_CHARACTERS} characters")
        if utterance.splitter:
            for sentence in await parse(len(text), utterance.splitter.push, text, False):
                self._queue_whole(utterance, sentence)
        elif utterance.text.content:
            utterance.text.append(text)
        elif text.strip():
            utterance.text.append(text.lstrip())
            if utterance.streams_text:
                self._jobs.put_nowait(_Job(utterance, utterance.text))

    def _end_text(self, utterance: _Utterance) -> None:
        self._open = None
        self._ended.append(utterance)
        utterance.text.append("", end=True)
        if utterance.splitter:
            for sentence in utterance.splitter.push("", last=True):
                self._queue_whole(utterance, sentence)
        elif not utterance.streams_text:
            self._queue_whole(utterance, utterance.text.content)
        self._jobs.put_nowait(_Job(utterance, None))

    def _queue_whole(self, utterance: _Utterance, text: str) -> None:
        """Queues a finished text. If it is too long for one request, each of its passages counts as a sentence."""
        for passage in passages(text.rstrip()):
            self._jobs.put_nowait(_Job(utterance, passage.strip()))

    # The audio.

    async def _speak_jobs(self) -> None:
        while True:
            utterance, sentence = await self._jobs.get()
            if sentence is None:
                await self._send("session.done", utterance_index=utterance.index, total_sentences=utterance.sentences)
                self._ended.popleft()
                utterance.is_done.set()
            elif not utterance.has_failed:
                with collecting_warnings():
                    await self._speak(utterance, sentence)
            self._active_at = time.monotonic()

    async def _speak(self, utterance: _Utterance, sentence: str | GrowingText) -> None:
        """Sends one request's messages. `audio.start` goes with the first audio, so that it has the text until then."""
        config, model, config_warnings = utterance.voice
        position = {"utterance_index": utterance.index, "sentence_index": utterance.sentences}
        utterance.sentences += 1
        done: Json = {"total_bytes": 0, "error": False}
        has_started = False

        async def start_once() -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                text = sentence if isinstance(sentence, str) else sentence.content
                audio_format = {"format": config.response_format, "sample_rate": RATE, "channels": 1}
                await self._send("audio.start", **position, sentence_text=text, **audio_format)

        try:
            events = speech_events(self._triton, model, config, sentence, config.stream_audio)
            async with aclosing(encoded_chunks(events, config.response_format)) as chunks:
                async for audio, event in chunks:
                    await start_once()
                    frames = _frames(audio) if config.stream_audio else [audio]
                    for frame in frames:
                        await self._socket.send_bytes(frame)
                    done["total_bytes"] += len(audio)
                    if event.stats is not None:
                        done |= outputs_field(event)
                        if warnings := [*config_warnings, *event.stats.get("warnings", ())]:
                            done["warnings"] = list(dict.fromkeys(warnings))
        except ApiError as error:
            utterance.has_failed = True
            done["error"] = True
            await start_once()
            await self._send_error(error)
        await self._send("audio.done", **position, **done)


def _frames(audio: bytes) -> list[bytes]:
    return [audio[start : start + MAX_FRAME_BYTES] for start in range(0, len(audio), MAX_FRAME_BYTES)]


def _parse_message(message: str | bytes) -> Any:
    wire.check_count(message.encode() if isinstance(message, str) else message)
    return wire.parse_json(message, "message")


@router.websocket("/v1/audio/speech/stream")
async def speech_stream(socket: WebSocket, triton: Triton) -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect, TimeoutError):  # The timeout is that of a client which has stopped reading.
        await _Session(socket, triton).run()
