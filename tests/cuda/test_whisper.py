"""Whisper, on its published weights."""

import base64

import pytest

from tests.cuda.on_gpu import cudnn_attention_plans, needs_download, on_gpu
from tests.support.local import local, result
from tests.support.sound import audio_file, samples_of, sounds_in
from tests.support.text import save_random_model

SENTENCE = "The old house has a green door."
SETTINGS = ["stages.ar.devices=cpu", "stages.ar.kv_cache_memory_bytes=1MiB", "stages.ar.max_model_len=64"]


@pytest.fixture(scope="module")
def language_model(tmp_path_factory, vocabulary):
    """The speech pipeline has one, which a transcription does not use."""
    needs_download("openai/whisper-tiny")
    needs_download("rhasspy/piper-voices", "en/en_US/john/medium/en_US-john-medium.onnx")
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", vocabulary)


@pytest.fixture(scope="module")
def on_cpu(language_model):
    with local("speech", language_model, *SETTINGS) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def recording(on_cpu):
    samples = samples_of(*sounds_in(on_cpu.submit(SENTENCE, verbatim=True, voice="john")))
    return base64.b64encode(audio_file(samples, 24000))


def transcribe(pipeline, recording, **options):
    return result(pipeline.submit("", tensors={"audio": [recording], "text_input": []}, transcribe=True, **options))


def test_the_words_and_their_times_equal_the_cpus(language_model, on_cpu, recording):
    options = {"timestamps": "word", "transcription_prompt": "A house."}
    expected = transcribe(on_cpu, recording, **options)
    with on_gpu("speech", language_model, *SETTINGS) as pipeline:
        found = transcribe(pipeline, recording, **options)
        sampled = transcribe(pipeline, recording, transcription_temperature=0.1, seed=1)
    assert found.transcript == expected.transcript
    assert found.stats["words"] == expected.stats["words"]
    assert len(found.stats["words"]) == len(SENTENCE.split())
    assert "green door" in sampled.transcript


@pytest.mark.simulated
def test_its_growing_keys_cost_no_cudnn_plan(language_model, recording):
    with on_gpu("speech", language_model, *SETTINGS, "stages.asr.dtype=bfloat16") as pipeline:
        assert "green door" in transcribe(pipeline, recording).transcript
    assert cudnn_attention_plans() == set()
