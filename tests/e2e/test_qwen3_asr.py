"""Qwen3-ASR on a real server, with a small random checkpoint and real speech."""

import base64

import numpy as np
import pytest
import soxr

from tests.support.qwen3_asr import StockAsr, save_random_qwen3_asr
from tests.support.server import Served
from tests.support.sound import audio_file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_qwen3_asr(tmp_path_factory.mktemp("qwen3_asr"))


@pytest.fixture(scope="module")
def spoken(question):
    return soxr.resample(question.samples / np.float32(32768), question.sample_rate, 16000)


@pytest.fixture(scope="module")
def server(folder):
    with Served(folder, "--set=dtype=float32", name="speech", openai=True) as running:
        yield running
        running.assert_nothing_leaks()


def test_it_streams_transformers_text(api, folder, spoken):
    file = ("a.wav", audio_file(spoken, subtype="FLOAT"))
    *deltas, done = api.audio.transcriptions.create(model="speech", file=file, language="en", stream=True)
    assert len(deltas) > 3
    assert "".join(event.delta for event in deltas) == done.text == StockAsr(folder).transcribe(spoken, "en")[1]


def test_it_transcribes_a_realtime_session(api, spoken):
    pcm = (soxr.resample(np.pad(spoken, 12_000), 16000, 24000) * 32767).astype("<i2")
    text = ""
    with api.realtime.connect(model="speech") as line:
        line.input_audio_buffer.append(audio=base64.b64encode(pcm.tobytes()).decode())
        while not (event := line.recv()).type.endswith(("completed", "failed", "error")):
            text += getattr(event, "delta", "")
    assert text and event.transcript == text


@pytest.mark.long
def test_a_stream_goes_on_when_the_worker_is_killed(server, api, spoken):
    file = ("a.wav", audio_file(np.tile(np.pad(spoken, (0, 56_000)), 25), subtype="FLOAT"))
    expected = api.audio.transcriptions.create(model="speech", file=file).text
    stream = api.audio.transcriptions.create(model="speech", file=file, stream=True)
    first = next(stream)
    killed = server.signal("speech_asr worker")
    *deltas, done = first, *stream
    assert server.processes()["speech_asr worker"].pid != killed  # The stream has waited for the new worker.
    assert "".join(event.delta for event in deltas) == done.text == expected
