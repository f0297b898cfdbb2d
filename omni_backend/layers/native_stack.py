"""Packs a model's weights for the kernel, and calls it. The structures mirror those in the C files."""

import ctypes
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_float, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.metadata import ForwardBatch, KVMode
from omni_backend.layers.block import Block, Shape
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.linear import Linear
from omni_backend.layers.stack import Stack
from omni_backend.ops.device import Placement, huge_pages
from omni_backend.ops.fp8 import widened
from omni_backend.ops.native.build import Unavailable, load_kernel
from omni_backend.ops.native.panels import Panels, narrowed
from omni_backend.ops.quantize import int8_weights

NO_WINDOW = 1 << 40
ARENA_BYTES = 128 << 20  # matrices share these, since most are smaller than a few huge pages


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels scale bias") + _fields(c_long, "inputs outputs pack")


class _Block(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "attention_norm q_norm k_norm mlp_norm"),
        *_fields(_Matrix, "qkv out gate_up down"),
        ("window", c_long),
    ]


class _Step(ctypes.Structure):
    _fields_ = [
        *_fields(c_long, "threads tokens heads kv_heads rotary block_size pool_layers stores keys_only"),
        ("epsilon", c_float),
        *_fields(c_void_p, "pool segments"),
        ("segment_count", c_long),
        *_fields(c_void_p, "pages kv_lens cos sin hidden qkv inner packed"),
    ]


def _traced(name: str) -> AbstractContextManager[object]:
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else nullcontext()


def what_it_lacks(shape: Shape, placement: Placement) -> str | None:
    """Of what this model's blocks have."""
    parallel = placement.rank.parallel if placement.rank else None
    needs = {
        "experts": shape.experts,
        "generation branch": shape.branched,
        "adapters": shape.adapted,
        "such norm over heads": shape.norm_after_rope or shape.qk_norm_groups > 1,
        "tensor, expert or sequence ranks": parallel and parallel.tensor * parallel.expert * parallel.sequence > 1,
    }
    return next((name for name, needed in needs.items() if needed), None)


class NativeStack(Stack):
    def __init__(self, shape: Shape, blocks: Iterable[Block], placement: Placement) -> None:
        """Raises Unavailable before it takes any of `blocks`."""
        super().__init__(shape, placement)
        self.kernels = Kernels(shape, placement, "native")
        if lacking := what_it_lacks(shape, placement):
            raise Unavailable(f"it has no {lacking}")
        if placement.dtype not in (torch.float32, torch.bfloat16):
            raise Unavailable(f"it has no {placement.dtype_name}")
        if shape.activation is not F.silu:
            raise Unavailable("it has no activation but SiLU")
        bits = 8 * placement.dtype.itemsize
        self._kernel = load_kernel(8 if placement.quantization else bits, bits, shape.head_dim)
        sizes = (shape.hidden_size, shape.intermediate_size, shape.heads * shape.head_dim)
        self._panels = Panels(self._kernel, shape.head_dim, *sizes)
        self._arena = torch.empty(0)
        self._kept: list[Tensor] = []  # whatever the structures point to
        self._blocks = (_Block * shape.num_layers)(*map(self._block, blocks))
        self.block_bytes = self._kept_bytes
        self._scratch = torch.empty(0)
        # Measured: each thread is at its full rate from about this many tokens on.
        self.saturation = 128 * placement.threads

    def run(self, hidden: Tensor, batch: ForwardBatch, layers: range | None = None) -> Tensor:
        shape, layers, plan, cache = self.shape, layers or range(self.shape.num_layers), batch.plan, batch.cache
        tokens, stores, layout = len(hidden), plan.mode is KVMode.STORED, cache.layout
        plan.check(cache)
        state = hidden.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        cos_sin = batch.cos_sin.float().contiguous()
        # The kernel checks nothing, and a wrong size would have it write outside a tensor.
        if (
            (layout.heads, layout.head_dim, len(layout.layers)) != (shape.kv_heads, shape.head_dim, shape.num_layers)
            or cache.tensor.dtype is not self.placement.dtype
            or state.shape != (tokens, shape.hidden_size)
            or cos_sin.shape != (2, tokens, shape.rope_pairs)
            or plan.mode is KVMode.NONE
            or len(plan.kv_lens) != tokens
            or not 0 <= layers.start < layers.stop <= shape.num_layers
        ):
            raise ValueError("this step does not fit the model")
        inner = max(shape.intermediate_size, shape.heads * shape.head_dim)
        qkv = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        packed = (tokens + self._panels.tile) * max(inner, shape.hidden_size)
        scratch = self._room(tokens * qkv, tokens * inner, packed)
        table = np.column_stack([plan.first_tokens, plan.counts, plan.contexts, plan.first_pages])
        cosines = cos_sin.data_ptr()
        arguments = _Step(
            *(self.placement.threads, tokens, shape.heads, shape.kv_heads, shape.rope_pairs),
            *(
                layout.block_size,
                shape.num_layers,
                stores,
                batch.keys_only,
                shape.rms_norm_eps,
                cache.tensor.data_ptr(),
            ),
            *(table.ctypes.data, len(table), plan.pages.ctypes.data, plan.kv_lens.ctypes.data),
            *(cosines, cosines + cos_sin.nbytes // 2, state.data_ptr(), *scratch),
        )
        with _traced("omni::blocks"):
            self._kernel.run_blocks(byref(arguments), self._blocks, c_long(layers.start), c_long(layers.stop))
        return state.to(hidden.dtype)

    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        matrix, scale, outputs = self._matrix(linear), c_void_p(self._floats(norm)), len(linear.weight)
        epsilon, threads = c_float(self.shape.rms_norm_eps), c_long(self.placement.threads)

        self.head_bytes = self._kept_bytes - self.block_bytes

        def project(hidden: Tensor) -> Tensor:
            seqs = len(hidden)
            x, y = hidden.float().reshape(seqs, matrix.inputs).contiguous(), torch.empty(seqs, matrix.outputs)
            (packed,) = self._room((seqs + self._panels.tile) * matrix.inputs)
            operands = (c_void_p(x.data_ptr()), c_long(seqs), c_void_p(y.data_ptr()), c_void_p(packed))
            with _traced("omni::projection"):
                self._kernel.project(byref(matrix), scale, epsilon, *operands, threads)
            return y[:, :outputs]

        return project

    @property
    def _kept_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._kept)

    def _room(self, *sizes: int) -> list[int]:
        """Addresses for so many floats each, good until the next call. Fresh memory would fault at each step."""
        if len(self._scratch) < sum(sizes):
            self._scratch = huge_pages(8 * sum(sizes)).view(torch.float32)
        return [self._scratch.data_ptr() + 4 * sum(sizes[:index]) for index in range(len(sizes))]

    def _block(self, block: Block) -> _Block:
        qk_norms = (None, None) if block.qk_norm is None else block.qk_norm[0]
        norms = map(self._floats, (block.attention_norm, *qk_norms, block.mlp_norm))
        matrices = [self._matrix(block.qkv), self._matrix(block.out), self._matrix(block.gate_up, gated=True)]
        return _Block(*norms, *matrices, self._matrix(block.down), block.window or NO_WINDOW)

    def _matrix(self, linear: Linear, gated: bool = False) -> _Matrix:
        def in_panels(outputs: Tensor) -> Tensor:
            if gated:
                return outputs.unflatten(0, (2, -1, self._panels.lanes)).transpose(0, 1).flatten(0, 2)
            missing = -len(outputs) % self._panels.outputs
            return torch.cat([outputs, outputs.new_zeros(missing, *outputs.shape[1:])]) if missing else outputs

        weight, scale = widened(linear.weight, linear.scale, self.placement.dtype), None
        if self.placement.quantization:
            weight, scale = int8_weights(weight)
        else:
            weight = narrowed(weight)
        weight = in_panels(weight)
        lanes = self._panels.of(weight)
        panels = self._take(weight.nbytes).view(weight.dtype).view(lanes.shape).copy_(lanes)
        extras = (self._floats(None if each is None else in_panels(each)) for each in (scale, linear.bias))
        return _Matrix(self._keep(panels), *extras, weight.shape[1], len(weight), lanes.shape[-1])

    def _take(self, size: int) -> Tensor:
        if len(self._arena) < size:
            self._arena = huge_pages(max(size, ARENA_BYTES))
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken

    def _floats(self, values: Tensor | None) -> int | None:
        return None if values is None else self._keep(values.to(torch.float32, copy=True).contiguous())

    def _keep(self, tensor: Tensor) -> int:
        self._kept.append(tensor)
        return tensor.data_ptr()
