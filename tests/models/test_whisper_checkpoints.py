"""The kinds of Whisper checkpoint, and the settings of their stage, on small random models."""

import numpy as np
import pytest

from omni_backend.errors import RequestError, StartError
from omni_backend.media.voice_activity import RATE
from omni_backend.runners.transcription import windows
from tests.support.local import local
from tests.support.whisper import HOUSE, Library, Steps, runner_of, save_random_whisper, say, transcribe

NOISE = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32)
ENGLISH_ONLY = {"is_multilingual": False, "lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, 50363]]}


@pytest.fixture
def noise_is_speech(monkeypatch):
    monkeypatch.setattr(windows, "speech_probabilities", np.ones_like)


@pytest.fixture(scope="module")
def multilingual(tmp_path_factory):
    return save_random_whisper(tmp_path_factory.mktemp("whisper"))


def first_window(pipeline, monkeypatch, **options):
    steps = Steps(pipeline, monkeypatch)
    transcribe(pipeline, NOISE, **options)
    return steps.encoded[0]


def test_an_english_model_gets_no_language_or_task_and_refuses_others(tmp_path, monkeypatch, noise_is_speech):
    folder = save_random_whisper(tmp_path, **ENGLISH_ONLY)
    with local("speech", folder, "block_size=7") as pipeline:
        Library(folder).assert_same_tokens(first_window(pipeline, monkeypatch, language="en-GB"))
        with pytest.raises(RequestError, match="translate: this model knows only English"):
            transcribe(pipeline, NOISE, translate=True)
        with pytest.raises(RequestError, match="language: this model does not know"):
            transcribe(pipeline, NOISE, language="de")


def test_a_distilled_model_may_name_its_language_and_its_teachers_heads(tmp_path, monkeypatch, noise_is_speech):
    folder = save_random_whisper(tmp_path, language="<|fr|>", alignment_heads=[[1, 0], [10, 12]])
    with local("speech", folder) as pipeline:
        state = first_window(pipeline, monkeypatch)
        with pytest.raises(RequestError, match="timestamps: this checkpoint names no alignment_heads"):
            transcribe(pipeline, NOISE, timestamps="word")
    assert state.language == "fr"
    Library(folder).assert_same_tokens(state, task="transcribe")


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_decoder_is_smaller_and_replays_from_a_graph(multilingual, quantization, noise_is_speech):
    with local("speech", multilingual, f"quantization={quantization}") as pipeline:
        transcribe(pipeline, NOISE, timestamps="word")
        spec = runner_of(pipeline).spec
    layer_floats = 8 * 128 * 128  # the layer's matrices, without the encoder's keys and values
    assert max(spec.model_runner.model.block_sizes) < 4 * layer_floats / 2
    assert spec.model_runner.replays > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_model_len=100", "max_model_len: each of Whisper's windows takes 124 tokens"),
        ("max_num_batched_tokens=99", "max_num_batched_tokens: a window's first step takes 100 tokens"),
        ("kv_cache_memory_bytes=200000", "cannot hold one request of 124 tokens in 1 sequence.s.; raise it to 262144$"),
        pytest.param("tensor_parallel_size=2", "Whisper cannot be split", marks=pytest.mark.long),
    ],
    ids=["length", "budget", "pool", "ranks"],
)
def test_settings_with_which_no_window_could_run_are_refused(multilingual, setting, message):
    with pytest.raises(StartError, match=message):
        local("speech", multilingual, setting)


@pytest.mark.long
def test_whisper_tiny_en_gives_the_tokens_of_transformers(monkeypatch):
    with local("speech", "openai/whisper-tiny.en") as pipeline:
        steps = Steps(pipeline, monkeypatch)
        found = transcribe(pipeline, say(HOUSE), timestamps="word")
    assert [word["word"] for word in found.stats["words"]] == HOUSE.split()
    Library("openai/whisper-tiny.en").assert_same_tokens(steps.encoded[0])
