"""The blocks in torch's operations: on a GPU, and on a CPU without the kernel."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.worker.attention import Attention, PagedAttention
from omni_backend.worker.device import Placement
from omni_backend.worker.experts import Experts
from omni_backend.worker.graphs import DecodeGraphs
from omni_backend.worker.quantize import quantized
from omni_backend.worker.stack import Block, Linear, Pass, Shape, Stack
from omni_backend.worker.table_attention import TableAttention, has_flash, is_causal


class TorchStack(Stack):
    def __init__(self, shape: Shape, blocks: Iterable[Block], placement: Placement) -> None:
        super().__init__(shape, placement)
        if shape.experts and placement.quantization:
            raise StartError("quantization: a mixture of experts runs only unquantized")
        self._blocks: list[Block] = [self._placed(block) for block in blocks]
        graphs = placement.device.type == "cuda" and not placement.eager and not shape.experts
        self._graphs = DecodeGraphs(self.through) if graphs else None

    def run(self, hidden: Tensor, step: Pass, layers: range | None = None) -> Tensor:
        causal = hidden.is_cuda and is_causal(step.segments, step.keys)
        if self._graphs and causal and len(hidden) == len(step.segments) and layers in (None, range(self.shape.depth)):
            return self._graphs.run(hidden, step)
        attention: Attention
        if causal and has_flash(step.cache):
            attention = TableAttention.of(step.cache, step.segments)
        else:
            attention = PagedAttention(step.cache, step.segments, step.keys)
        return self.through(hidden, step.cos, step.sin, attention, layers)

    def through(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention, layers: range | None = None
    ) -> Tensor:
        shape, pairs, cos, sin = self.shape, cos.shape[1], cos[:, None], sin[:, None]
        for layer in layers or range(shape.depth):
            block = self._blocks[layer]
            qkv = _apply(block.qkv, self._norm(hidden, block.attention_norm)).unflatten(1, (-1, shape.channels))
            q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
            for x, norm in ((q, block.q_norm), (k, block.k_norm)):
                if norm is not None:
                    x.copy_(self._norm(x, norm))
            low, high = qkv[:, : shape.heads + shape.kv_heads, : 2 * pairs].chunk(2, dim=2)
            turned = torch.addcmul(low * cos, high, sin, value=-1)
            high.copy_(torch.addcmul(high * cos, low, sin))
            low.copy_(turned)
            hidden = hidden + self.summed(_apply(block.out, attention(layer, q, k, v, block.window).flatten(1)))
            hidden = hidden + self.summed(self._mlp(block, self._norm(hidden, block.mlp_norm)))
        return hidden

    def summed(self, x: Tensor) -> Tensor:
        """Over the ranks that each have a part of a layer."""
        return x

    def _mlp(self, block: Block, x: Tensor) -> Tensor:
        activation = self.shape.activation
        if block.experts and not block.down.weight.numel():
            return block.experts(x, activation)
        gate, up = _apply(block.gate_up, x).chunk(2, dim=1)
        dense = _apply(block.down, activation(gate) * up)
        if block.shared_gate is not None:
            dense = dense * F.linear(x, block.shared_gate).sigmoid()
        return dense + block.experts(x, activation) if block.experts else dense

    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        norm, linear = self._placed(norm), self._placed(linear)
        return lambda hidden: _apply(linear, self._norm(hidden, norm)).float()

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, self.shape.epsilon)

    def _placed(self, value: Any) -> Any:
        placement = self.placement
        if isinstance(value, Linear) and placement.quantization:
            self.weight_bytes += value.weight.numel()
            weight = value.weight.to(placement.device, placement.dtype)
            return Linear(quantized(weight, placement.quantization), self._placed(value.bias))
        if isinstance(value, Block | Experts | Linear):
            return replace(value, **{field.name: self._placed(getattr(value, field.name)) for field in fields(value)})
        if isinstance(value, Tensor):
            value = value.detach().to(placement.device, placement.dtype)
            self.weight_bytes += value.nbytes
        return value


def _apply(linear: Linear, x: Tensor) -> Tensor:
    return F.linear(x, linear.weight, linear.bias)
