"""The kernels that read weights, against plain arithmetic in float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

from omni_backend.ops import experts as plain
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.kernels import experts, fp8
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.plain import ClampedSwiGLU
from tests.support.kernels import DEVICE, DTYPES, assert_near

WIDTH, INNER = 168, 136  # over a tile's end


def weight_of(width, dtype, *size):
    """What an op is given, and its values."""
    values = torch.randn(size)
    if not width:
        values = (values / size[-1] ** 0.5).to(dtype)
        return values.to(DEVICE), None, values.double()
    values, scales = (40 * values).to(FP8), (1 + torch.rand(*size[:-1], -(-size[-1] // width))) / 60 / size[-1] ** 0.5
    exact = values.double() * scales.double()[..., torch.arange(size[-1]) // width]
    return values.to(DEVICE), Scale(scales.to(DEVICE), width), exact


def mixture_of(own, width, dtype, normalised=True):
    torch.manual_seed(0)
    router, (gate_up, first, all_gate_up) = (
        torch.randn(6, WIDTH) / 8,
        weight_of(width, dtype, len(own), 2 * INNER, WIDTH),
    )
    down, second, all_down = weight_of(width, dtype, len(own), WIDTH, INNER)

    def exact(x):
        shares, chosen = (x.double() @ router.double().T).softmax(1).topk(2)
        shares, total = shares / shares.sum(1, keepdim=True) if normalised else shares, torch.zeros(x.shape).double()
        for place, expert in enumerate(own):
            gate, up = (x.double() @ all_gate_up[place].T).chunk(2, 1)
            total += (shares * (chosen == expert)).sum(1, keepdim=True) * ((F.silu(gate) * up) @ all_down[place].T)
        return total

    return Experts(router.to(DEVICE), own, Matrix(gate_up, first), Matrix(down, second), 2, normalised), exact


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        pytest.param(tokens, dtype, marks=pytest.mark.long if tokens > 4 and dtype is not torch.bfloat16 else ())
        for tokens in (1, 3, 4, 70, 600)
        for dtype in DTYPES
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("own", "width", "normalised"),
    [(range(6), 0, True), (range(3, 6), 0, False), (range(6), 128, True)],
    ids=["all", "some", "fp8"],
)
def test_experts(own, width, normalised, tokens, dtype):
    mixture, exact = mixture_of(own, width, dtype, normalised)
    x = torch.randn(tokens, WIDTH).to(dtype)
    for form in (experts, plain):
        assert_near(form.experts(x.to(DEVICE), mixture, F.silu), exact(x), dtype)


@pytest.mark.parametrize("tokens", [2, 9])
def test_experts_with_biases_and_a_clamped_swiglu_add_up_to_transformers_over_two_ranks(tokens):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_local_experts": 6, "num_experts_per_tok": 2}
    reference = GptOssMLP(GptOssConfig(**sizes, swiglu_limit=1.0, experts_implementation="eager")).requires_grad_(False)
    for name, parameter in reference.named_parameters():
        parameter.normal_(std=0.5 if "bias" in name else 0.1)
    x = torch.randn(tokens, WIDTH)
    saved = reference.experts
    gate_then_up = torch.arange(2 * INNER).view(-1, 2).T.flatten()

    def mixture(own):
        return Experts(
            router=reference.router.weight.data.to(DEVICE),
            own=own,
            gate_up=Matrix(saved.gate_up_proj[own].mT[:, gate_then_up].contiguous().to(DEVICE)),
            down=Matrix(saved.down_proj[own].mT.contiguous().to(DEVICE)),
            top_k=2,
            normalised=True,
            router_bias=reference.router.bias.data.to(DEVICE),
            gate_up_bias=saved.gate_up_proj_bias[own][:, gate_then_up].to(DEVICE),
            down_bias=saved.down_proj_bias[own].to(DEVICE),
        )

    activation = ClampedSwiGLU(saved.alpha, saved.limit)
    for form in (experts, plain):
        parts = [form.experts(x.to(DEVICE), mixture(own), activation) for own in (range(3), range(3, 6))]
        assert_near(sum(parts), reference(x[None])[0][0])


@pytest.mark.parametrize("tokens", [2, 9])
def test_experts_in_int8(tokens):
    def int8_matrix(outputs, inputs):
        values = torch.randint(-127, 128, (6, outputs, inputs), dtype=torch.int8)
        scales = (1 + torch.rand(6, outputs, 1)) / 100 / inputs**0.5
        return Matrix(values.to(DEVICE), Scale(scales.to(DEVICE), inputs))

    mixture, _ = mixture_of(range(6), 0, torch.float32)
    mixture = replace(mixture, gate_up=int8_matrix(2 * INNER, WIDTH), down=int8_matrix(WIDTH, INNER))
    x = torch.randn(tokens, WIDTH).to(DEVICE)
    assert_near(experts.experts(x, mixture, F.silu), plain.experts(x, mixture, F.silu))


@pytest.mark.parametrize("tokens", [3, 9])
def test_a_token_that_is_not_finite_harms_no_other_and_padding_has_no_expert(tokens):
    mixture, exact = mixture_of(range(6), 0, torch.float32)
    x, slots = torch.randn(tokens, WIDTH), torch.arange(tokens)
    expected = exact(x)
    x[:2], slots[1], expected[0], expected[1] = torch.nan, -1, torch.nan, 0
    assert_near(experts.experts(x.to(DEVICE), mixture, F.silu, slots.to(DEVICE)), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 20, 140])
@pytest.mark.parametrize("width", [8, 128, WIDTH])
def test_a_linear_layer_in_fp8(width, tokens, dtype):
    torch.manual_seed(0)
    weight, scale, exact = weight_of(width, dtype, INNER, WIDTH)
    x, bias = torch.randn(tokens, WIDTH).to(dtype), torch.randn(INNER).to(dtype)
    found = fp8.scaled_linear(x.to(DEVICE), weight, scale, bias.to(DEVICE))
    assert_near(found, F.linear(x.double(), exact, bias.double()), dtype)


def test_every_finite_fp8_number_is_read_exactly():
    numbers = torch.arange(256).to(torch.uint8).view(FP8)
    weight = numbers.float().nan_to_num(0).to(FP8).view(16, 16)
    found = fp8.scaled_linear(
        torch.eye(16, device=DEVICE), weight.to(DEVICE), Scale(torch.ones(16, 1, device=DEVICE), 16), None
    )
    assert torch.equal(found.cpu().T, weight.float())
