"""Each kernel equals its plain op."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from omni_backend.ops import modulation, plain
from omni_backend.ops.kernels.activation import gated_activation
from omni_backend.ops.kernels.modulation import add_modulate
from omni_backend.ops.kernels.norm import add_rms_norm
from omni_backend.ops.kernels.rope import rope_store
from omni_backend.ops.plain import KVStore, QkNorm
from tests.support.kernels import DEVICE, DTYPES, assert_near

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
dtypes = st.sampled_from(DTYPES)
activations = st.sampled_from([F.silu, F.relu, F.gelu, plain.gelu_tanh, plain.ClampedSwiGLU(alpha=1.702, limit=0.8)])


def randoms(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *size: torch.randn(size, generator=generator).to(DEVICE, dtype)


def branches_of(tokens, branched):
    return (torch.arange(tokens, device=DEVICE) % 3 == 1).long() if branched else None


@quick
@given(st.integers(1, 300), st.sampled_from([8, 96, 576, 3584]), dtypes, st.booleans(), st.booleans(), st.booleans())
def test_add_rms_norm(tokens, width, dtype, adds, branched, float32_weight):
    random = randoms(dtype)
    hidden = random(tokens, width)
    weight = random(2, width).to(torch.float32 if float32_weight else dtype)
    arguments = (hidden, random(tokens, width) if adds else None, weight, 1e-2, branches_of(tokens, branched))
    before = hidden.clone()
    for ours, theirs in zip(add_rms_norm(*arguments), plain.add_rms_norm(*arguments), strict=True):
        assert_near(ours, theirs, dtype)
    assert torch.equal(hidden, before)


@quick
@given(st.integers(1, 300), st.sampled_from([1, 97, 1024, 1536]), dtypes, activations)
def test_gated_activation(tokens, width, dtype, activation):
    gate_up = randoms(dtype)(tokens, 2 * width)
    gate_up[0, 0], gate_up[-1, width // 2] = -200, torch.nan  # neither overflow nor a NaN may be hidden
    assert_near(gated_activation(gate_up, activation), plain.gated_activation(gate_up, activation), dtype)


@quick
@given(
    tokens=st.integers(1, 90),
    heads=st.sampled_from([(1, 1), (4, 2), (9, 3), (7, 1)]),
    # The head's size, RoPE's pairs, and the norm's groups.
    sizes=st.sampled_from([(8, 4, 1), (16, 8, 2), (96, 48, 1), (128, 48, 1), (20, 3, 1), (128, 64, 2)]),
    dtype=dtypes,
    norm=st.sampled_from([None, "before", "after"]),
    branched=st.booleans(),
    stores=st.booleans(),
)
def test_rope_store_writes_its_slots_and_no_others(tokens, heads, sizes, dtype, norm, branched, stores):
    (heads, kv_heads), (dim, pairs, groups), random = heads, sizes, randoms(dtype)
    qkv, angles = random(tokens, heads + 2 * kv_heads, dim), 3 * random(tokens + 5, 2 * pairs).float()
    cos_sin = torch.stack([angles.cos(), angles.sin()])[:, :tokens, pairs:]  # a graph's second table
    norm = norm and QkNorm(random(2, 2, dim), 1e-2, norm == "after", groups)
    slots = torch.randperm(2 * tokens, generator=torch.Generator().manual_seed(0))[:tokens].to(DEVICE)
    results = []
    for op in (rope_store, plain.rope_store):
        pool = torch.full((2, 2 * tokens, kv_heads, dim), torch.nan, dtype=dtype, device=DEVICE)
        store = KVStore(*pool, slots) if stores else None
        results.append((*op(qkv, kv_heads, cos_sin, norm, branches_of(tokens, branched), store), pool))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, dtype)
    assert results[0][-1].isfinite().sum() == stores * 2 * tokens * kv_heads * dim


def test_rope_store_stores_nothing_for_padding():
    pool, random = torch.full((4, 3, 2, 16), torch.nan, device=DEVICE), randoms(torch.float32)
    store = KVStore(pool[1], pool[2], torch.tensor([-1, 1, -1], device=DEVICE))
    rope_store(random(3, 6, 16), 2, random(2, 3, 8), store=store)
    assert pool.isfinite().any(3).any(2).nonzero().tolist() == [[1, 1], [2, 1]]


@quick
@given(st.integers(2, 300), st.sampled_from([8, 96, 3072]), dtypes, st.booleans(), st.booleans())
def test_add_modulate(tokens, width, dtype, adds, sandwich):
    random, edge = randoms(dtype), tokens // 3 + 1
    hidden, table = random(tokens, width) + 2, random(3, 3, width).float()
    runs = [(slice(edge), 2), (slice(edge, tokens), 0)]
    rows = modulation.TokenRows(runs, 2 * (torch.arange(tokens) < edge).to(DEVICE))
    arguments, before = (hidden, random(tokens, width) if adds else None, *table, rows, 1e-2, sandwich), hidden.clone()
    for ours, theirs in zip(add_modulate(*arguments), modulation.add_modulate(*arguments), strict=True):
        assert_near(ours, theirs, dtype)
    assert torch.equal(hidden, before)


def test_a_sum_that_overflows_float16_is_clipped_as_in_diffusers():
    large, ones = torch.tensor([[6e4, -6e4, 1, 0]], dtype=torch.float16, device=DEVICE), torch.ones(1, 4, device=DEVICE)
    lines = modulation.TokenRows([(slice(1), 0)], torch.zeros(1, dtype=torch.long, device=DEVICE))
    for op in (add_modulate, modulation.add_modulate):
        total, normed = op(large, large, ones, ones, ones, lines, 1e-6)
        assert total.tolist() == [[65504, -65504, 2, 0]] and normed.isfinite().all()
