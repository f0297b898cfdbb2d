"""Runs of prompts, decodes and denoising steps through the blocks, in each dtype, against the plain ops on the CPU."""

from dataclasses import replace

import pytest
import torch

from omni_backend.attention.metadata import KVMode
from omni_backend.layers import kernel_check
from omni_backend.layers.causal_lm import LMHead
from omni_backend.layers.linear import TiedLinear
from omni_backend.ops.dense_attention import dense_kernels
from omni_backend.ops.registry import KERNELS
from tests.cuda.conftest import SIMULATED
from tests.cuda.published_shapes import DIFFUSION, PUBLISHED, check
from tests.support.kernels import FAST, PLAIN, Seqs, random_runner, sizes

pytestmark = pytest.mark.checks_kernels
SHAPE = sizes(2, 128, 256, 4, 2, 64)
CUDA = replace(FAST, dtype=torch.bfloat16)
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.005}
needs_fp8 = pytest.mark.skipif(torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no fp8")
# Each step's tokens for three sequences: prompts, a chunk beside decodes, and decodes that cross a page's end.
TEXT = [(62, 7, 140), (1, 40, 1), (1, 1, 1), (1, 1, 1), (1, 1, 0), (1, 1, 1), (0, 1, 0)]
IMAGES = [(33, 9, 17), (129, 129, 65)]  # from a graph, and with the dense kernel


def play(placement, run=lambda runner, step: runner.run(step)):
    seqs, outputs = Seqs(random_runner(SHAPE, placement, (None, 100)), 3, 512), []
    with torch.inference_mode():
        for mode, steps in ((KVMode.STORED, TEXT), (KVMode.UNCACHED, IMAGES)):
            seqs.runner.capture(seqs.cache, mode, 4 if mode is KVMode.STORED else 64)
            outputs += [run(seqs.runner, seqs.batch(counts, mode, time_token=True)).float().cpu() for counts in steps]
    return outputs


def error(ours, theirs):
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]).max())


def kernels_of(uses):
    (attention,) = uses.attentions
    fastest_dense = dense_kernels(CUDA, attention.head_dim)[0]
    return {*filter(uses.includes, KERNELS), "triton_attention", fastest_dense.__name__}


@pytest.mark.skipif(SIMULATED, reason="the interpreter is too slow at these sizes")
@pytest.mark.parametrize("model", PUBLISHED)
def test_no_kernel_falls_back_at_the_published_shapes(model):
    uses = PUBLISHED[model]
    assert check(uses, CUDA) == dict.fromkeys(kernels_of(uses))


@pytest.mark.simulated
@pytest.mark.parametrize("model", PUBLISHED)
def test_the_check_covers_each_kernel_of_a_published_model(model, monkeypatch):
    monkeypatch.setattr(kernel_check._Trial, "compare", lambda trial, fast, plain: None)
    uses = PUBLISHED[model]
    assert set(check(uses, CUDA)) == kernels_of(uses)


@pytest.mark.parametrize("model", DIFFUSION)
def test_no_kernel_falls_back_at_a_diffusion_transformer_s_shape(model):
    checked = ["add_modulate", "rope_store", "gated_activation"]
    if torch.cuda.get_device_capability() >= (9, 0):
        checked.append("cudnn_attention")
    assert check(DIFFUSION[model], CUDA) == dict.fromkeys(checked)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        pytest.param(torch.float16, {}, marks=pytest.mark.long),
        pytest.param(torch.bfloat16, {"eager": True}, marks=pytest.mark.long),
        *((dtype, {"kernels": "torch"}) for dtype in TOLERANCE),
    ],
    ids=str,
)
def test_the_gpu_equals_the_cpu_and_no_step_makes_the_host_wait(dtype, options):
    def without_waiting(runner, step):
        if not SIMULATED:
            runner.run(step)  # a library's first use of a shape does wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            return runner.run(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert error(play(replace(CUDA, dtype=dtype, **options), without_waiting), play(PLAIN)) < TOLERANCE[dtype]


@needs_fp8
def test_fp8_stays_near_float32():
    without_kernels = replace(CUDA, kernels="torch")
    loss = error(play(replace(without_kernels, quantization="fp8")), play(PLAIN))
    print(f"relative error {loss:.3f}")
    assert error(play(without_kernels), play(PLAIN)) < loss < 0.15


@needs_fp8
def test_fp8_stays_finite_with_a_row_of_zeros_in_the_weights_and_in_the_inputs():
    """A padded vocabulary has such rows in its head."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, SHAPE.hidden_size, generator=generator)
    hidden = torch.randn(3, SHAPE.hidden_size, generator=generator)
    weight[-1] = 0
    hidden[1] = 0
    with torch.inference_mode():
        loader = random_runner(SHAPE, replace(CUDA, quantization="fp8")).model.loader(weights=None)
        head = LMHead(TiedLinear(loader, loader.place(weight)))
        logits = head(hidden.to(CUDA.device, CUDA.dtype)).cpu()
    assert error([logits], [hidden @ weight.T]) < 0.1
    assert logits[:, -1].abs().max() < 1e-9
    assert not logits[1].any()
