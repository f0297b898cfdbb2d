from dataclasses import replace

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from omni_backend.layers.kernels import Kernels
from omni_backend.layers.quantization import method_for
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.layers.quantization.fp8 import LARGEST, ROWS_AT_ONCE, Fp8
from omni_backend.layers.quantization.int8 import Int8
from omni_backend.ops.device import Placement
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.matrix import Matrix

EXPERTS, OUTPUTS, INPUTS = 5, 32, 48
KERNELS = Kernels(Placement(torch.device("cpu"), torch.bfloat16, threads=1), head_dim=16)


def experts(saved_in_fp8):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(EXPERTS, OUTPUTS, INPUTS, generator=generator)
    if not saved_in_fp8:
        return Matrix(values.bfloat16())
    scales = 1 + torch.rand(EXPERTS, OUTPUTS, 3, generator=generator)
    return Matrix(values.to(FP8), Scale(scales, INPUTS // 3))


@pytest.mark.parametrize(("method", "saved_in_fp8"), [(Fp8, False), (Fp8, True), (Int8, False), (QuantMethod, True)])
def test_experts_are_converted_without_a_float32_copy_of_all(method, saved_in_fp8):
    matrix = experts(saved_in_fp8)
    all_at_once = method(torch.bfloat16).quantize(matrix)

    with torch.profiler.profile(profile_memory=True) as profile:
        converted = method(torch.bfloat16).process_weights(matrix, KERNELS)

    largest_allocation = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest_allocation < matrix.values.numel() * 4
    assert converted.values.dtype == all_at_once.values.dtype
    assert torch.equal(converted.dequantized(torch.float32), all_at_once.dequantized(torch.float32))


def test_experts_that_need_no_conversion_are_not_copied():
    matrix = experts(saved_in_fp8=False)
    assert QuantMethod(torch.bfloat16).process_weights(matrix, KERNELS) is matrix


def test_many_rows_are_rounded_to_fp8_without_a_float32_copy_of_all():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4 * ROWS_AT_ONCE + 1, INPUTS, generator=generator).bfloat16()

    with torch.profiler.profile(profile_memory=True) as profile:
        rounded = Fp8(torch.bfloat16).quantize(Matrix(values))

    largest_allocation = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest_allocation <= values.numel()
    scales = values.float().abs().amax(-1, keepdim=True) / LARGEST
    assert torch.equal(rounded.scales, scales)
    assert torch.equal(rounded.values.float(), (values / scales).to(FP8).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_int8_rounds_weights_as_torchao_does(dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 64, bias=False, dtype=dtype).requires_grad_(False)
    layer.weight[3] = 0
    rounded = Int8(dtype).quantize(Matrix(layer.weight.clone()))
    quantize_(layer, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    assert torch.equal(rounded.scales, layer.weight.scale.float())
    assert torch.equal(rounded.values, layer.weight.qdata)


@pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="this CPU has no VNNI")
def test_int8_rounds_the_activations_only_for_a_family_that_chooses_it():
    usual = replace(KERNELS.placement, dtype=torch.float32, quantization="int8", kernels="native")
    chosen = replace(usual, rounds_activations=True)
    torch.manual_seed(0)
    x = torch.randn(3, 64)
    matrix = Matrix(torch.randn(32, 64))
    errors = []
    for placement in (usual, chosen):
        kernels = Kernels(placement, head_dim=16)
        packed = method_for(placement, matrix).process_weights(matrix, kernels)
        expected = x @ packed.dequantized(torch.float32).T
        errors.append((kernels.ops.linear(x, packed) - expected).norm() / expected.norm())
    assert errors[0] < 1e-6 < 1e-3 < errors[1] < 1e-2
    assert usual.weight_format != chosen.weight_format  # so two such stages do not share a matrix
