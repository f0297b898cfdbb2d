"""The speech WebSocket's deadlines and bounds, with a stand-in for Triton."""

import asyncio
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from omni_backend.gateway import middleware, speech_stream
from omni_backend.gateway.backend import Backend, Model
from omni_backend.media.wav import wav_header
from omni_client import Result
from tests.support.server import eventually
from tests.support.speech_socket import audio_in, send, until
from tests.support.stand_in_gateway import ThreadedGateway

STREAMED = {"response_format": "pcm", "stream_audio": True}


def sound(size):
    return [wav_header(24000, size) + bytes(size)]


@pytest.fixture(scope="module")
def gateway():
    """The voice waits until `go_on` is set. It then gives `chunks` chunks of `chunk_bytes` each."""
    voice = SimpleNamespace(go_on=threading.Event(), running=0)

    async def pipelines(self):
        return [Model("speech", "speech")]

    async def describe(self, pipeline):
        self._descriptions[pipeline] = {"roles": ["speak"], "inputs": [], "main_outputs": ["audio_output"]}

    async def stream(self, model, prompt, parameters):
        if "health_check" in parameters:
            yield Result(stats={})
            return
        voice.running += 1
        try:
            while not voice.go_on.is_set():
                await asyncio.sleep(0.005)
            for _ in range(voice.chunks):
                await asyncio.sleep(voice.chunk_seconds)
                yield Result(audio_files=sound(voice.chunk_bytes))
            voice.texts.append(prompt if isinstance(prompt, str) else "".join([part async for part in prompt]))
            yield Result(stats={"stages": {}})
        finally:
            voice.running -= 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "_pipelines", pipelines)
        patch.setattr(Backend, "_describe", describe)
        patch.setattr(Backend, "_stream_with_retry", stream)
        running = ThreadedGateway().start()
        voice.url = f"{running.url.replace('http', 'ws', 1)}/v1/audio/speech/stream"
        yield voice
        running.stop()


@pytest.fixture
def voice(gateway):
    gateway.texts = []
    gateway.chunks = 1
    gateway.chunk_bytes = 2
    gateway.chunk_seconds = 0
    gateway.go_on.set()
    yield gateway
    eventually(lambda: not gateway.running, 30)


@contextmanager
def session(voice, **config):
    with connect(voice.url, proxy=None, close_timeout=0.1, max_queue=1, compression=None) as socket:
        send(socket, "session.config", **config)
        yield socket


def say(socket, text):
    send(socket, "input.text", text=text)
    send(socket, "input.done")


def assert_times_out(socket, seconds):
    assert until(socket, "error")[-1]["message"] == f"no message has come for {seconds} s"
    with pytest.raises(ConnectionClosedOK):
        socket.recv(5)


def test_a_socket_without_a_config_is_closed(voice, monkeypatch):
    monkeypatch.setattr(speech_stream, "CONFIG_SECONDS", 0.05)
    with connect(voice.url, proxy=None) as socket:
        assert_times_out(socket, 0.05)


def test_an_idle_socket_is_closed_and_its_unfinished_text_is_stopped(voice, monkeypatch):
    monkeypatch.setattr(speech_stream, "IDLE_SECONDS", 0.2)
    with session(voice, **STREAMED) as socket:
        send(socket, "input.text", text="Never ended ")
        assert_times_out(socket, 0.2)


def test_a_client_that_listens_is_not_idle(voice, monkeypatch):
    monkeypatch.setattr(speech_stream, "IDLE_SECONDS", 0.5)
    voice.chunks = 40
    voice.chunk_seconds = 0.02
    with session(voice, **STREAMED) as socket:
        say(socket, "A long answer.")
        assert len(audio_in(until(socket, "session.done"))) == 80
        send(socket, "input.done")
        assert [message["type"] for message in until(socket, "session.done")] == ["session.done"]


def test_a_client_that_stops_reading_has_its_speech_stopped(voice, monkeypatch):
    monkeypatch.setattr(middleware, "STALL_SECONDS", 0.2)
    voice.chunks = 10_000
    voice.chunk_bytes = 4 << 20
    with session(voice, **STREAMED) as socket:
        say(socket, "Hello.")
        until(socket, "bytes")
        eventually(lambda: not voice.running, 30)
    assert not voice.texts


def test_pings_and_a_close_are_noticed_while_much_waits_to_be_spoken(voice):
    """Clients and uvicorn drop a connection whose pings have no answer for 20 s."""
    voice.go_on.clear()
    with session(voice, split_granularity="sentence") as socket:
        for _ in range(3):
            say(socket, "Here is a sentence. " * 100)
            send(socket, "session.config", split_granularity="sentence")
        time.sleep(0.1)
        assert socket.ping().wait(5)
        assert voice.running


def test_messages_are_left_unread_while_too_much_waits_and_none_is_lost(voice, monkeypatch):
    monkeypatch.setattr(speech_stream, "MAX_WAITING_SIZE", 5000)
    voice.go_on.clear()
    texts = [str(number) * 1000 for number in range(10)]
    with session(voice) as socket:
        for text in texts:
            say(socket, text)
        send(socket, "unknown")
        with pytest.raises(TimeoutError):
            socket.recv(0.2)
        voice.go_on.set()
        until(socket, "error")
        eventually(lambda: voice.texts == texts, 5)


def test_a_long_text_that_is_not_streamed_comes_in_several_files(voice):
    text = "Here is a sentence. " * 400
    with session(voice) as socket:
        say(socket, text)
        assert until(socket, "session.done")[-1]["total_sentences"] == 3
    assert " ".join(voice.texts) == text.strip()


def test_streamed_audio_fits_the_frames_that_a_stock_client_accepts(voice):
    voice.chunk_bytes = 3 << 20
    with session(voice, **STREAMED) as socket:
        say(socket, "Slowly.")
        assert len(audio_in(until(socket, "session.done"))) == 3 << 20
