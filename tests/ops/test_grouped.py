"""The plain form of grouped weights: its values, its shards, and rounding to it."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from omni_backend.layers.quantization.grouped import GROUP_SIZE, Int4
from omni_backend.ops import grouped
from omni_backend.ops.grouped import MXFP4, GroupedMatrix
from omni_backend.ops.matrix import Matrix
from tests.support.kernels import assert_near
from tests.support.quantized import FORMATS, matrix_and_weight

each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@each_format
@pytest.mark.parametrize("size", [(5, 256), (3, 5, 203)], ids=str)
def test_dequantized_weights(name, size):
    matrix, weight = matrix_and_weight(FORMATS[name], *size)
    assert torch.equal(matrix.dequantized(torch.float32), weight.float())


def test_mxfp4_equals_transformers_on_random_blocks():
    blocks = torch.randint(256, (3, 10, 6, 16), dtype=torch.uint8)
    scales = torch.randint(1, 250, (3, 10, 6), dtype=torch.uint8)
    matrix = GroupedMatrix(MXFP4.codes, 192, MXFP4.group_size, blocks.flatten(2), scales)
    assert torch.equal(matrix.dequantized(torch.bfloat16), convert_moe_packed_tensors(blocks, scales).mT)


@each_format
@pytest.mark.parametrize(("start", "stop"), [(0, 128), (128, 384), (72, 144), (0, 50), (33, 66), (383, 384)])
def test_a_slice_of_the_inputs_has_the_same_weights(name, start, stop):
    matrix, weight = matrix_and_weight(FORMATS[name], 6, 384)
    shard = matrix.select_inputs(start, stop).select_outputs(torch.tensor([4, 1]))
    assert torch.equal(shard.dequantized(torch.float32), weight[[4, 1], start:stop].float())


def test_a_rank_has_about_its_share_of_a_matrix_in_activation_order():
    matrix, _ = matrix_and_weight(FORMATS["desc_act"]._replace(group_size=128), 8, 4096)
    assert matrix.select_inputs(2048, 4096).values.nbytes < 0.65 * matrix.values.nbytes


@each_format
def test_the_plain_op_dequantizes_a_few_outputs_at_a_time(monkeypatch, name):
    monkeypatch.setattr(grouped, "WEIGHTS_AT_ONCE", 16 * 208)
    matrix, weight = matrix_and_weight(FORMATS[name], 200, 208)
    x = torch.randn(2, 3, 208)
    bias = torch.randn(200)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = grouped.grouped_linear(x, matrix, bias)
    assert_near(found, x.double() @ weight.T + bias)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < weight.numel()


@pytest.mark.parametrize("inputs", [256, 77])
def test_int4_rounds_each_weight_to_a_step_of_its_group(inputs):
    weight = torch.randn(40, inputs) * torch.logspace(-20, 20, 40)[:, None]
    weight[0] = 0
    rounded = Int4(torch.float32).quantize(Matrix(weight))
    errors = (rounded.dequantized(torch.float32) - weight).split(GROUP_SIZE, dim=1)
    for error, group in zip(errors, weight.split(GROUP_SIZE, dim=1), strict=True):
        steps = group.abs().amax(1) / 8
        assert (error.abs().amax(1) <= 1.05 * steps).all()  # the codes end at 7 steps on one side
        assert (error.abs().median(1).values <= 0.5 * steps).all()
    assert sum(tensor.nbytes for tensor in rounded.buffers()) < 0.6 * weight.numel()
