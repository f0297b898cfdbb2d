"""What only a GPU can show. The kernels' own tests run on one too, if there is one; `make gpu` runs them all."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omni_backend.attention.batch import KVMode
from omni_backend.layers.block import Shape
from omni_backend.layers.kernel_check import check_kernels
from tests.support.compiler import DIFFUSION, PUBLISHED, check_diffusion, uses_of
from tests.support.kernels import FAST, ON_GPU, PLAIN, Rows, random_stack

gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
SHAPE = Shape(2, 128, 256, 4, 2, 64, 1e-5)
CUDA = replace(FAST, dtype=torch.bfloat16)
# Each step's tokens for three rows: prompts, a chunk beside decodes, and decodes of several sizes over a page's end.
TEXT = [(254, 7, 300), (1, 40, 1), (1, 1, 1), (1, 1, 1), (1, 1, 0), (1, 1, 1), (0, 1, 0)]
IMAGES = [(65, 17, 65), (1025, 1025, 257)]  # from a graph, and with the dense kernel


def play(placement, run=lambda stack, *step: stack.run(*step)):
    rows, outputs = Rows(random_stack(SHAPE, placement, (None, 100)), 3, 512), []
    with torch.inference_mode():
        for mode, steps in ((KVMode.STORED, TEXT), (KVMode.UNCACHED, IMAGES)):
            rows.stack.capture(rows.cache, mode, 256)
            outputs += [run(rows.stack, *rows.batch(counts, mode, time_token=True)).float().cpu() for counts in steps]
    return outputs


def error(ours, theirs):
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]).max())


def test_these_tests_and_the_worker_suite_import_only_torch_numpy_and_triton():
    others = "{'msgspec', 'transformers', 'diffusers', 'tritonclient', 'nixl_cu12', 'nixl_cu13', 'PIL', 'yaml'}"
    program = f"import sys, tests.gpu.test_cuda, omni_backend.bench.worker; print({others} & sys.modules.keys())"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, timeout=120
    )
    assert done.stdout == b"set()\n", done.stderr


def test_a_run_of_prompts_decodes_and_images_equals_the_plain_ops():
    assert error(play(FAST), play(PLAIN)) < 1e-4


@gpu
@pytest.mark.parametrize("model", PUBLISHED)
def test_no_kernel_falls_back_at_the_published_shapes(model):
    shape = PUBLISHED[model]
    causes = check_kernels(shape, CUDA, 16, uses_of(shape))
    assert len(causes) == (8 if shape.experts else 6) and not any(causes.values()), causes


@pytest.mark.parametrize("model", DIFFUSION)
def test_no_kernel_falls_back_at_a_diffusion_transformer_s_shape(model):
    causes = check_diffusion(model, CUDA if ON_GPU else FAST)
    assert causes == dict.fromkeys(["add_modulate", "rope_store", "gated_activation"])


@gpu
@pytest.mark.parametrize("options", [{}, {"eager": True}, {"kernels": "torch"}], ids=["graphs", "eager", "torch"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03), (torch.float16, 0.005)]
)
def test_the_gpu_equals_the_cpu(dtype, tolerance, options):
    assert error(play(replace(CUDA, dtype=dtype, **options)), play(PLAIN)) < tolerance


@gpu
def test_a_step_never_makes_the_host_wait():
    def strictly(stack, *step):
        stack.run(*step)  # a first use does wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            return stack.run(*step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert error(play(CUDA, strictly), play(PLAIN)) < 0.03


@gpu
def test_fp8_stays_near_float32():
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    loss = error(play(replace(CUDA, quantization="fp8")), play(PLAIN))
    print(f"relative error {loss:.3f}")
    assert error(play(CUDA), play(PLAIN)) < loss < 0.15
