"""Qwen3-ASR, on a small random checkpoint."""

import numpy as np
import pytest
import torch

from omni_backend.runners.transcription import windows
from tests.cuda.on_gpu import on_gpu, replays
from tests.support.local import local, result
from tests.support.qwen3_asr import StockAsr, any_sound_is_speech, noise, save_random_qwen3_asr, submit, tokens_of

# A short max_model_len also bounds what a window generates, which saves the simulated device time.
SETTINGS = ["kv_cache_memory_bytes=1MiB", "max_num_seqs=2", "max_num_batched_tokens=32", "max_model_len=56"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_qwen3_asr(tmp_path_factory.mktemp("qwen3_asr"))


def test_a_batch_gives_transformers_tokens_and_its_steps_are_replayed(folder, monkeypatch):
    monkeypatch.setattr(windows, "speech_probabilities", any_sound_is_speech)
    clips = [noise(2.06), noise(0.77)]
    two_windows = np.concatenate([noise(1.024), np.zeros(64_000, np.float32), noise(1.024, 1)])
    stock = StockAsr(folder)
    with local("speech", folder, *SETTINGS) as pipeline:
        on_cpu = result(submit(pipeline, two_windows))
    with on_gpu("speech", folder, "dtype=float32", *SETTINGS) as pipeline:
        *found, windowed = map(result, [submit(pipeline, samples) for samples in [*clips, two_windows]])
        assert replays(pipeline, "asr") > 10
    for samples, answer in zip(clips, found, strict=True):
        tokens = tokens_of(answer)
        assert len(tokens) > 5 and tokens == stock.transcribe(samples)[0][: len(tokens)]
    assert len(windowed.stats["segments"]) == 2 and windowed.transcript == on_cpu.transcript


@pytest.mark.long
@pytest.mark.parametrize("setting", ["quantization=fp8", "quantization=int4", "cpu_offload=true"])
def test_in_bfloat16_each_way_to_save_memory_gives_nearly_transformers_logits(folder, monkeypatch, setting):
    monkeypatch.setattr(windows, "speech_probabilities", any_sound_is_speech)
    logits = []
    with on_gpu("speech", folder, "dtype=bfloat16", setting, *SETTINGS) as pipeline:
        head = pipeline.stages["asr"].parts.worker.runner.spec.model_runner.model.lm_head
        head.register_forward_hook(lambda module, inputs, output: logits.append(output.clone()))
        submit(pipeline, noise(2.06)).last()
    stock = StockAsr(folder)
    same, other = (stock.first_logits(samples) for samples in (noise(2.06), noise(1.0, 1)))
    error, distance = (float(torch.dist(each, same) / same.norm()) for each in (logits[0][0].cpu(), other))
    assert error < distance / 2
