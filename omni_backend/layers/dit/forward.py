"""One pass through some blocks, as matrix products with one op between each two."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import PackedRows, Runs
from omni_backend.layers.dit.block import TEXT
from omni_backend.layers.linear import Lora
from omni_backend.ops.joint_attention import cross_attention
from omni_backend.ops.plain import QkNorm
from omni_backend.ops.registry import Ops


@dataclass(frozen=True)
class DitBlock:
    weights: Mapping[str, Tensor]  # by the names in its shard, with NAME.bias beside a linear layer's
    loras: Mapping[str, Mapping[str, Lora]]  # for each adapter in this pass, by the same names
    gated: bool
    parallel: bool
    columns: tuple[int, int] | None


class DitPass:
    """A layer's output is added to the stream only by the op that norms the next layer's input."""

    _block: DitBlock

    def __init__(self, shape: Shape, seqs: PackedRows, ops: Ops, ranks: Collectives) -> None:
        """`shape` is that of the whole model."""
        self._shape, self._seqs, self._ops, self._ranks = shape, seqs, ops, ranks
        self._hidden = seqs.hidden
        self._delta: Tensor | None = None
        self._gate: Tensor | None = None

    def run(self, block: DitBlock) -> None:
        self._block, add_up = block, self._ranks.all_reduce
        table = self._modulation()
        x = self._normed(table[0])
        if block.parallel:
            self._delta = add_up(self._mlp(x, onto=self._attention(x)))
            return
        self._delta = add_up(self._attention(x))
        if (norm := block.weights.get("cross_norm")) is not None:
            fixed = F.pad(norm, (0, 0, 0, 1), value=1)[:, None].expand_as(table[0]).contiguous()
            self._delta = add_up(self._cross_attention(self._normed(fixed)))
        self._delta = add_up(self._mlp(self._normed(table[1])))

    def result(self) -> list[Tensor]:
        assert self._gate is not None
        self._normed(self._gate.expand(3, -1, -1))
        return self._seqs.unpack(self._ranks.all_tokens(self._hidden, sum(self._seqs.lengths)))

    def _normed(self, modulation: Tensor) -> Tensor:
        """The next layer's input, from its shift, scale and gate."""
        (shift, scale, gate), sandwich = modulation, "sandwich" in self._block.weights
        before = gate if self._gate is None else self._gate
        self._hidden, x = self._ops.add_modulate(
            self._hidden, self._delta, before, scale, shift, self._seqs.lines, self._shape.rms_norm_eps, sandwich
        )
        self._delta, self._gate = None, gate
        return x

    def _modulation(self) -> Tensor:
        """As [attention or MLP, shift or scale or gate, lines, width], in float32."""
        block, conditioning, width = self._block, self._seqs.conditioning, self._shape.hidden_size
        found = None
        if "modulation" in block.weights:
            own = self._ranks.own_channels(conditioning)
            found = self._ranks.all_reduce(self._project("modulation", own, self._seqs.of_lines))
        elif block.columns:
            found = conditioning[:, slice(*block.columns)]
        if (norms := block.weights.get("sandwich")) is not None:
            scale, gate = norms.transpose(0, 1)[:, :, None].expand(-1, -1, len(conditioning), -1)
            if found is not None:
                more, opening = found.float().unflatten(1, (2, 2, width)).permute(2, 1, 0, 3)
                scale, gate = torch.addcmul(scale, scale, more), gate * opening.tanh()
            return torch.stack([scale, scale, gate], dim=1)
        assert found is not None
        found = found + block.weights["offset"] if "offset" in block.weights else found
        table = found.new_empty(found.shape[1] // (3 * width), 3, len(found), width, dtype=torch.float32)
        table.copy_(found.unflatten(1, (-1, 3, width)).permute(1, 2, 0, 3))[:, 1].add_(1)
        return table

    def _attention(self, x: Tensor) -> Tensor:
        shape, seqs, ranks, weight = self._shape, self._seqs, self._ranks, self._block.weights["qk_norm"]
        qkv, norm = self._project("qkv", x, seqs.of_tokens), None
        if shape.qk_norm:
            norm = QkNorm(weight, shape.rms_norm_eps)
        else:
            self._norm_over_heads(qkv.unflatten(1, (3, -1))[:, :2], weight[0])
        qkv = qkv.unflatten(1, (-1, shape.head_dim))
        qkv = ranks.tokens_to_heads(qkv, qkv.shape[1] // 3, sum(seqs.lengths))
        branches = seqs.branches if len(weight) > 1 else None
        q, k, v = self._ops.rope_store(qkv, qkv.shape[1] // 3, seqs.cos_sin, norm, branches)
        attended = ranks.heads_to_tokens(self._ops.joint_attention(q, k, v, seqs.lengths))
        return self._project("out", attended.flatten(1), seqs.of_tokens)

    def _cross_attention(self, x: Tensor) -> Tensor:
        seqs, weights, heads = self._seqs, self._block.weights, (-1, self._shape.head_dim)
        q, attended = self._norm_over_heads(self._project("cross_q", x, seqs.of_tokens), weights["cross_q_norm"]), None
        for number, context in enumerate(seqs.contexts):
            k, v = self._project(f"cross_kv{number}", context, seqs.of_context(number)).chunk(2, dim=1)
            self._norm_over_heads(k, weights[f"cross_k_norm{number}"])
            k, v = (each.unflatten(1, heads).unflatten(0, (len(seqs.lengths), -1)) for each in (k, v))
            own = cross_attention(q.unflatten(1, heads), k, v, seqs.row_runs)
            attended = own if attended is None else attended.add_(own)
        assert attended is not None
        return self._project("cross_out", attended.flatten(1), seqs.of_tokens)

    def _norm_over_heads(self, x: Tensor, weight: Tensor) -> Tensor:
        """In place. Tensor ranks each have some of the heads."""
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
        mean = self._ranks.all_reduce(squares.contiguous()) / (self._shape.heads * self._shape.head_dim)
        return x.mul_(mean.add_(self._shape.rms_norm_eps).rsqrt_()).mul_(weight)

    def _mlp(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        inner = self._project("up", x, self._seqs.of_tokens)
        inner = self._ops.gated_activation(inner, F.silu) if self._block.gated else self._ops.gelu_(inner)
        return self._project("down", inner, self._seqs.of_tokens, onto)

    def _project(self, name: str, x: Tensor, runs: Runs, onto: Tensor | None = None) -> Tensor:
        """The result is added to `onto`, for a layer that has one branch."""
        weights, linear = self._block.weights, self._ops.linear
        names = name, TEXT + name if TEXT + name in weights else name
        if names[1] == name:
            y = linear(x, weights[name], weights.get(f"{name}.bias"), onto, adds=onto is not None)
        else:
            y = x.new_empty(len(x), weights[name].shape[0])
            for place, branch in runs.branches:
                linear(x[place], weights[names[branch]], weights.get(f"{names[branch]}.bias"), y[place])
        for place, branch, seq in runs.adapted:
            if lora := self._block.loras[seq.adapter].get(names[branch]):
                y[place].addmm_(F.linear(x[place], lora.down), lora.up.T, alpha=seq.adapter_scale)
        return y
