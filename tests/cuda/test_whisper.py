"""Whisper: a small random one on our kernels, and whisper-tiny with its published weights."""

import threading

import numpy as np
import pytest

from omni_backend.media.voice_activity import FRAME, RATE
from omni_backend.runners.transcription import windows
from tests.cuda.conftest import SIMULATED
from tests.cuda.on_gpu import cudnn_attention_plans, needs_download, on_gpu, replays, watch_waits
from tests.support.local import local, result
from tests.support.whisper import (
    HOUSE,
    TINY,
    Library,
    Steps,
    save_random_whisper,
    say,
    steps_once_all_arrive,
    submit,
    transcribe,
)

FEW_WINDOWS = "max_num_seqs=2"


@pytest.fixture(scope="module")
def sentence():
    needs_download(TINY)
    needs_download("rhasspy/piper-voices", "en/en_US/john/medium/en_US-john-medium.onnx")
    return say(HOUSE)


def test_windows_share_graphs_and_give_the_tokens_of_transformers_with_one_wait_a_step(tmp_path, monkeypatch):
    needs_download(TINY)
    folder = save_random_whisper(tmp_path)
    monkeypatch.setattr(windows, "speech_probabilities", np.ones_like)
    noises = [np.random.default_rng(length).normal(0, 0.1, length).astype(np.float32) for length in (RATE, 5000)]
    with local("speech", folder) as pipeline, monkeypatch.context() as patch:
        on_cpu = Steps(pipeline, patch)
        transcribe(pipeline, noises[0], timestamps="word")
    with on_gpu("speech", folder, FEW_WINDOWS) as pipeline:
        steps, _ = steps_once_all_arrive(pipeline, monkeypatch, 2)
        waits = watch_waits(monkeypatch)
        for responses in [submit(pipeline, noise, timestamps="word") for noise in noises]:
            result(responses)
        assert replays(pipeline, "asr") > 0
        assert pipeline.stages["asr"].parts.worker.cache.memory.nbytes < 1 << 30  # it leaves the GPU to other stages
    assert steps.largest == 2
    assert max(map(len, waits)) <= 1
    library = Library(folder)
    for state in steps.encoded:
        library.assert_same_tokens(state, task="transcribe")
    (longer,) = (state for state in steps.encoded if len(state.window.samples) == RATE)
    assert longer.chosen.times and longer.chosen.times == on_cpu.encoded[0].chosen.times


def test_a_long_recordings_speech_is_detected_beside_the_steps(tmp_path, monkeypatch):
    needs_download(TINY)
    threads = set()

    def detect(samples):
        threads.add(threading.current_thread().name.partition("_")[0])
        return np.ones(len(samples) // FRAME + 1)

    monkeypatch.setattr(windows, "speech_probabilities", detect)
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * RATE).astype(np.float32)
    with on_gpu("speech", save_random_whisper(tmp_path), FEW_WINDOWS, "kernels=torch") as pipeline:
        steps = Steps(pipeline, monkeypatch)
        transcribe(pipeline, noise)
    assert threads == {"omni-audio"}
    assert steps.encoded[-1].window.end == len(noise)


@pytest.mark.long
def test_with_offloaded_blocks_it_gives_the_tokens_of_transformers(tmp_path, monkeypatch):
    needs_download(TINY)
    folder = save_random_whisper(tmp_path)
    monkeypatch.setattr(windows, "speech_probabilities", np.ones_like)
    with on_gpu("speech", folder, FEW_WINDOWS, "cpu_offload=true", "kernels=torch") as pipeline:
        steps = Steps(pipeline, monkeypatch)
        transcribe(pipeline, np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32), timestamps="word")
    Library(folder).assert_same_tokens(steps.encoded[0], task="transcribe")


def test_the_words_and_their_times_equal_the_cpus(sentence):
    options = {"timestamps": "word", "transcription_prompt": "A house."}
    with local("speech", TINY) as pipeline:
        expected = transcribe(pipeline, sentence, **options)
    kernels = "torch" if SIMULATED else "triton"  # whisper-tiny's encoder is too large for the kernels' interpreter
    with on_gpu("speech", TINY, FEW_WINDOWS, f"kernels={kernels}") as pipeline:
        found = transcribe(pipeline, sentence, **options)
        sampled = transcribe(pipeline, sentence, transcription_temperature=0.1, seed=1)
    assert found.transcript == expected.transcript
    assert found.stats["words"] == expected.stats["words"]
    assert len(found.stats["words"]) == len(HOUSE.split())
    assert "green door" in sampled.transcript


@pytest.mark.simulated
def test_in_plain_torch_its_growing_keys_cost_no_cudnn_plan(sentence):
    with on_gpu("speech", TINY, FEW_WINDOWS, "dtype=bfloat16", "kernels=torch") as pipeline:
        assert "green door" in transcribe(pipeline, sentence).transcript
    assert cudnn_attention_plans() == set()
