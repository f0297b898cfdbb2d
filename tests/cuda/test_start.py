"""A stage's start on a GPU: the check of its kernels, the weights that it keeps, and its errors."""

import logging
import re

import psutil
import pytest
import torch

from omni_backend.bench import published
from omni_backend.errors import StartError
from omni_backend.launch import doctor
from omni_backend.models.registry import open_pipeline
from omni_backend.ops import registry
from omni_backend.ops.kernels import norm
from tests.cuda.on_gpu import on_gpu
from tests.cuda.scenarios import PAGED
from tests.support.fp8 import save_fp8
from tests.support.local import greedy, local, tokens
from tests.support.text import Reference, save_random_model


def differs(*arguments):
    total, normed = norm.add_rms_norm(*arguments)
    return total, normed * 1.001


def raises(*arguments):
    raise RuntimeError("out of registers")


@pytest.mark.checks_kernels
@pytest.mark.parametrize(
    ("broken", "cause"),
    [(None, ""), ("differs", "its relative error is 1.0e-03"), ("raises", "RuntimeError: out of registers")],
)
def test_a_kernel_that_fails_its_check_is_left_out_with_a_warning(
    tmp_path, vocabulary, monkeypatch, caplog, broken, cause
):
    if broken:
        monkeypatch.setitem(registry.KERNELS, "add_rms_norm", f"{__name__}:{broken}")
    reference = Reference(
        save_random_model(tmp_path, "llama", vocabulary, num_attention_heads=1, num_key_value_heads=1)
    )
    with caplog.at_level(logging.WARNING), local("text", tmp_path, "devices=0", *PAGED) as pipeline:
        assert tokens(greedy(pipeline, "A", 4)) == reference.greedy("A", 4)
    ops = [*registry.KERNELS, "triton_attention"]
    assert pipeline.stages["ar"].parts.fallbacks == {op: bool(broken) and op == "add_rms_norm" for op in ops}
    assert ("the kernel add_rms_norm is left out" in caplog.text) == bool(broken) and cause in caplog.text


def test_an_fp8_checkpoint_stays_small_and_so_do_its_dummy_weights(tmp_path, vocabulary):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    save_fp8(tmp_path, "block-wise experts", vocabulary)
    sizes = {}
    for setting in ("kernels=torch", "load_format=auto", "load_format=dummy"):
        with on_gpu("text", tmp_path, *PAGED, setting) as pipeline:
            assert len(tokens(greedy(pipeline, "A", 2, ignore_eos=True))) == 2
            sizes[setting] = sum(pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model.block_sizes)
    assert sizes["load_format=auto"] == sizes["load_format=dummy"] < sizes["kernels=torch"] / 2


@pytest.mark.timeout(120)
def test_an_error_after_the_ranks_have_captured_their_graphs_comes_at_once(tmp_path, vocabulary):
    """NCCL would wait for ever for a graph that is still alive when the ranks' group is ended."""
    folder = save_random_model(tmp_path, "llama", vocabulary)
    settings = *PAGED, "tensor_parallel_size=2", "devices=0,1", "kv_cache_memory_bytes=16KiB"
    children = psutil.Process().children()
    with pytest.raises(StartError, match="^kv_cache_memory_bytes: a pool of 16384"), on_gpu("text", folder, *settings):
        pass
    assert psutil.Process().children() == children
    assert not torch.distributed.is_initialized()


def test_the_doctor_shows_the_memory_plan_or_why_there_is_none(tmp_path, set_hardware, capsys):
    pipelines = [open_pipeline("text", str(published.qwen3_8b(tmp_path)))]
    set_hardware(gpus=1)
    doctor.examine(pipelines)
    report = capsys.readouterr().out
    assert "text_ar: GPU 0, weights 16.4 GB, peak 1.0 GB, pool 59.2 GB" in report
    assert len(re.findall(r"kernel \w+: equals the plain op", report)) == 6
    set_hardware(memory_bytes=16 << 30)
    with pytest.raises(StartError, match="see Memory plan"):
        doctor.examine(pipelines)
    assert "It fits if text has --set stages.ar.quantization=fp8" in capsys.readouterr().out
