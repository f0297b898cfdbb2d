"""Norms each head, applies RoPE, and stores the keys and values in their pages, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.plain import KVStore, QkNorm


@triton.jit
def rotated(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return low * cos - high * sin, high * cos + low * sin


# A model with several RoPE tables gives each layer a slice of the step's cosines and sines.
@triton.jit(do_not_specialize=["tokens", "cos_sin_stride"], do_not_specialize_on_alignment=["cosines", "sines"])
def _rope_store(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    weight: tl.tensor,
    branches: tl.tensor,
    qk: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    cos_sin_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    AFTER_ROPE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Takes one head of one token in each row, in three parts: the pairs' low halves, their high halves, the rest."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    token = row // (HEADS + KV_HEADS)
    head = row % (HEADS + KV_HEADS)
    present = token < tokens
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_pairs = present & (pair < PAIRS)
    in_rest = present & (channel >= 2 * PAIRS) & (channel < DIM)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    low = tl.load(source + pair, in_pairs, 0.0).to(tl.float32)
    high = tl.load(source + PAIRS + pair, in_pairs, 0.0).to(tl.float32)
    if 2 * PAIRS < DIM:
        rest = tl.load(source + channel, in_rest, 0.0).to(tl.float32)
    cos = tl.load(cosines + token * cos_sin_stride + pair, in_pairs, 0.0)
    sin = tl.load(sines + token * cos_sin_stride + pair, in_pairs, 0.0)

    if AFTER_ROPE:
        low, high = rotated(low, high, cos, sin)
    if weight is not None:
        head_weight = weight + (head >= HEADS).to(tl.int64) * DIM
        if branches is not None:
            head_weight += tl.load(branches + token, present, 0) * 2 * DIM
        squares = low * low + high * high
        inverse_rms = tl.zeros((ROWS, PADDED_PAIRS), tl.float32)
        for group in tl.static_range(GROUPS):
            member = pair // (PAIRS // GROUPS) == group
            total = tl.sum(tl.where(member, squares, 0.0), 1)[:, None]
            if 2 * PAIRS < DIM:
                total += tl.sum(rest * rest, 1)[:, None]
                rest *= tl.rsqrt(total / DIM + eps) * tl.load(head_weight + channel, in_rest, 0.0).to(tl.float32)
            inverse_rms = tl.where(member, tl.rsqrt(total * GROUPS / DIM + eps), inverse_rms)
        low *= inverse_rms * tl.load(head_weight + pair, in_pairs, 0.0).to(tl.float32)
        high *= inverse_rms * tl.load(head_weight + PAIRS + pair, in_pairs, 0.0).to(tl.float32)
    if not AFTER_ROPE:
        low, high = rotated(low, high, cos, sin)

    tl.store(qk + row * DIM + pair, low, in_pairs)
    tl.store(qk + row * DIM + PAIRS + pair, high, in_pairs)
    if 2 * PAIRS < DIM:
        tl.store(qk + row * DIM + channel, rest, in_rest)
    if slots is not None:
        slot = tl.load(slots + token, present, -1)
        stored = (slot >= 0) & (head >= HEADS)
        target = (slot * KV_HEADS + head - HEADS) * DIM
        tl.store(keys + target + pair, low, stored & in_pairs)
        tl.store(keys + target + PAIRS + pair, high, stored & in_pairs)
        if 2 * PAIRS < DIM:
            tl.store(keys + target + channel, rest, stored & in_rest)
        in_value = stored & (channel < DIM)
        tl.store(values + target + channel, tl.load(source + KV_HEADS * DIM + channel, in_value), in_value)


def rope_store(
    qkv: Tensor,
    kv_heads: int,
    cos_sin: Tensor,
    norm: QkNorm | None = None,
    branches: Tensor | None = None,
    store: KVStore | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    qkv = qkv.contiguous()
    tokens, all_heads, dim = qkv.shape
    heads = all_heads - 2 * kv_heads
    pairs = cos_sin.shape[2]
    weight, eps, after_rope, groups = norm or (None, 0.0, False, 1)
    if groups > 1 and 2 * pairs < dim:
        raise ValueError("a norm in groups needs RoPE over the whole head")
    if cos_sin.stride(2) != 1:
        cos_sin = cos_sin.contiguous()
    keys, values, slots = store or (None, None, None)
    qk = qkv.new_empty(tokens, heads + kv_heads, dim)
    padded_dim = triton.next_power_of_2(dim)
    rows = rows_per_program(padded_dim)
    launch(
        _rope_store,
        (triton.cdiv(tokens * (heads + kv_heads), rows),),
        qkv=qkv,
        cosines=cos_sin[0],
        sines=cos_sin[1],
        weight=weight,
        branches=branches if norm else None,
        qk=qk,
        keys=keys,
        values=values,
        slots=slots,
        tokens=tokens,
        cos_sin_stride=cos_sin.stride(1),
        eps=eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=pairs,
        AFTER_ROPE=after_rope,
        GROUPS=groups,
        ROWS=rows,
        PADDED_PAIRS=triton.next_power_of_2(pairs),
        PADDED_DIM=padded_dim,
    )
    return qk[:, :heads], qk[:, heads:], qkv[:, -kv_heads:]
