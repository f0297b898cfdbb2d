"""The native ops, against the plain ones."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional as F

from omni_backend.attention.metadata import KVMode
from omni_backend.attention.native_backend import NativeAttention
from omni_backend.layers.quantization.grouped import round_weights
from omni_backend.ops import grouped
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.lora import AdapterMapping, LoraWeights
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.modulation import TokenRows
from omni_backend.ops.native import launch
from omni_backend.ops.native.packing import PackedGroups, PackedMatrix
from omni_backend.ops.native.target import host_target
from omni_backend.ops.plain import ClampedSwiGLU, KVStore, QkNorm, gelu_tanh
from omni_backend.ops.registry import Ops, choose_ops
from omni_backend.ops.sampling import Rules
from tests.support.attention import assert_equals_torch, batches
from tests.support.kernels import NATIVE, assert_near
from tests.support.quantized import FORMATS, matrix_and_weight

HOST = host_target()
HEAD_DIM = 48
PLAIN = Ops()
ACTIVATIONS = [F.silu, F.relu, gelu_tanh, ClampedSwiGLU(1.702, 1.5), F.gelu]
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def without_features(*prefixes):
    """Returns this CPU's features, with those turned off whose names start with one of the prefixes."""
    features = HOST.features.split(",")
    return ",".join(f"-{each[1:]}" if each[1:].startswith(prefixes) else each for each in features)


FEATURES = {"this CPU": HOST.features}
if HOST.has("avx512bf16"):
    FEATURES["no bfloat16 or VNNI"] = without_features("avx512bf16", "avx512vnni", "avx10")
if HOST.has("avx512f"):
    FEATURES["AVX2"] = without_features("avx512", "avx10", "amx", "evex512")


@pytest.fixture(scope="module", autouse=True, params=FEATURES)
def cpu(request):
    """Runs each test on the kernels for this CPU, and on those for older ones that it can run too."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NUMBA_CPU_FEATURES", FEATURES[request.param])
        assert (host_target() == HOST) == (request.param == "this CPU")
        yield


@pytest.fixture
def native(monkeypatch):
    """Even small ops run on all three threads."""
    monkeypatch.setattr(launch, "MIN_SHARED_WORK", 0)
    torch.manual_seed(0)
    return choose_ops(NATIVE, HEAD_DIM)


def random_matrix(saved_as, dtype, *size):
    if saved_as is torch.int8:
        scales = (1 + torch.rand(*size[:-1], 1)) / 100 / size[-1] ** 0.5
        return Matrix(torch.randint(-128, 128, size, dtype=torch.int8), Scale(scales, size[-1]))
    return Matrix((torch.randn(size) / size[-1] ** 0.5).to(saved_as).to(dtype))


@in_both_dtypes
@pytest.mark.parametrize("sizes", [(96, 48), (32, 32), (48, 4112), (10, 48), (77, 64), (64, 6)], ids=str)
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_linear(native, sizes, saved_as, dtype):
    outputs, inputs = sizes
    matrix = random_matrix(saved_as, dtype, outputs, inputs)
    weight = matrix.dequantized(torch.float32)
    packed = native.pack(matrix)
    assert isinstance(packed, PackedMatrix) == (inputs != 6)
    assert torch.equal(packed.dequantized(torch.float32), weight)
    bias = torch.randn(outputs).to(dtype)
    for rows in (*range(14), 200):
        x = torch.randn(rows, 2 * inputs).to(dtype)[:, :inputs]
        out = torch.ones(rows + 2, outputs, dtype=dtype)
        native.linear(x, packed, None, out[1:-1])
        assert (out[[0, -1]] == 1).all()
        if rows:
            assert_near(out[1:-1], x.float() @ weight.T, dtype)
            assert_near(native.linear(x, packed, bias), x.float() @ weight.T + bias, dtype)
            y = torch.randn(rows, outputs).to(dtype)
            expected = y + x.float() @ weight.T
            native.add_linear(y, x, packed)
            assert_near(y, expected, dtype)


@in_both_dtypes
@pytest.mark.parametrize("sizes", [(96, 256), (77, 208), (32, 20)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_grouped_linear(native, name, sizes, dtype):
    outputs, inputs = sizes
    matrix, weight = matrix_and_weight(FORMATS[name], outputs, inputs)
    packed = native.pack(matrix)
    assert isinstance(packed, PackedGroups) == (inputs != 20)
    assert torch.equal(packed.dequantized(torch.float32), weight.float())
    bias = torch.randn(outputs).to(dtype)
    for rows in (*range(1, 7), 13, 200):
        x = torch.randn(rows, 2 * inputs).to(dtype)[:, :inputs]
        assert_near(native.grouped_linear(x, packed, bias), x.double() @ weight.T + bias, dtype)


def as_the_kernel_takes(x, group_size=32):
    """On a CPU with VNNI, it rounds each group of activations to int8."""
    if not host_target().has_byte_dot:
        return x.float()
    groups = F.pad(x.float(), (0, -x.shape[1] % group_size)).unflatten(1, (-1, group_size))
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
    factors = torch.tensor(127.0) / peaks  # a plain 127 would be multiplied by the reciprocal, which moves ties
    return ((groups.double() * factors).round() * peaks / 127).flatten(1)[:, : x.shape[1]].float()


@in_both_dtypes
@pytest.mark.parametrize("inputs", [80, 256])
def test_int8_that_allows_it_rounds_each_64_activations_by_themselves(native, inputs, dtype):
    matrix = random_matrix(torch.int8, dtype, 48, inputs)
    matrix.allows_rounded_inputs = True
    matrix.values[0] = -128  # with the last row of `x`, this gives the largest sum
    packed = native.pack(matrix)
    for rows in (*range(1, 14), 50):
        x = torch.randn(rows, inputs).to(dtype)
        x[0, :64] = 0
        x[1:2, 70] = torch.nan
        x[2:3, 70] = 400
        x[-1] = 1
        found = native.linear(x, packed, None, torch.empty(rows, 48))  # in float32, which shows the exact product
        assert_near(found, as_the_kernel_takes(x, 64) @ matrix.dequantized(torch.float32).T)


@pytest.mark.parametrize("codes", [grouped.Codes.INT4, grouped.Codes.INT8], ids=str)
def test_weights_that_the_setting_has_rounded(native, codes):
    matrix = round_weights(torch.randn(80, 160) / 160**0.5, codes)
    packed = native.pack(matrix)
    for rows in (*range(1, 14), 50):
        x = torch.randn(rows, 160)
        x[0, :32] = 0
        x[1:2, 70] = torch.nan
        x[2:3, 70] = 40
        assert_near(native.grouped_linear(x, packed), as_the_kernel_takes(x) @ matrix.dequantized(torch.float32).T)


@in_both_dtypes
@pytest.mark.parametrize("name", [*FORMATS, "rounded"])
def test_grouped_experts(native, name, dtype):
    def stacked(*size):
        if name == "rounded":
            return grouped.stack([round_weights(torch.randn(size) / 10, grouped.Codes.INT4) for _ in range(3)])
        return matrix_and_weight(FORMATS[name], 3, *size)[0]

    mixture = Experts(torch.randn(4, 96) / 10, range(1, 4), stacked(2 * 160, 96), stacked(96, 160), 2, True)
    packed = replace(mixture, gate_up=native.pack(mixture.gate_up), down=native.pack(mixture.down))
    assert isinstance(packed.down, PackedGroups) == (name != "desc_act")
    precision = torch.bfloat16 if name == "rounded" else dtype  # int8 has about as many bits as bfloat16
    for tokens in (1, 8, 70):
        x = torch.randn(tokens, 96).to(dtype)
        expected = PLAIN.experts(x, mixture, F.silu)
        assert_near(native.experts(x, packed, F.silu), expected, precision)
        assert_near(PLAIN.experts(x, packed, F.silu), expected, dtype)


@in_both_dtypes
@pytest.mark.parametrize("size", [(70, 480), (3, 5)], ids=str)
def test_gelu_and_add(native, size, dtype):
    x = (torch.randn(size) * torch.logspace(-2, 3, size[0])[:, None]).to(dtype)
    torch.testing.assert_close(native.gelu_(x.clone()), PLAIN.gelu_(x.clone()))
    torch.testing.assert_close(native.gelu_(x.clone(), exact=True), F.gelu(x))
    assert torch.equal(native.add(x, x.flip(0)), x + x.flip(0))


@in_both_dtypes
@pytest.mark.parametrize("width", [96, 10])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation(native, activation, width, dtype):
    gate_up = (3 * torch.randn(21, 2 * width)).to(dtype)
    assert_near(native.gated_activation(gate_up, activation), PLAIN.gated_activation(gate_up, activation), dtype)


@in_both_dtypes
@pytest.mark.parametrize("width", [96, 10])
@pytest.mark.parametrize("adds", [False, True])
def test_add_rms_norm(native, adds, width, dtype):
    hidden = torch.randn(21, width).to(dtype)
    delta = torch.randn(21, width).to(dtype) if adds else None
    for weight_dtype, branches in [(dtype, None), (torch.float32, torch.randint(2, (21,)))]:
        operands = (hidden, delta, torch.randn(2, width).to(weight_dtype), 1e-6, branches)
        assert_near(torch.stack(native.add_rms_norm(*operands)), torch.stack(PLAIN.add_rms_norm(*operands)), dtype)


@in_both_dtypes
@pytest.mark.parametrize("sandwich", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_add_modulate(native, sandwich, adds, dtype):
    hidden = (5 + torch.randn(21, 96)).to(dtype)
    delta = torch.randn(21, 96).to(dtype) if adds else None
    gate, scale, shift = torch.randn(3, 3, 96).unbind(1)
    token_rows = TokenRows([(slice(0, 4), 2), (slice(4, 21), 0)], torch.tensor([2] * 4 + [0] * 17))
    operands = (hidden, delta, gate, scale, shift, token_rows, 1e-6, sandwich)
    assert_near(torch.stack(native.add_modulate(*operands)), torch.stack(PLAIN.add_modulate(*operands)), dtype)


@in_both_dtypes
@pytest.mark.parametrize("pairs", [HEAD_DIM // 2, 9])
@pytest.mark.parametrize(
    ("branches", "after_rope", "groups"), [(0, False, 1), (1, False, 1), (2, True, 1), (2, False, 2)]
)
def test_rope_store(native, branches, after_rope, groups, pairs, dtype):
    tokens = 21
    qkv = torch.randn(tokens, 10, HEAD_DIM).to(dtype)
    angles = torch.randn(tokens, 2 * pairs)
    cos_sin = torch.stack([angles.cos(), angles.sin()])[:, :, pairs:]
    norm = QkNorm(1 + torch.randn(branches, 2, HEAD_DIM), 1e-6, after_rope, groups) if branches else None
    rows = torch.randint(2, (tokens,)) if branches > 1 else None
    slots = torch.randperm(40)[:tokens]
    results = []
    for ops in (native, PLAIN):
        pool = torch.zeros(2, 40, 2, HEAD_DIM, dtype=dtype)
        heads = ops.rope_store(qkv, 2, cos_sin, norm, rows, KVStore(pool[0], pool[1], slots))
        results.append((torch.cat(heads, dim=1), pool))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, dtype)


@in_both_dtypes
@pytest.mark.parametrize("lengths", [[1], [3, 300, 129, 128, 17]], ids=str)
def test_joint_attention(native, lengths, dtype):
    q, k, v = torch.randn(sum(lengths), 3, 3, HEAD_DIM).to(dtype).unbind(1)
    expected = PLAIN.joint_attention(q.float(), k.float(), v.float(), lengths)
    assert_near(native.joint_attention(q, k, v, lengths), expected, dtype)


@pytest.mark.parametrize(("head_dim", "spread"), [(32, 1), (64, 1), (64, 30), (256, 2)])
def test_joint_attention_in_pairs_of_bfloat16(native, head_dim, spread):
    lengths = [1, 7, 0, 33, 128, 129, 301]
    q, k, v = torch.randn(sum(lengths), 3, 2, head_dim).bfloat16().unbind(1)
    q = q * spread
    expected = PLAIN.joint_attention(q.float(), k.float(), v.float(), lengths)
    k[0, 1, 5] = torch.nan
    expected[0, 1] = torch.nan
    found = native.joint_attention(q, k, v, lengths)
    torch.testing.assert_close(found.float(), expected, atol=0.01, rtol=0.01, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(**batches)
def test_attention_over_pages(dtype, tolerance, seqs, mode, window, shape, softmax):
    placement = replace(NATIVE, dtype=dtype)
    ops = choose_ops(placement, HEAD_DIM)
    assert_equals_torch(NativeAttention, ops, placement, seqs, mode, window, shape, tolerance, softmax)


@pytest.mark.parametrize("sharing", [3, 9])
@pytest.mark.parametrize("window", [None, 70])
def test_attention_of_more_decodes_than_the_threads_need(native, sharing, window):
    seqs = [(context, 1, "causal") for context in range(0, 140, 11)]
    assert_equals_torch(NativeAttention, native, NATIVE, seqs, KVMode.STORED, window, (sharing, HEAD_DIM, 5), 1e-5)


@in_both_dtypes
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 48, 48), (70, 96, 560), (5, 6, 10)])
def test_add_lora(native, tokens, inputs, outputs, dtype):
    """The second adapter leaves a rank of its slot unused."""
    used = [slice(0, 0), slice(0, 17), slice(17, 18)]
    weights = LoraWeights(
        down=(torch.randn(19, inputs) / inputs**0.5).to(dtype),
        up=torch.randn(19, outputs).to(dtype),
        owners=torch.tensor([1] * 17 + [2] * 2),
        used=used,
        used_bounds=torch.tensor([(ranks.start, ranks.stop) for ranks in used]),
    )
    weights.up[18] = 0
    slots = torch.from_numpy(np.resize(np.repeat([1, 0, 2, 1, 2], [7, 2, 1, 3, 5]), (tokens, 1)))
    x = torch.randn(tokens, inputs).to(dtype)
    for scales in (None, torch.rand(tokens, 1)):
        ours = torch.ones(tokens, outputs, dtype=dtype)
        theirs = ours.clone()
        native.add_lora(ours, x, weights, AdapterMapping(slots, scales))
        PLAIN.add_lora(theirs, x, weights, AdapterMapping(slots, scales))
        assert_near(ours, theirs, dtype)


@in_both_dtypes
@pytest.mark.parametrize(
    ("own", "saved_as", "activation", "has_biases"),
    [
        (range(8), torch.float32, F.silu, False),
        (range(2, 5), torch.int8, ClampedSwiGLU(1.702, 1.5), True),
        (range(8), torch.bfloat16, F.gelu, False),
    ],
    ids=["float32", "three in int8 with biases", "bfloat16 with gelu"],
)
def test_experts(native, own, saved_as, activation, has_biases, dtype):
    width = 96
    inner = 160
    gate_up = random_matrix(saved_as, dtype, len(own), 2 * inner, width)
    down = random_matrix(saved_as, dtype, len(own), width, inner)
    mixture = Experts(torch.randn(8, width) / width**0.5, own, gate_up, down, top_k=3, normalised=has_biases)
    if has_biases:
        mixture = replace(
            mixture,
            router_bias=torch.randn(8),
            gate_up_bias=torch.randn(len(own), 2 * inner).to(dtype),
            down_bias=torch.randn(len(own), width).to(dtype),
        )
    packed = replace(mixture, gate_up=native.pack(gate_up), down=native.pack(down))
    for tokens in (1, 5, 70):
        x = torch.randn(tokens, width).to(dtype)
        assert_near(native.experts(x, packed, activation), PLAIN.experts(x, mixture, activation), dtype)


def test_sampling_ends_whatever_the_settings_are(native):
    values = [0.0, 0.5, 2.0, -1.0, math.inf, math.nan]
    settings = torch.tensor(list(product(values, repeat=3)))
    keys = torch.ones(len(settings), 2, dtype=torch.int32)
    floors = torch.full((len(settings),), -math.inf)
    tokens = native.sample(torch.randn(len(settings), 77), Rules(settings, keys, floors))
    assert ((tokens >= 0) & (tokens < 77)).all()


def test_several_threads_may_call_the_ops_at_once(native):
    matrix = native.pack(Matrix(torch.randn(256, 128)))
    inputs = torch.randn(40, 9, 128)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: native.linear(x, matrix), inputs))
    assert torch.equal(torch.cat(found), native.linear(inputs.flatten(0, 1), matrix))


def test_a_kernel_is_never_given_operands_that_it_would_reach_outside(native):
    weight = native.pack(Matrix(torch.randn(32, 48)))
    x = torch.ones(4, 48)
    heads = torch.ones(4, 3, HEAD_DIM)
    pool = torch.ones(4, 1, HEAD_DIM)
    for call in (
        lambda: native.linear(x[:, :32], weight, None),
        lambda: native.linear(x.half(), weight, None),
        lambda: native.linear(x, weight, None, torch.ones(3, 32)),
        lambda: native.linear(x, weight, torch.ones(16)),
        lambda: native.add_rms_norm(x, x[:3], x, 1e-6),
        lambda: native.add_rms_norm(x, None, x, 1e-6, torch.tensor([0, 1, -1, 2])),
        lambda: native.add_modulate(x, None, x, x, x, TokenRows([(slice(0, 4), 4)], torch.tensor([4] * 4)), 1e-6),
        lambda: native.rope_store(heads, 1, torch.ones(2, 3, 24), None, None),
        lambda: native.rope_store(heads, 1, torch.ones(2, 4, 24), store=KVStore(pool, pool, torch.arange(1, 5))),
        lambda: native.joint_attention(heads, heads, heads, [2, 3]),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()
