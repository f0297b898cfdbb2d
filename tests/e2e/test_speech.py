"""whisper-tiny, SmolLM2 and Piper on a real server. transformers' own Whisper is the listener."""

import asyncio
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import soxr

from omni_backend.models.piper.files import locate_voices, voice_files
from omni_client import AsyncClient, Client, OmniError
from tests.support import recovery
from tests.support.server import BIN, ROOT, eventually, omni
from tests.support.sound import audio_file, samples_of

QUESTION = "What is the capital of France?"
LONG = {"prompt": "Tell me about the sea.", "temperature": 0, "min_tokens": 40, "max_tokens": 40}


def joined(events):
    return np.concatenate([event.samples for event in events])


def test_a_spoken_question_comes_back_as_speech_in_which_whisper_hears_paris(server, question, hear):
    answer = server.client.speech(audio=question.audio_files[0], temperature=0)
    assert answer.transcript == QUESTION
    assert "Paris" in answer.text and "Paris" in hear(answer.audio_files[0])
    assert list(answer.stats["stages"]) == ["asr", "ar", "tts"]


def test_a_voice_gives_the_samples_of_pipers_own_code(question):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(voice_files(locate_voices("rhasspy/piper-voices", None), None)["en_US-john-medium"])
    (theirs,) = voice.synthesize(QUESTION, SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False))
    assert np.abs(samples_of(question.audio_files[0]) - theirs.audio_float_array).max() < 1e-3


def test_sound_comes_while_the_text_is_written_and_joins_to_the_whole_answer(server):
    events = list(server.client.stream("speech", **LONG))
    whole = server.client.speech(**LONG)
    assert "".join(event.text for event in events) == whole.text
    assert np.array_equal(joined(events), whole.samples)
    first_sound = next(at for at, event in enumerate(events) if event.audio_files)
    assert any(event.text for event in events[first_sound:])
    assert [event.stats is not None for event in events].count(True) == 1


def test_sixteen_callers_each_get_their_own_voice_and_length(server):
    def speak(number):
        text = ("Yes.", "One two three, go.")[number % 2]
        return joined(server.client.stream("speech", text, verbatim=True, voice=("alloy", "john")[number // 2 % 2]))

    alone = [speak(number) for number in range(4)]
    assert len({samples.tobytes() for samples in alone}) == 4
    with ThreadPoolExecutor(16) as pool:
        assert all(np.array_equal(ours, alone[at % 4]) for at, ours in enumerate(pool.map(speak, range(16))))


@pytest.mark.parametrize(
    ("kind", "rate", "depth", "channels"),
    [
        ("WAV", 8000, "PCM_U8", 1),
        ("WAV", 96000, "PCM_24", 6),
        ("FLAC", 44100, None, 2),
        ("MP3", 44100, None, 2),
        ("OGG", 48000, "OPUS", 1),
    ],
)
def test_audio_as_users_have_it_gives_the_same_words(server, question, kind, rate, depth, channels):
    samples = soxr.resample(samples_of(question.audio_files[0]), question.sample_rate, rate)
    file = audio_file(np.stack([samples] * channels, 1), rate, kind, depth)
    assert server.client.speech(audio=file, transcribe=True, language="en").transcript == QUESTION


@pytest.mark.long
def test_a_recording_longer_than_whispers_window_is_heard_to_its_end(server):
    text = "The train left the station early in the morning. " * 14 + "Then it reached the mountain."
    spoken = server.client.speech(text, verbatim=True)
    assert len(spoken.samples) > 31 * spoken.sample_rate
    assert "mountain" in server.client.speech(audio=spoken.audio_files[0], transcribe=True).transcript


def test_speed_voices_and_n(server, question):
    quick = server.client.speech(QUESTION, verbatim=True, voice="john", speed=2, n=2)
    assert len(quick.samples) < 0.8 * len(question.samples) and len(quick.audio_files) == 2
    assert server.client.speech("Hi.", verbatim=True, voice="cori").samples.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio": b"RIFF junk"}, r"audio\[0\]: is not a sound"),
        ({"prompt": "hi", "voice": "../x"}, "voice: there is none named '../x'; the voices are en_US-ljspeech-medium"),
        ({"prompt": " "}, "text_input: is empty"),
        ({"prompt": "a" * 5000, "verbatim": True}, "text_input: has 5000 characters"),
        ({"prompt": "hi", "transcribe": True}, "transcribe: needs audio"),
        ({"prompt": "hi", "images": [b"x"]}, "image: "),
        ({"prompt": "hi", "max_audio_tokens": 5}, "max_audio_tokens: "),
        ({"audio": b"x", "language": "klingon"}, "language: "),
        ({"prompt": "hi", "session_id": "s"}, "session_id: "),
    ],
)
def test_bad_requests_are_refused(server, options, message):
    with pytest.raises(OmniError, match=f"^{message}") as error:
        server.client.speech(**options)
    assert error.value.code == "INVALID_ARG"


def test_http_asyncio_and_the_command_line(server, question, tmp_path):
    async def ask():
        async with AsyncClient(server.grpc) as client:
            return await client.speech(QUESTION, verbatim=True, voice="john")

    assert asyncio.run(ask()).audio_files == question.audio_files
    with Client(server.http) as client:
        events = list(client.stream("speech", audio=question.audio_files, transcribe=True))
    assert events[-1].transcript == "".join(event.transcript_delta for event in events) == QUESTION
    options = ["-p", "verbatim=true", "-p", "voice=john", "--url", server.grpc, "-o", tmp_path / "a.wav"]
    assert omni("generate", "--pipeline", "speech", QUESTION, *options).returncode == 0
    assert (tmp_path / "a.wav").read_bytes() == question.audio_files[0]


def test_a_conversation_takes_segments_keeps_its_cache_is_interrupted_and_expires(server, question):
    with server.client.conversation(temperature=0, max_tokens=12) as talk:
        for part in np.array_split(samples_of(question.audio_files[0]), 12):
            talk.send(audio=audio_file(part, question.sample_rate), end=False)
        talk.send()
        first = list(talk.answer())
        assert first[0].transcript == QUESTION and "Paris" in "".join(event.text for event in first)

        talk.send("And of Italy?", modalities=["text"])
        second = list(talk.answer())
        assert "Rome" in "".join(event.text for event in second)
        assert second[-1].stats["turn"] == 2
        assert second[-1].stats["stages"]["ar"]["cached_tokens"] > first[-1].num_input_tokens - 16

        talk.send("Tell me about the sea.", min_tokens=500, max_tokens=500)
        answer = talk.answer()
        next(event for event in answer if event.audio_files)
        talk.interrupt()
        assert list(answer)[-1].finish_reasons == ["abort"]
        server.assert_nothing_leaks(3)

        talk.send(audio=b"junk")
        with pytest.raises(OmniError, match="is not a sound"):
            list(talk.answer())
        talk.send("Hi", max_tokens=1)
        assert list(talk.answer())[-1].stats["turn"] == 4
        time.sleep(server.session_timeout + 0.2)
        talk.send("Hi", max_tokens=1)
        assert list(talk.answer())[-1].stats["turn"] == 1


def shared_memory(server):
    """Files, and System V segments."""
    makers = [int(line.split()[4]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    others = set(psutil.pids()) - {each.pid for each in server.processes().values()}  # such as other tests
    return len(recovery.shared_memory()), sum(maker not in others for maker in makers)


def test_a_cancel_in_mid_stream_leaks_nothing(server):
    before = shared_memory(server)
    for _ in range(3):
        stream = server.client.stream("speech", **LONG | {"min_tokens": 2000, "max_tokens": 2000})
        next(event for event in stream if event.audio_files)
        stream.close()
    server.assert_nothing_leaks()
    assert shared_memory(server) == before


@pytest.mark.parametrize("stage", ["tts", pytest.param("ar", marks=pytest.mark.long)])
def test_after_a_stage_is_killed_in_mid_stream_the_sound_goes_on_and_nothing_leaks(server, stage):
    whole, before = server.client.speech(**LONG), shared_memory(server)
    events, stream = [], server.client.stream("speech", **LONG)
    while not any(event.audio_files for event in events):
        events.append(next(stream))
    server.signal(f"speech_{stage} worker")
    events += stream
    assert "".join(event.text for event in events) == whole.text
    assert np.array_equal(joined(events), whole.samples)
    server.assert_nothing_leaks()
    eventually(lambda: shared_memory(server) == before)


def test_the_locust_file_runs_without_failures(server, tmp_path):
    options = ["--headless", "-u1", "-t4s", "--host", server.grpc, "--json-file", tmp_path / "out"]
    subprocess.run([BIN / "locust", "-f", ROOT / "load_tests/locust_speech.py", *options], check=True, timeout=60)
    assert any(row["name"] == "first sound" for row in json.loads((tmp_path / "out.json").read_text()))
