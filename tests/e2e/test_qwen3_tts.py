"""Qwen3-TTS's two stages on a real server."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from httpx2 import Client as Http
from httpx2 import RemoteProtocolError

from omni_backend.bench.published_tts import FRAME_SAMPLES
from tests.support.qwen3_tts import ASKS, assert_same_samples
from tests.support.server import Served
from tests.support.sound import samples_of

FIRST_SEGMENT = 52  # characters, which are enough for some frames, and too few for the 30th


def through_the_gateway(server, ask):
    fields = {"voice_temperature": 0, "max_new_tokens": ask.frames, **ask.parameters}
    if ask.clone:
        fields["ref_audio"] = f"data:audio/wav;base64,{base64.b64encode(ask.file()).decode()}"
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused") as api:
        voice = fields.pop("voice", "alloy")
        speech = api.audio.speech.create(
            model="speech", input=ask.text, voice=voice, response_format="wav", extra_body=fields
        )
    return samples_of(speech.content)


def assert_cut_audio_fails(server, ask):
    """The transcript leaves room in `max_model_len` for only a few frames."""
    recording = base64.b64encode(ask.file()).decode()
    body = {"model": "speech", "input": "a", "voice_temperature": 0, "max_new_tokens": 100}
    body |= {"ref_audio": recording, "ref_text": "1" * 224, "non_streaming_mode": True}
    cause = "the audio is incomplete: max_model_len: "
    with Http(base_url=server.gateway, timeout=60, trust_env=False) as http:
        whole = http.post("/v1/audio/speech", json=body | {"stream": False})
        assert whole.status_code == 500 and cause in whole.text
        events = http.post("/v1/audio/speech", json=body | {"stream_format": "sse"}).text
        assert cause in events and "speech.audio.done" not in events
        with pytest.raises(RemoteProtocolError):
            http.post("/v1/audio/speech", json=body)


def with_a_kill(server, ask, stage):
    """The worker is killed while the audio has begun and the text has not ended."""
    options = ask.options() | ({"ref_audio": ask.file()} if ask.clone else {})
    with server.client.conversation(**options) as talk:
        talk.send(ask.text[:FIRST_SEGMENT], end=False)
        events = talk.answer()
        first = next(event for event in events if event.audio_files)
        server.signal(f"speech_{stage} worker")
        talk.send(ask.text[FIRST_SEGMENT:])
        return samples_of(*(file for event in [first, *events] for file in event.audio_files))


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("clone, long text", ["talker"]),
        pytest.param("clone, long text", ["code2wav"], marks=pytest.mark.long),
        pytest.param("streaming", ["talker", "code2wav"], marks=pytest.mark.long),
        pytest.param("design, streaming", ["talker", "code2wav"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_it_equals_the_reference_also_when_a_worker_is_killed(tts_folders, stock_tts, name, stages):
    checkpoint = ASKS[name].checkpoint
    asks = {name: ask for name, ask in ASKS.items() if ask.checkpoint == checkpoint}
    expected = {name: ask.stock(stock_tts, tts_folders)[1] for name, ask in asks.items()}
    settings = ["--set=dtype=float32", "--set=max_model_len=256", "--set=request_timeout=60"]
    with Served(tts_folders[checkpoint], *settings, name="speech", openai=True) as server, ThreadPoolExecutor() as pool:
        spoken = pool.map(lambda ask: through_the_gateway(server, ask), asks.values())
        for ours, theirs in zip(spoken, expected.values(), strict=True):
            assert_same_samples(ours, theirs)
        assert len(expected[name]) >= 30 * FRAME_SAMPLES
        if checkpoint == "base":
            assert_cut_audio_fails(server, asks[name])
        for stage in stages:
            assert_same_samples(with_a_kill(server, asks[name], stage), expected[name])
            assert server.metric("omni_stage_restarts_total", stage=stage) == 1
        server.assert_nothing_leaks()
