"""Checks the operands of the recurrent layers' and the gates' ops, and launches their CPU kernels, as `ops.py` does."""

import torch
from torch import Tensor

from omni_backend.ops import gates, recurrent
from omni_backend.ops.native import arguments
from omni_backend.ops.native.launch import empty
from omni_backend.ops.native.operands import array, pointer, require, with_contiguous_rows
from omni_backend.ops.native.ops import WORK_PER_ELEMENT, NativeOps
from omni_backend.ops.recurrent import DeltaRule, StateStore

WORK_PER_STATE_VALUE = 8  # for each token


class NativeRecurrentOps(NativeOps):
    """Adds these ops to the others."""

    def causal_conv(self, x: Tensor, weight: Tensor, store: StateStore) -> Tensor:
        tokens, heads, width = x.shape
        if not self.fills_vectors(x, width):
            return recurrent.causal_conv(x, weight, store)
        taps = len(weight)
        x = with_contiguous_rows(x)
        out = empty(tokens, heads, width, dtype=x.dtype)
        args = arguments.CausalConv(
            tokens=tokens,
            out=array(out, tokens, heads, width),
            x=array(x, tokens, heads, width),
            weight=pointer(weight, torch.float32, taps * heads * width),
            states=_states(store, tokens, heads, (taps - 1) * width),
            heads=heads,
            width=width,
            taps=taps,
        )
        self._launch(args, work=x.numel() * taps * WORK_PER_ELEMENT)
        return out

    def gated_delta_rule(self, qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, store: StateStore) -> Tensor:
        has_kernel = self.fills_vectors(qkv, rule.key_dim) and self.fills_vectors(qkv, rule.value_dim)
        if not has_kernel or rule.key_dim > arguments.MAX_HEAD_DIM:
            return recurrent.gated_delta_rule(qkv, b, a, rule, store)
        tokens, key_heads, _ = qkv.shape
        value_heads = len(rule.decay_rates)
        require(value_heads % key_heads == 0)
        width = 2 * rule.key_dim + value_heads // key_heads * rule.value_dim
        size = rule.key_dim * rule.value_dim
        qkv, b, a = map(with_contiguous_rows, (qkv, b, a))
        out = empty(tokens, value_heads, rule.value_dim, dtype=qkv.dtype)
        args = arguments.GatedDeltaRule(
            tokens=tokens,
            out=array(out, tokens, value_heads, rule.value_dim),
            qkv=array(qkv, tokens, key_heads, width),
            b=array(b, tokens, value_heads),
            a=array(a, tokens, value_heads),
            decay_rates=pointer(rule.decay_rates, torch.float32, value_heads),
            decay_bias=pointer(rule.decay_bias, torch.float32, value_heads),
            states=_states(store, tokens, value_heads, size),
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
        )
        self._launch(args, work=tokens * value_heads * size * WORK_PER_STATE_VALUE)
        return out

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = x.shape
        head_dim = len(weight)
        if not self.fills_vectors(x, head_dim):
            return gates.gated_rms_norm(x, gate, weight, eps)
        require(width % head_dim == 0)
        x, gate = map(with_contiguous_rows, (x, gate))
        out = empty(tokens, width, dtype=x.dtype)
        args = arguments.GatedRmsNorm(
            tokens=tokens,
            out=array(out, tokens, width),
            x=array(x, tokens, width),
            gate=array(gate, tokens, width),
            weight=pointer(weight, torch.float32, head_dim),
            width=width,
            head_dim=head_dim,
            eps=eps,
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor, added: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        if not self.fills_vectors(x, width):
            return gates.sigmoid_gate(x, gate, added)
        gate_width = 1 if gate.shape[1] == 1 else width
        x, gate = map(with_contiguous_rows, (x, gate))
        added = None if added is None else with_contiguous_rows(added)
        out = empty(tokens, width, dtype=x.dtype)
        args = arguments.SigmoidGate(
            tokens=tokens,
            out=array(out, tokens, width),
            x=array(x, tokens, width),
            gate=array(gate, tokens, gate_width),
            added=array(added, tokens, width),
            width=width,
            gate_width=gate_width,
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return out


def _states(store: StateStore, tokens: int, heads: int, size: int) -> arguments.States:
    """Describes a state of so many heads, each with `size` values. The plan's maker has checked its page numbers."""
    plan = store.plan
    last_page = store.first_page + (store.first_head + heads - 1) // store.heads_per_page
    require(store.heads_per_page * size <= store.pool.shape[1] and last_page < plan.state_pages)
    return arguments.States(
        pool=pointer(store.pool, torch.float32, store.pool.numel()),
        page_size=store.pool.shape[1],
        header=pointer(plan.header, torch.int64, recurrent.HEADER),
        row_of_token=pointer(plan.row_of_token, torch.int64, tokens),
        rows=pointer(plan.rows, torch.int64, len(plan.rows)),
        state_pages=plan.state_pages,
        first_page=store.first_page,
        first_head=store.first_head,
        heads_per_page=store.heads_per_page,
    )
