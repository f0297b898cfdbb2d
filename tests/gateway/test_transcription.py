"""Streamed transcripts and transcription sessions, with the official `openai` package and a stand-in for Triton."""

import asyncio
import base64
import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from httpx2 import Client
from openai.types.audio import TranscriptionStreamEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from omni_backend.gateway.backend import Backend, Model
from omni_backend.gateway.realtime import connection, transcription
from omni_backend.media.wav import read_wav
from omni_client import OmniError, Result
from tests.gateway.test_turns import loud, sound
from tests.support.server import eventually
from tests.support.stand_in_gateway import ThreadedGateway

ROLES = {"speech": ["transcribe", "generate", "speak"], "asr": ["transcribe"], "text": ["generate"]}
PARTS = ["Good", " morning", "."]
TRANSCRIPT = "conversation.item.input_audio_transcription"
MANUAL = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}
STOCK_SETTINGS = {
    "livekit": {
        "transcription": {"model": "speech", "language": "en"},
        "turn_detection": {
            "type": "server_vad",
            "threshold": 0.5,
            "prefix_padding_ms": 600,
            "silence_duration_ms": 350,
        },
        "noise_reduction": {"type": "near_field"},
    },
    "pipecat": {
        "transcription": {"model": "gpt-realtime-whisper", "language": "en", "delay": "low"},
        "turn_detection": None,
    },
}
validate = TypeAdapter(RealtimeServerEvent).validate_python


@pytest.fixture(scope="module")
def gateway():
    """Each transcript is `PARTS`. It pauses after the first until `go_on` is set. The prompt "fail" fails there."""
    seen = SimpleNamespace(go_on=threading.Event(), requests=[], running=0)

    async def pipelines(self):
        return [Model(name, "text" if name == "text" else "speech") for name in ROLES]

    async def describe(self, pipeline):
        self._descriptions[pipeline] = {"roles": ROLES[pipeline], "inputs": [], "main_outputs": []}

    async def stream(self, model, prompt, parameters):
        if "health_check" in parameters:
            yield Result(stats={})
            return
        if parameters.get("language") == "xx":
            raise OmniError("language: is unknown", "INVALID_ARG", field="language")
        seen.requests.append(parameters | {"model": model})
        seen.running += 1
        try:
            yield Result(transcript_delta=PARTS[0])
            while not seen.go_on.is_set():
                await asyncio.sleep(0.005)
            if parameters.get("transcription_prompt") == "fail":
                raise OmniError("a stage died", "UNAVAILABLE")
            yield Result(transcript_delta=PARTS[1])
            stats = {"language": "english", "warnings": ["transcription_prompt: is long"]}
            yield Result(transcript_delta=PARTS[2], transcript="".join(PARTS), stats=stats)
        finally:
            seen.running -= 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "_pipelines", pipelines)
        patch.setattr(Backend, "_describe", describe)
        patch.setattr(Backend, "_stream_with_retry", stream)
        patch.setattr(connection, "VoiceActivity", lambda: loud)
        running = ThreadedGateway().start()
        seen.url = running.url
        seen.config = running.config
        with openai.OpenAI(base_url=f"{running.url}/v1", api_key="unused", max_retries=0, timeout=20) as seen.api:
            yield seen
        running.stop()


@pytest.fixture
def triton(gateway):
    gateway.requests.clear()
    gateway.go_on.set()
    return gateway


def test_a_delta_arrives_before_the_transcript_is_finished(triton):
    triton.go_on.clear()
    stream = triton.api.audio.transcriptions.create(model="asr", file=b"a", stream=True, response_format="verbose_json")
    first = next(stream)
    triton.go_on.set()
    *deltas, done = [TypeAdapter(TranscriptionStreamEvent).validate_python(each.to_dict()) for each in [first, *stream]]
    assert [event.delta for event in deltas] == PARTS
    assert (done.type, done.text, done.language) == ("transcript.text.done", "Good morning.", "english")
    assert done.warnings == ["prompt: is long"]


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_a_stream_can_be_read_as_vllms_clients_do(triton, route):
    form = {"stream": "true", "stream_include_usage": "true", "stream_continuous_usage_stats": "true"}
    with Client(trust_env=False) as http:
        body = http.post(f"{triton.url}/v1/audio/{route}", data=form, files={"file": b"a"}).text
    *chunks, last = [message.removeprefix("data: ") for message in body.strip().split("\n\n")]
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert [choice["delta"]["content"] for choice in choices] == [*PARTS, ""]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "stop"]
    assert last == "[DONE]"
    assert triton.requests[0]["translate"] == (route == "translations")


def test_a_stream_is_refused_with_a_status_and_fails_later_with_an_event(triton):
    with pytest.raises(openai.BadRequestError, match="language: is unknown"):
        triton.api.audio.transcriptions.create(model="asr", file=b"a", stream=True, language="xx")
    stream = triton.api.audio.transcriptions.create(model="asr", file=b"a", stream=True, prompt="fail")
    assert next(stream).delta == PARTS[0]
    with pytest.raises(openai.APIError, match="a stage died"):
        next(stream)


def connect(triton, **options):
    return triton.api.realtime.connect(extra_query={"intent": "transcription"}, **options)


def until(line, kind, count=1):
    """Each event is checked against the client's own types."""
    events = []
    while len(of_type(events, kind)) < count:
        events.append(validate(json.loads(line._connection.recv(20))))
        assert kind == "error" or events[-1].type != "error", events[-1]
    return events


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def append(line, audio, size=480_001):
    for start in range(0, len(audio), size):
        line.input_audio_buffer.append(audio=base64.b64encode(audio[start : start + size]).decode())


def audio_received(triton):
    return [read_wav(request["audio"][0])[0] for request in triton.requests]


def test_speech_is_detected_while_an_earlier_turn_is_transcribed_and_transcripts_keep_their_order(triton):
    triton.go_on.clear()
    with connect(triton) as line:
        assert until(line, "session.created")[0].session.type == "transcription"
        append(line, sound(400, 500, 700, 500, 700))
        events = until(line, "input_audio_buffer.committed", count=2)
        triton.go_on.set()
        events += until(line, "conversation.item.done", count=2)
    first, second = of_type(events, "input_audio_buffer.committed")
    assert (first.previous_item_id, second.previous_item_id) == (None, first.item_id)
    started = of_type(events, "input_audio_buffer.speech_started")
    assert [event.item_id for event in started] == [first.item_id, second.item_id]
    texts = [
        (event.item_id, getattr(event, "delta", None) or event.transcript)
        for event in events
        if event.type.startswith(TRANSCRIPT)
    ]
    assert texts == [(item.item_id, text) for item in (first, second) for text in (*PARTS, "Good morning.")]
    assert not any(event.type.startswith("response") for event in events)


def test_an_item_has_the_settings_of_its_commit_and_a_failed_one_ends_no_session(triton):
    with connect(triton) as line:
        line.session.update(session=MANUAL)
        for settings in ({"prompt": "fail"}, {"prompt": "Names", "language": "de", "model": "asr"}):
            line.session.update(session={"type": "transcription", "audio": {"input": {"transcription": settings}}})
            append(line, sound(0, 200))
            line.input_audio_buffer.commit()
        events = until(line, f"{TRANSCRIPT}.completed")
        assert of_type(events, f"{TRANSCRIPT}.failed")[0].error.message == "a stage died"
        assert events[-1].usage.seconds == pytest.approx(0.2, abs=0.01)
        line.response.create()
        assert "takes no response.create" in until(line, "error")[-1].error.message
        line.input_audio_buffer.commit()
        assert until(line, "error")[-1].error.code == "input_audio_buffer_commit_empty"
        line.session.update(session={"type": "realtime"})
        assert until(line, "error")[-1].error.param == "type"
    sent = [(each["model"], each["transcription_prompt"], each.get("language")) for each in triton.requests]
    assert sent == [("speech_stream", "fail", None), ("asr_stream", "Names", "de")]


@pytest.mark.parametrize("detects", [False, True], ids=["manual", "server_vad"])
def test_speech_without_a_pause_is_cut_where_it_is_quietest_and_none_is_lost(triton, detects):
    audio = sound(0, *[4000, 400] * 30, 1000)
    with connect(triton) as line:
        if not detects:
            line.session.update(session=MANUAL)
        append(line, audio)
        line.input_audio_buffer.commit()
        line.input_audio_buffer.clear()
        items = of_type(until(line, "input_audio_buffer.cleared"), "input_audio_buffer.committed")
        eventually(lambda: len(triton.requests) == len(items))
    *cut, _ = pieces = audio_received(triton)
    assert b"".join(pieces) == audio
    assert cut and all(not np.frombuffer(piece, "<i2")[-2000:].any() for piece in cut)
    assert max(map(len, pieces)) <= (30 if detects else 120) * 48_000


def test_a_session_stops_reading_while_items_wait_and_closing_it_cancels_them(triton):
    triton.go_on.clear()
    held = transcription.MAX_WAITING_ITEMS + 2  # One is being transcribed, and one waits for room.
    with connect(triton) as line:
        line.session.update(session=MANUAL)
        for _ in range(held + 1):
            append(line, sound(0, 100))
            line.input_audio_buffer.commit()
        until(line, "input_audio_buffer.committed", count=held)
        with pytest.raises(TimeoutError):
            while True:
                assert "committed" not in line._connection.recv(0.3)
        triton.go_on.set()
        until(line, "conversation.item.done", count=held + 1)

        triton.go_on.clear()
        append(line, sound(0, 100))
        line.input_audio_buffer.commit()
        until(line, f"{TRANSCRIPT}.delta")
        assert triton.running == 1
    eventually(lambda: not triton.running)


def test_a_session_waits_for_a_pong_that_is_behind_unread_audio(triton, monkeypatch):
    """The server's intervals run 100 times faster, so the session stalls for two minutes."""
    for name in ("ws_ping_interval", "ws_ping_timeout"):
        monkeypatch.setattr(triton.config, name, getattr(triton.config, name) / 100)
    triton.go_on.clear()
    with connect(triton) as line:
        line.session.update(session=MANUAL)
        for _ in range(12):
            append(line, sound(0, 100))
            line.input_audio_buffer.commit()
            time.sleep(0.1)
        triton.go_on.set()
        until(line, "conversation.item.done", count=12)


def test_a_session_keeps_its_audio_settings_when_it_changes_its_type(triton):
    audio_in = {"format": {"type": "audio/pcmu"}, "transcription": {"language": "de"}, "turn_detection": None}
    with triton.api.realtime.connect(model="speech") as line:
        line.session.update(session={"type": "realtime", "audio": {"input": audio_in}})
        line.session.update(session={"type": "transcription"})
        kept = until(line, "session.updated", count=2)[-1].session.audio.input
    assert (kept.format.type, kept.transcription.language, kept.turn_detection) == ("audio/pcmu", "de", None)


def test_a_model_that_only_transcribes_needs_no_intent_and_a_conversation_can_change_its_type(triton):
    with triton.api.realtime.connect(model="asr") as line:
        assert until(line, "session.created")[0].session.audio.input.transcription.model == "asr"
    with triton.api.realtime.connect(model="speech") as line:
        append(line, sound(100))
        line.session.update(session=MANUAL)
        assert "cannot change" in until(line, "error")[-1].error.message
        line.input_audio_buffer.clear()
        line.session.update(session={"type": "transcription"})
        append(line, sound(400, 500, 700))
        events = until(line, "conversation.item.done")
        assert of_type(events, "session.updated")[0].session.type == "transcription"
        line.input_audio_buffer.clear()
        assert len(until(line, "input_audio_buffer.cleared")) == 1  # No response has begun.
    with triton.api.realtime.connect(model="text") as line:
        line.session.update(session=MANUAL)
        assert "cannot transcribe" in until(line, "error")[-1].error.message
    with pytest.raises(Exception, match="400"):
        connect(triton, model="text").enter()


def test_a_client_of_a_model_that_has_no_turn_detection_at_openai_commits_by_itself(triton):
    heard = {"transcription": {"model": "gpt-realtime-whisper"}}
    with connect(triton) as line:
        line.session.update(session={"type": "transcription", "audio": {"input": heard}})
        line.session.update(session={"type": "transcription", "audio": {"input": heard | {"turn_detection": {}}}})
        manual, detecting = of_type(until(line, "session.updated", count=2), "session.updated")
    assert manual.session.audio.input.turn_detection is None and "gpt-realtime-whisper" in manual.warnings[0]
    assert detecting.session.audio.input.turn_detection.type == "server_vad"


@pytest.mark.parametrize("client", STOCK_SETTINGS)
def test_what_a_stock_client_sends_is_taken(triton, client):
    settings = {"format": {"type": "audio/pcm", "rate": 24000}, **STOCK_SETTINGS[client]}
    with connect(triton) as line:
        line.session.update(session={"type": "transcription", "audio": {"input": settings}})
        append(line, sound(700, 500, 700), size=2400)
        if settings["turn_detection"] is None:
            line.input_audio_buffer.commit()
        assert until(line, f"{TRANSCRIPT}.completed")[-1].transcript == "Good morning."
    assert triton.requests[0]["language"] == "en"


def test_the_beta_protocols_session_works(triton):
    session = {"input_audio_format": "g711_ulaw", "input_audio_transcription": {"language": "fr"}}
    api = triton.api.with_options(websocket_base_url=f"{triton.url.replace('http', 'ws')}/v1")
    with api.beta.realtime.connect(model="speech", extra_query={"intent": "transcription"}) as line:
        assert line.recv().type == "transcription_session.created"
        line.transcription_session.update(session=session | {"turn_detection": None})
        updated = line.recv()
        append(line, bytes(8000))
        line.input_audio_buffer.commit()
        events = [line.recv() for _ in range(6)]
    assert (updated.type, updated.session.input_audio_format) == ("transcription_session.updated", "g711_ulaw")
    assert updated.session.turn_detection is None
    assert [event.type.rpartition(".")[2] for event in events] == ["committed", "created", *["delta"] * 3, "completed"]
    assert events[-1].usage.seconds == pytest.approx(1, abs=0.05)
    assert triton.requests[0]["language"] == "fr"
