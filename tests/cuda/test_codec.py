"""The codecs and the voice encoder, against the CPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omni_backend.bench.published_tts import qwen3_tts
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.qwen3_tts import codec
from omni_backend.models.qwen3_tts.voice_encoder import VoiceEncoder
from omni_backend.ops.device import MemoryMeter
from omni_backend.ops.registry import choose_ops
from tests.cuda.conftest import SIMULATED
from tests.cuda.published_shapes import CODECS, check
from tests.simulated_cuda.state import record
from tests.support.codec import (
    CONV_SIZES,
    Caller,
    assert_conv_equals_torchs,
    assert_same_sound,
    joined,
    load_codec,
    random_codes,
    run_steps,
)
from tests.support.kernels import DEVICE, FAST, PLAIN
from tests.support.qwen3_tts import recording


@pytest.fixture(scope="module")
def folder(tts_folders):
    return tts_folders["base"]


def captured(runner, requests):
    runner.capture(None, SimpleNamespace(max_running=requests, max_num_batched_tokens=requests))
    return runner


@pytest.mark.checks_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", CONV_SIZES, ids=str)
def test_the_convolutions_kernels_equal_torchs(sizes, dtype):
    ops = choose_ops(replace(FAST, dtype=dtype), 64)
    assert_conv_equals_torchs(ops, DEVICE, dtype, sizes, sequences=3, rows=47, has_snake=sizes[0] != 32)


@pytest.mark.long
@pytest.mark.checks_kernels
@pytest.mark.parametrize("model", CODECS)
def test_no_kernel_falls_back_at_the_published_shapes(model):
    causes = check(CODECS[model], replace(FAST, dtype=torch.bfloat16))
    assert causes == dict.fromkeys(["add_rms_norm", "rope_store", "streaming_conv"])


@pytest.mark.checks_kernels
def test_on_its_kernels_and_without_graphs_it_gives_the_cpus_samples(folder):
    caller = Caller(random_codes(2), (1,))
    (expected,) = run_steps(load_codec(folder, PLAIN), PLAIN, [caller])
    assert_same_sound(run_steps(load_codec(folder, FAST), FAST, [caller])[0], joined(expected))


def test_from_graphs_a_mixed_batch_gives_the_cpus_samples(folder):
    runner = captured(load_codec(folder, FAST), requests=4)
    callers = [
        Caller(random_codes(15), (1, 1, 2, 4, 8)),  # its last chunk is padded
        Caller(random_codes(15, 1), (1, 7), ends_apart=True),  # these chunks are cut
        Caller(random_codes(3, 2), (1, 2), context=random_codes(29, 3)),
    ]
    expected = run_steps(load_codec(folder, PLAIN), PLAIN, callers)
    for ours, theirs in zip(run_steps(runner, FAST, callers), expected, strict=True):
        assert_same_sound(ours, joined(theirs))
    assert not record.cudnn_plans


@pytest.mark.simulated
def test_a_step_is_one_replay_and_one_wait_for_any_number_of_requests(folder, monkeypatch):
    monkeypatch.setattr("omni_backend.runners.codec.graphs.LENGTHS", (1,))
    monkeypatch.setattr("omni_backend.runners.codec.graphs.BATCH_SIZES", (1, 4))
    runner = captured(load_codec(folder, FAST), requests=4)
    launches = []
    for requests in (1, 4):
        record.clear()
        run_steps(runner, FAST, [Caller(random_codes(1, seed), (1,)) for seed in range(requests)])
        launches.append(list(record.launches))
        assert len(record.waits) == 1
    assert launches[0] == launches[1] and launches[0].count("graph replay") == 1 and len(launches[0]) == 5


@pytest.mark.long
def test_at_the_published_size_the_plan_covers_its_peak(tmp_path, monkeypatch):
    if SIMULATED:  # a CPU computes all that is captured
        monkeypatch.setattr("omni_backend.runners.codec.decoder.GPU_PASS_FRAMES", 25)
    monkeypatch.setattr("omni_backend.runners.codec.graphs.BATCH_SIZES", (1,))
    monkeypatch.setattr("omni_backend.runners.codec.runner.GPU_SATURATION", 1)
    monkeypatch.setattr("omni_backend.runners.codec.runner.CACHED_VOICES", 0)
    placement = replace(FAST, dtype=torch.bfloat16)
    meter = MemoryMeter(DEVICE)
    before = meter.reset()
    runner = codec.load(Checkpoint(qwen3_tts(tmp_path), dummy=True), None, placement, StageConfig(max_num_seqs=1))
    meter.reset()
    run_steps(captured(runner, requests=1), placement, [Caller(random_codes(25, groups=16), (25,))])
    assert meter.peak() - before < runner.spec.weight_bytes + runner.spec.workspace_bytes


def test_a_recording_gets_the_cpus_codes_and_embedding_without_a_cudnn_plan(folder):
    samples = recording(1.37)
    on_cpu = VoiceEncoder(Checkpoint(folder), PLAIN)
    on_gpu = VoiceEncoder(Checkpoint(folder), FAST)
    np.testing.assert_array_equal(on_gpu.codes(samples).cpu(), on_cpu.codes(samples))
    np.testing.assert_allclose(on_gpu.embedding(samples).cpu(), on_cpu.embedding(samples), atol=1e-4)
    assert not record.cudnn_plans
