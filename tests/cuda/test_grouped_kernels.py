"""The kernels that read weights of 4 and 8 bits in groups, against plain arithmetic in float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from omni_backend.ops import experts as plain
from omni_backend.ops.experts import Experts
from omni_backend.ops.kernels import experts, grouped
from omni_backend.ops.matrix import Matrix
from tests.support.kernels import DEVICE, assert_near
from tests.support.quantized import FORMATS, matrix_and_weight

DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_linear(form, tokens, outputs, inputs, dtype):
    matrix, weight = matrix_and_weight(form, outputs, inputs, device=DEVICE)
    x = torch.randn(tokens, inputs).to(dtype)
    bias = torch.randn(outputs).to(dtype)
    out = torch.ones(tokens + 2, outputs, dtype=dtype, device=DEVICE)
    grouped.grouped_linear(x.to(DEVICE), matrix, bias.to(DEVICE), out[1:-1])
    assert_near(out[1:-1], F.linear(x.double(), weight, bias.double()), dtype)
    assert (out.cpu()[[0, -1]] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 70, grouped.LIBRARY_FROM])
@pytest.mark.parametrize("name", FORMATS)
def test_a_linear_layer(monkeypatch, name, tokens, dtype):
    monkeypatch.setattr(grouped, "WEIGHTS_AT_ONCE", 32 * 169)
    assert_linear(FORMATS[name], tokens, outputs=40, inputs=169, dtype=dtype)


@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_a_linear_layer_whose_inputs_are_split_among_programs(tokens):
    assert_linear(FORMATS["awq"], tokens, outputs=9, inputs=1100, dtype=torch.float32)


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize("name", FORMATS)
def test_experts(name, tokens):
    gate_up, gate_up_weight = matrix_and_weight(FORMATS[name], 3, 2 * 40, 168, device=DEVICE)
    down, down_weight = matrix_and_weight(FORMATS[name], 3, 168, 40, device=DEVICE)
    router = torch.randn(4, 168) / 8
    exact = Experts(router, range(1, 4), Matrix(gate_up_weight.float()), Matrix(down_weight.float()), 2, True)
    mixture = replace(exact, router=router.to(DEVICE), gate_up=gate_up, down=down)
    x = torch.randn(tokens, 168)
    for form in (experts, plain):
        assert_near(form.experts(x.to(DEVICE), mixture, F.silu), plain.experts(x, exact, F.silu))
