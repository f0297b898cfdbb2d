"""Checks each native op's operands, allocates its outputs, and launches its CPU kernel.

Each op has the signature of the plain torch op of the same name, whose docstring says what it computes. An op falls
back to the plain op when its kernel does not support the operands' shape or dtype.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import experts, grouped, joint_attention, lora, matrix, modulation, plain
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native import arguments
from omni_backend.ops.native.arguments import DENSE_KEYS_MULTIPLE, MAX_HEAD_DIM, NO_WINDOW, SAMPLE_BLOCK
from omni_backend.ops.native.graph import NativeGraphPool
from omni_backend.ops.native.launch import Launcher, empty
from omni_backend.ops.native.library import load_library
from omni_backend.ops.native.operands import DTYPES, NO_ARRAY, array, pointer, require, with_contiguous_rows
from omni_backend.ops.native.packing import Packed, PackedGroups, PackedMatrix, Packer, round_up
from omni_backend.ops.native.target import host_target
from omni_backend.ops.sampling import Rules

Ints = NDArray[np.int64]

# Each launch passes `work`, an estimate of its run time, which decides whether it runs on one thread or on all.
# The unit of work is the time of one multiply-add.
WORK_PER_ELEMENT = 16  # the cost of one element in an elementwise op
WORK_PER_WEIGHT = 4  # the cost of reading one weight from memory


class NativeOps:
    """Provides the CPU kernels as methods, each named after the field of `Ops` that it replaces. It is thread-safe."""

    def __init__(self, threads: int) -> None:
        self.target = host_target()
        self.launcher = Launcher(load_library(self.target), threads)
        self.pack = Packer(self.target).pack
        self._launch = self.launcher.launch
        self._lanes = self.target.lanes

    def graph_pool(self) -> NativeGraphPool:
        return NativeGraphPool(self.launcher)

    def fills_vectors(self, x: Tensor, width: int) -> bool:
        """Tells whether the kernels support `x`'s dtype, and `width` channels are a whole number of SIMD vectors."""
        return width % self._lanes == 0 and x.dtype in DTYPES

    def supports_heads(self, x: Tensor) -> bool:
        """Tells whether the RoPE and attention kernels support `x`, whose last axis is `head_dim`."""
        return self.fills_vectors(x, x.shape[-1]) and x.shape[-1] <= MAX_HEAD_DIM

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        are_matching_matrices = first.ndim == 2 and first.shape == second.shape and first.dtype is second.dtype
        if not (are_matching_matrices and self.fills_vectors(first, first.shape[1])):
            return torch.add(first, second)
        tokens, width = first.shape
        first = with_contiguous_rows(first)
        second = with_contiguous_rows(second)
        out = empty(tokens, width, dtype=first.dtype)
        args = arguments.Add(
            out=array(out, tokens, width),
            first=array(first, tokens, width),
            second=array(second, tokens, width),
            tokens=tokens,
            width=width,
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return out

    def add_rms_norm(
        self, hidden: Tensor, delta: Tensor | None, weight: Tensor, eps: float, branches: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens, width = hidden.shape
        if not self.fills_vectors(hidden, width):
            return plain.add_rms_norm(hidden, delta, weight, eps, branches)
        hidden = with_contiguous_rows(hidden)
        total = hidden
        if delta is not None:
            delta = with_contiguous_rows(delta)
            total = empty(tokens, width, dtype=hidden.dtype)
        normed = empty(tokens, width, dtype=hidden.dtype)
        # The kernel reads row 0 in place of an out-of-range row. Expecting at least one row rejects an empty weight.
        weight_rows = max(weight.shape[0], 1)
        args = arguments.AddRmsNorm(
            total=array(total, tokens, width),
            normed=array(normed, tokens, width),
            hidden=array(hidden, tokens, width),
            delta=array(delta, tokens, width),
            weight=array(weight, weight_rows, width),
            weight_rows=weight_rows,
            row_of_token=pointer(branches, torch.int64, tokens),
            tokens=tokens,
            width=width,
            eps=eps,
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return total, normed

    def add_modulate(
        self,
        hidden: Tensor,
        delta: Tensor | None,
        gate: Tensor,
        scale: Tensor,
        shift: Tensor,
        token_rows: modulation.TokenRows,
        eps: float,
        sandwich: bool = False,
    ) -> tuple[Tensor, Tensor]:
        tokens, width = hidden.shape
        if not self.fills_vectors(hidden, width):
            return modulation.add_modulate(hidden, delta, gate, scale, shift, token_rows, eps, sandwich)
        hidden = with_contiguous_rows(hidden)
        total = hidden
        if delta is not None:
            delta = with_contiguous_rows(delta)
            total = empty(tokens, width, dtype=hidden.dtype)
        normed = empty(tokens, width, dtype=hidden.dtype)
        gate, scale, shift = map(with_contiguous_rows, (gate, scale, shift))
        table_rows = max(scale.shape[0], 1)  # rejects an empty table, as in `add_rms_norm`
        args = arguments.AddModulate(
            total=array(total, tokens, width),
            normed=array(normed, tokens, width),
            hidden=array(hidden, tokens, width),
            delta=array(delta, tokens, width),
            gate=NO_ARRAY if delta is None else array(gate, table_rows, width),
            scale=array(scale, table_rows, width),
            shift=NO_ARRAY if sandwich else array(shift, table_rows, width),
            table_rows=table_rows,
            row_of_token=pointer(token_rows.of_tokens, torch.int64, tokens),
            tokens=tokens,
            width=width,
            sandwich=sandwich,
            eps=eps,
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return total, normed

    def gated_activation(self, gate_up: Tensor, activation: plain.Activation) -> Tensor:
        tokens = gate_up.shape[0]
        width = gate_up.shape[1] // 2
        kernel_activation = plain.kernel_activation(activation)
        if kernel_activation is None or not self.fills_vectors(gate_up, width):
            return plain.gated_activation(gate_up, activation)
        gate_up = with_contiguous_rows(gate_up)
        out = empty(tokens, width, dtype=gate_up.dtype)
        args = arguments.GatedActivation(
            out=array(out, tokens, width),
            gate_up=array(gate_up, tokens, 2 * width),
            tokens=tokens,
            width=width,
            activation=arguments.Activation(*kernel_activation),
        )
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return out

    def gelu_(self, x: Tensor, exact: bool = False) -> Tensor:
        if x.ndim != 2 or x.stride(1) != 1 or not self.fills_vectors(x, x.shape[1]):
            return plain.gelu_(x, exact)
        tokens, width = x.shape
        args = arguments.Gelu(tokens=tokens, x=array(x, tokens, width), width=width, exact=exact)
        self._launch(args, work=tokens * width * WORK_PER_ELEMENT)
        return x

    def rope_store(
        self,
        qkv: Tensor,
        kv_heads: int,
        cos_sin: Tensor,
        norm: plain.QkNorm | None = None,
        branches: Tensor | None = None,
        store: plain.KVStore | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self.supports_heads(qkv):
            return plain.rope_store(qkv, kv_heads, cos_sin, norm, branches, store)
        tokens, all_heads, head_dim = qkv.shape
        heads = all_heads - 2 * kv_heads
        pairs = cos_sin.shape[2]
        require(heads > 0 and kv_heads > 0 and 2 * pairs <= head_dim and cos_sin.dtype is torch.float32)
        require(norm is None or head_dim % (2 * norm.groups) == 0)
        qkv = with_contiguous_rows(qkv)
        if cos_sin.stride(2) != 1:
            cos_sin = cos_sin.contiguous()
        cos, sin = cos_sin
        qk = empty(tokens, heads + kv_heads, head_dim, dtype=qkv.dtype)
        norm_rows = max(norm.weight.shape[0], 1) if norm else 0
        slots = store.values.shape[0] if store else 0
        require(store is None or store.keys.shape[0] >= slots > 0)
        args = arguments.RopeStore(
            qk=array(qk, tokens, heads + kv_heads, head_dim),
            qkv=array(qkv, tokens, all_heads, head_dim),
            cos=array(cos, tokens, pairs),
            sin=array(sin, tokens, pairs),
            norm_weight=array(norm.weight, norm_rows, 2, head_dim) if norm else NO_ARRAY,
            norm_rows=norm_rows,
            row_of_token=pointer(branches, torch.int64, tokens) if norm else 0,
            norm_after_rope=norm is not None and norm.after_rope,
            norm_groups=norm.groups if norm else 0,
            eps=norm.eps if norm else 0,
            keys=array(store.keys, store.keys.shape[0], kv_heads, head_dim) if store else NO_ARRAY,
            values=array(store.values, slots, kv_heads, head_dim) if store else NO_ARRAY,
            slot_of_token=pointer(store.slots, torch.int64, tokens) if store else 0,
            slots=slots,
            tokens=tokens,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            pairs=pairs,
        )
        self._launch(args, work=qkv.numel() * WORK_PER_ELEMENT)
        q = qk[:, :heads]
        k = qk[:, heads:]
        v = qkv[:, -kv_heads:]
        return q, k, v

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if not isinstance(weight, Packed):
            return matrix.linear(x, weight, bias, out)
        if x.ndim != 2:
            flat_result = self.linear(x.reshape(-1, x.shape[-1]), weight, bias)
            return _copy_to_out_if_given(out, flat_result.reshape(*x.shape[:-1], -1))
        padding = round_up(weight.outputs, self._lanes) - weight.outputs
        if not padding:
            return self._multiply(x, weight, bias, out)
        # The kernel writes whole SIMD vectors, so compute a padded result and drop its extra columns.
        if bias is not None:
            bias = F.pad(bias, (0, padding))
        padded_result = self._multiply(x, weight, bias, out=None)
        return _copy_to_out_if_given(out, padded_result[:, : weight.outputs])

    def grouped_linear(
        self, x: Tensor, weight: grouped.GroupedMatrix, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if not isinstance(weight, PackedGroups):
            return grouped.grouped_linear(x, weight, bias, out)
        return self.linear(x, weight, bias, out)

    def add_linear(self, y: Tensor, x: Tensor, weight: Matrix) -> None:
        if isinstance(weight, Packed) and self.fills_vectors(y, weight.outputs):
            self._multiply(x, weight, bias=None, out=y, adds=True)
        else:
            y.add_(self.linear(x, weight))

    def _multiply(
        self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor | None, adds: bool = False
    ) -> Tensor:
        """Computes `x @ weight.T + bias`, with the columns padded to a whole number of SIMD vectors.

        `bias` and `out` must have the padded width. With `adds`, the result is added to `out` instead of replacing it.
        """
        rows = x.shape[0]
        panels, _scratch = self._panels(weight, None if bias is None else bias[None])
        if isinstance(weight, PackedGroups):
            x = weight.ordered(x)
        x = with_contiguous_rows(x)
        if out is None:
            out = empty(rows, panels.outputs, dtype=x.dtype)
        tiles = empty(round_up(rows, self.target.tile_rows), panels.inputs)
        args = arguments.Linear(
            out=array(out, rows, panels.outputs),
            x=array(x, rows, panels.inputs),
            matrix=panels,
            adds=adds,
            tokens=rows,
            tiles=tiles.data_ptr(),
        )
        self._launch(args, work=(rows + WORK_PER_WEIGHT) * panels.inputs * panels.outputs)
        return out

    def _panels(self, weight: Packed, bias: Tensor | None, experts: int = 1) -> tuple[arguments.Panels, Tensor | None]:
        """Returns the kernel's argument for a matrix, and scratch memory that the caller keeps until the launch."""
        if isinstance(weight, PackedMatrix):
            return weight.panels(self.target, bias, experts), None
        scratch = empty(self.launcher.threads, weight.columns, self.target.panel_outputs)
        return weight.panels(self.target, bias, scratch, experts), scratch

    def add_lora(self, y: Tensor, x: Tensor, weights: lora.LoraWeights, adapters: lora.AdapterMapping) -> None:
        tokens, inputs = x.shape
        ranks, outputs = weights.up.shape
        if not (self.fills_vectors(x, inputs) and self.fills_vectors(y, outputs)):
            lora.add_lora(y, x, weights, adapters)
            return
        require(x.dtype is y.dtype is weights.down.dtype is weights.up.dtype)
        x = with_contiguous_rows(x)
        inner = empty(tokens, ranks)
        slots = len(weights.used)
        args = arguments.AddLora(
            y=array(y, tokens, outputs),
            x=array(x, tokens, inputs),
            down=array(weights.down, ranks, inputs),
            up=array(weights.up, ranks, outputs),
            used_bounds=pointer(weights.used_bounds, torch.int64, 2 * slots),
            slots=slots,
            slot_of_token=pointer(adapters.slots, torch.int64, tokens),
            scale_of_token=pointer(adapters.scales, torch.float32, tokens),
            inner=inner.data_ptr(),
            tokens=tokens,
            ranks=ranks,
            inputs=inputs,
            outputs=outputs,
        )
        self._launch(args, work=(tokens + WORK_PER_WEIGHT) * ranks * (inputs + outputs))

    def joint_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
        if not self.supports_heads(q):
            return joint_attention.joint_attention(q, k, v, lengths)
        tokens, heads, head_dim = q.shape
        require(sum(lengths) == tokens and min(lengths) >= 0 and k.dtype is v.dtype)
        q, k, v = map(with_contiguous_rows, (q, k, v))
        out = empty(tokens, heads, head_dim, dtype=q.dtype)
        are_pairs = q.dtype is k.dtype is torch.bfloat16 and head_dim % (2 * self._lanes) == 0
        if are_pairs and self.target.has_bfloat16_dot:
            for sequence in zip(*(x.split(list(lengths)) for x in (out, q, k, v)), strict=True):
                self._dense_attention(*sequence)
            return out
        plan = _joint_plan(tuple(lengths))
        args = arguments.Attention(
            out=array(out, tokens, heads, head_dim),
            q=array(q, tokens, heads, head_dim),
            k=array(k, tokens, heads, head_dim),
            v=array(v, tokens, heads, head_dim),
            paged_keys=NO_ARRAY,
            paged_values=NO_ARRAY,
            plan=plan.ctypes.data,
            tokens=tokens,
            is_stored=False,
            block_size=1,
            page_stride=0,
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            window=NO_WINDOW,
            scale=head_dim**-0.5,
            soft_cap=0,
            sinks=0,
        )
        self._launch(args, work=2 * q.numel() * max(lengths), keeps_alive=plan)
        return out

    def _dense_attention(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        tokens, heads, head_dim = q.shape
        keys, values = empty(2, heads, round_up(tokens, DENSE_KEYS_MULTIPLE), head_dim, dtype=torch.bfloat16)
        args = arguments.DenseAttention(
            tokens=tokens,
            out=array(out, tokens, heads, head_dim),
            q=array(q, tokens, heads, head_dim),
            k=array(k, tokens, heads, head_dim),
            v=array(v, tokens, heads, head_dim),
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            heads=heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
        )
        self._launch(args, work=2 * q.numel() * tokens)

    def experts(
        self, x: Tensor, mixture: experts.Experts, activation: plain.Activation, slots: Tensor | None = None
    ) -> Tensor:
        gate_up = mixture.gate_up
        down = mixture.down
        kernel_activation = plain.kernel_activation(activation)
        if kernel_activation is None or not (isinstance(gate_up, Packed) and isinstance(down, Packed)):
            return experts.experts(x, mixture, activation, slots, self.gated_activation)
        tokens, width = x.shape
        all_experts = mixture.router.shape[0]
        own_experts = len(mixture.own)
        require(gate_up.inputs == down.outputs == width and gate_up.outputs == 2 * down.inputs)
        require(0 < mixture.top_k <= all_experts)
        x = with_contiguous_rows(x)
        # An assignment is one token routed to one expert. The kernel groups the assignments by expert, and pads each
        # group to a whole number of matmul tiles. The scratch buffers are sized for the worst case.
        assignments = tokens * mixture.top_k
        max_groups = min(own_experts, assignments)
        max_padding_rows = max_groups * (self.target.tile_rows - 1)
        rows = assignments + max_padding_rows
        out = empty(tokens, width, dtype=x.dtype)
        scores = empty(tokens, all_experts)
        weights = empty(assignments)
        chosen = empty(assignments, dtype=torch.int64)
        if mixture.routing:
            weights.copy_(mixture.routing.weights.flatten())
            chosen.copy_(mixture.routing.chosen.flatten() - mixture.own.start)
        row_of_assignment = empty(assignments, dtype=torch.int64)
        groups = empty(own_experts, 3, dtype=torch.int64)
        tiles = empty(rows, max(width, down.inputs))
        inner = empty(rows, gate_up.outputs, dtype=x.dtype)
        results = empty(rows, width, dtype=x.dtype)
        gate_up_panels, _gate_up_scratch = self._panels(gate_up, mixture.gate_up_bias, own_experts)
        down_panels, _down_scratch = self._panels(down, mixture.down_bias, own_experts)
        args = arguments.Experts(
            out=array(out, tokens, width),
            x=array(x, tokens, width),
            router=array(mixture.router, all_experts, width),
            router_bias=pointer(mixture.router_bias, torch.float32, all_experts),
            gate_up=gate_up_panels,
            down=down_panels,
            activation=arguments.Activation(*kernel_activation),
            tokens=tokens,
            experts=all_experts,
            first_own=mixture.own.start,
            own_experts=own_experts,
            top_k=mixture.top_k,
            normalised=mixture.normalised,
            is_routed=mixture.routing is not None,
            scores=scores.data_ptr(),
            weights=weights.data_ptr(),
            chosen=chosen.data_ptr(),
            row_of_assignment=row_of_assignment.data_ptr(),
            groups=groups.data_ptr(),
            tiles=tiles.data_ptr(),
            inner=array(inner, rows, gate_up.outputs),
            results=array(results, rows, width),
        )
        weights_per_expert = 3 * width * down.inputs  # the gate, up and down projections
        self._launch(args, work=(assignments + max_groups * WORK_PER_WEIGHT) * weights_per_expert)
        return out

    def sample(self, logits: Tensor, rules: Rules) -> Tensor:
        requests, vocabulary = logits.shape
        require(logits.dtype is torch.float32 and vocabulary > 0)
        logits = with_contiguous_rows(logits)
        settings = rules.settings.contiguous()
        keys = rules.keys.contiguous()
        floors = rules.floors.contiguous()
        padded_vocabulary = round_up(vocabulary, SAMPLE_BLOCK)
        tokens = empty(requests, dtype=torch.int64)
        weights = empty(self.launcher.threads, padded_vocabulary)
        args = arguments.Sample(
            out=tokens.data_ptr(),
            logits=array(logits, requests, vocabulary),
            settings=pointer(settings, torch.float32, 3 * requests),
            keys=pointer(keys, torch.int32, 2 * requests),
            floors=pointer(floors, torch.float32, requests),
            weights=weights.data_ptr(),
            tokens=requests,
            vocabulary=vocabulary,
            padded_vocabulary=padded_vocabulary,
        )
        # A request is never split between threads, so only the requests after the first gain from more threads.
        self._launch(args, work=(requests - 1) * vocabulary * WORK_PER_ELEMENT)
        return tokens


def _copy_to_out_if_given(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)


def attention_plan(*, kv_lens: Ints, token_counts: Ints, contexts: Ints, page_counts: Ints, pages: Ints) -> Ints:
    """Packs a step's attention metadata into the one int64 array that the attention kernel reads.

    The array starts with the number of sequences, and the arguments follow in this order.

    Args:
        kv_lens: For each query token, the position in its sequence at which the keys that it attends to end.
        token_counts: For each sequence, its number of query tokens in this step.
        contexts: For each sequence, the number of tokens that were in the KV cache before this step.
        page_counts: For each sequence, the length of its block table.
        pages: The block tables of all sequences, concatenated.
    """
    return np.concatenate([[len(token_counts)], kv_lens, token_counts, contexts, page_counts, pages], dtype=np.int64)


@functools.lru_cache(maxsize=8)  # all the layers of a step have the same lengths
def _joint_plan(lengths: tuple[int, ...]) -> Ints:
    """Returns the plan for bidirectional attention within each sequence, without a KV cache."""
    counts = np.array(lengths, np.int64)
    zeros = np.zeros_like(counts)
    kv_lens = counts.repeat(counts)
    no_pages = np.empty(0, np.int64)
    return attention_plan(kv_lens=kv_lens, token_counts=counts, contexts=zeros, page_counts=zeros, pages=no_pages)
