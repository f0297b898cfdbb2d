"""The CPU's forms of a diffusion transformer's ops. They take what the plain ones take from `layers.dit`."""

from collections.abc import Sequence
from ctypes import c_float, c_long, c_void_p
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from omni_backend.ops import plain
from omni_backend.ops.modulation import Lines
from omni_backend.ops.native.build import load_kernel
from omni_backend.ops.native.panels import Panels, narrowed
from omni_backend.ops.registry import Forms


def _require(fits: bool) -> None:
    """The kernel checks nothing, and a wrong size would have it write outside a tensor."""
    if not fits:
        raise ValueError("these operands do not fit the op")


class NativeDitOps:
    def __init__(self, head_dim: int, threads: int) -> None:
        """Raises Unavailable."""
        self._kernel, self._head_dim, self._threads = load_kernel(32, 32, head_dim, "dit.c"), head_dim, threads
        self._panels, self._piece = Panels(self._kernel, head_dim), c_long.in_dll(self._kernel, "piece_size").value
        self.forms: Forms = {
            "add_modulate": self._add_modulate,
            "rope_store": self._rope,
            "gelu_": self._gelu,
            "joint_attention": self._joint_attention,
            "linear": self._linear,
        }

    def pack(self, weight: Tensor) -> Tensor:
        """`linear` takes only these, and no other op does: it keeps its shape, but its values lie in panels."""
        if not self._fills_panels(weight):
            return weight
        return self._panels.of(narrowed(weight)).contiguous().view(weight.shape)

    def _fills_panels(self, weight: Tensor) -> bool:
        return not (len(weight) % self._panels.outputs or weight.shape[1] % self._panels.lanes)

    def _linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None, adds: bool = False
    ) -> Tensor:
        if not (self._fills_panels(weight) and len(x)):
            return plain.linear(x, weight.float(), bias, out, adds)
        rows, (outputs, inputs) = len(x), weight.shape
        y, packed = x.new_empty(rows, outputs) if out is None else out, x.new_empty(rows + self._panels.tile, inputs)
        _require(x.shape[1:] == (inputs,) and y.shape == (rows, outputs) and (bias is None or len(bias) == outputs))
        sizes = rows, inputs, outputs, 4 // weight.itemsize, adds
        self._call("linear", [y, x.contiguous(), weight.view(torch.float32), bias, packed], sizes)
        return y

    def _gelu(self, x: Tensor) -> Tensor:
        if x.numel() % self._panels.lanes:
            return plain.gelu_(x)
        self._call("gelu", [x], [x.numel()])
        return x

    def _add_modulate(
        self,
        hidden: Tensor,
        delta: Tensor | None,
        gate: Tensor,
        scale: Tensor,
        shift: Tensor,
        lines: Lines,
        eps: float,
        sandwich: bool = False,
    ) -> tuple[Tensor, Tensor]:
        (tokens, width), tables = hidden.shape, [each.contiguous() for each in (gate, scale, shift)]
        _require(width % self._panels.lanes == 0 and len(lines.of_tokens) == tokens)
        _require(delta is None or delta.shape == hidden.shape)
        _require(all(each.shape[1:] == (width,) and line < len(each) for each in tables for _, line in lines.runs))
        total, normed = hidden.new_empty(tokens, width), hidden.new_empty(tokens, width)
        inputs = hidden.contiguous(), None if delta is None else delta.contiguous(), *tables, lines.of_tokens
        self._call("add_modulate", [total, normed, *inputs], [tokens, width, sandwich], eps)
        return total, normed

    def _rope(
        self, qkv: Tensor, heads: int, cos_sin: Tensor, norm: plain.QkNorm | None, branches: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        qkv, tokens, pairs = qkv.contiguous(), len(qkv), cos_sin.shape[2]
        _require(qkv.shape[1:] == (3 * heads, self._head_dim) and 2 * pairs <= self._head_dim)
        _require(cos_sin.shape[:2] == (2, tokens) and (branches is None or len(branches) == tokens))
        _require(norm is None or norm.weight.shape == (1 if branches is None else 2, 2, self._head_dim))
        operands = qkv, cos_sin.contiguous(), norm.weight if norm else None, branches
        self._call("norm_and_rotate", operands, [tokens, heads, pairs], norm.eps if norm else 0)
        q, k, v = qkv.chunk(3, dim=1)
        return q, k, v

    def _joint_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
        heads, stride = q.shape[1], q.stride(0)
        layout = (sum(lengths), heads, self._head_dim), (self._head_dim, 1), stride, torch.float32
        _require(all((x.shape, x.stride()[1:], x.stride(0), x.dtype) == layout for x in (q, k, v)))
        rows = pairwise(accumulate(lengths, initial=0))
        pieces = torch.tensor([(first, *row) for row in rows for first in range(*row, self._piece)])
        y = q.new_empty(q.shape)
        self._call("joint_attention", [y, q[0], k[0], v[0], pieces], [len(pieces), heads, stride])
        return y

    def _call(self, name: str, tensors: Sequence[Tensor | None], sizes: Sequence[int], *floats: float) -> None:
        _require(all(x.is_contiguous() and x.dtype in (torch.float32, torch.int64) for x in tensors if x is not None))
        addresses = (c_void_p(None if x is None else x.data_ptr()) for x in tensors)
        getattr(self._kernel, name)(*addresses, *map(c_long, (*sizes, self._threads)), *map(c_float, floats))
