"""The CPU's forms of a diffusion transformer's ops, against the plain ones."""

from types import SimpleNamespace

import pytest
import torch

from omni_backend.ops.modulation import Lines
from omni_backend.ops.native.dit import NativeDitOps
from omni_backend.ops.plain import QkNorm
from omni_backend.ops.registry import Ops
from tests.support.kernels import BUILDS, assert_near

HEAD_DIM, PLAIN = 48, Ops()


@pytest.fixture(params=BUILDS)
def native(request, monkeypatch):
    monkeypatch.setenv("CFLAGS", request.param)
    torch.manual_seed(0)
    native = NativeDitOps(HEAD_DIM, threads=3)
    return SimpleNamespace(pack=native.pack, ops=Ops(**native.forms))


@pytest.mark.parametrize("sizes", [(96, 48), (32, 32), (32, 1040), (10, 48), (64, 6)], ids=str)
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_linear(native, sizes, saved_as):
    weight, bias = torch.randn(sizes).to(saved_as).float(), torch.randn(sizes[0])
    packed = native.pack(weight)
    for rows in (1, 13, 200):
        x, out = torch.randn(rows, 2 * sizes[1])[:, : sizes[1]], torch.ones(rows + 2, sizes[0])
        assert_near(native.ops.linear(x, packed, bias), PLAIN.linear(x, weight, bias))
        native.ops.linear(x, packed, None, out[1:-1], adds=True)
        assert_near(out[1:-1], 1 + x @ weight.T)
        expected = PLAIN.linear(x, weight, bias, out[1:-1].clone(), adds=True)
        assert_near(expected, 1 + 2 * x @ weight.T + bias)
        assert_near(native.ops.linear(x, packed, bias, out[1:-1], adds=True), expected)
        native.ops.linear(x, packed, bias, out[1:-1])
        assert_near(out[1:-1], x @ weight.T + bias)
        assert (out[[0, -1]] == 1).all()


@pytest.mark.parametrize("size", [(70, 480), (3, 5)])
def test_gelu(native, size):
    x = torch.randn(size) * torch.logspace(-2, 3, size[0])[:, None]
    torch.testing.assert_close(native.ops.gelu_(x.clone()), PLAIN.gelu_(x))


@pytest.mark.parametrize("sandwich", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_add_modulate(native, sandwich, adds):
    hidden, delta, tables = 5 + torch.randn(21, 96), torch.randn(21, 96) if adds else None, torch.randn(3, 3, 96)
    lines = Lines([(slice(0, 4), 2), (slice(4, 21), 0)], torch.tensor([2] * 4 + [0] * 17))
    ours, theirs = (ops.add_modulate(hidden, delta, *tables, lines, 1e-6, sandwich) for ops in (native.ops, PLAIN))
    assert_near(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("branches", [0, 1, 2])
@pytest.mark.parametrize("lengths", [[1], [3, 300, 129, 128, 17]], ids=str)
def test_rope_and_attention(native, branches, lengths):
    tokens = sum(lengths)
    qkv, angles = torch.randn(tokens, 9, HEAD_DIM), torch.randn(tokens, HEAD_DIM // 2)
    norm = QkNorm(1 + torch.randn(branches, 2, HEAD_DIM), 1e-6) if branches else None
    more = torch.stack([angles.cos(), angles.sin()]), norm, torch.randint(2, (tokens,)) if branches > 1 else None
    ours, theirs = (ops.rope_store(qkv.clone(), 3, *more) for ops in (native.ops, PLAIN))
    assert_near(torch.stack(ours), torch.stack(theirs))
    assert_near(native.ops.joint_attention(*ours, lengths), PLAIN.joint_attention(*theirs, lengths))


def test_the_kernel_is_never_given_operands_that_it_would_reach_outside(native):
    ops, weight, x, heads = native.ops, native.pack(torch.randn(32, 48)), torch.ones(4, 48), torch.ones(4, 3, HEAD_DIM)
    for call in (
        lambda: ops.linear(x[:, :32], weight, None),
        lambda: ops.linear(x.half(), weight, None),
        lambda: ops.linear(x, weight, None, torch.ones(3, 32)),
        lambda: ops.add_modulate(x, None, x, x, x, Lines([(slice(0, 4), 4)], torch.tensor([4] * 4)), 1e-6),
        lambda: ops.rope_store(heads, 1, torch.ones(2, 3, 24), None, None),
        lambda: ops.joint_attention(heads, heads, heads, [2, 3]),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()
