"""The blocks, as matrix products with one op between each two. The ops are our kernels, or plain torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch
from omni_backend.distributed.collectives import Collectives
from omni_backend.errors import StartError
from omni_backend.layers.block import Block, Shape
from omni_backend.layers.kernel_check import Uses
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.linear import Adapters, Linear, Lora, Loras
from omni_backend.layers.sharding import shard_layer
from omni_backend.layers.stack import Stack
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.device import Placement, upload
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import Scale, widened
from omni_backend.ops.plain import QkNorm
from omni_backend.ops.quantize import quantized


class DecoderStack(Stack):
    def __init__(self, shape: Shape, blocks: Iterable[Block], placement: Placement) -> None:
        """`shape` and `blocks` are this rank's shards."""
        super().__init__(shape, placement)
        if shape.experts and placement.quantization:
            raise StartError("quantization: a mixture of experts runs only unquantized")
        self._ranks = Collectives(placement.rank)
        self.adapter_numbers: dict[str, int] = {}
        self._blocks: list[Block] = [self._placed(block) for block in blocks]
        self.block_bytes = sum(map(self._size, self._blocks))
        heads, kv_heads = self._ranks.attention_heads(shape.heads, shape.kv_heads)
        qk_norm = any(block.qk_norm is not None for block in self._blocks)
        self.kernels = Kernels(replace(shape, heads=heads, kv_heads=kv_heads, qk_norm=qk_norm), placement)
        self.kernels.uses = Uses.of(self._blocks)

    def run(self, hidden: Tensor, batch: ForwardBatch, layers: range | None = None) -> Tensor:
        attention, (mapping, branches) = self.kernels.attention(batch.cache, batch.plan), self._mapping(batch.plan)
        return self.forward(hidden, batch.cos_sin, attention, mapping, branches, layers, batch.keys_only)

    def forward(
        self,
        inputs: Tensor,
        cos_sin: Tensor,
        attention: AttentionBackend,
        mapping: TokenMapping,
        branches: Tensor | None,
        layers: range | None = None,
        keys_only: bool = False,
    ) -> Tensor:
        """`mapping` is for this rank's tokens, and `branches` for all."""
        shape, ops, ranks, layers = self.shape, self.kernels.ops, self._ranks, layers or range(self.shape.num_layers)
        hidden, delta, eps = ranks.own_tokens(inputs), None, shape.rms_norm_eps
        one_to_one = len(hidden) == len(inputs) and mapping.others is None
        mlp = partial(self._mlp, attention.slots if one_to_one else None)
        for layer in layers:
            block = self._blocks[layer]
            hidden, x = ops.add_rms_norm(hidden, delta, block.attention_norm, eps, mapping.branches)
            qkv = mapping.apply(self._qkv, block, x).unflatten(1, (-1, shape.head_dim))
            qkv = ranks.tokens_to_heads(qkv, shape.kv_heads, len(inputs))
            norm = None
            if block.qk_norm is not None:
                norm = QkNorm(block.qk_norm, eps, shape.norm_after_rope, shape.qk_norm_groups)
            q, k, v = ops.rope_store(qkv, self.kernels.shape.kv_heads, cos_sin, norm, branches, attention.store(layer))
            if keys_only and layer == layers[-1]:
                return inputs
            attended = ranks.heads_to_tokens(attention(layer, q, k, v, block.window)).flatten(1)
            delta = ranks.all_reduce(mapping.apply(self._out, block, attended))
            hidden, x = ops.add_rms_norm(hidden, delta, block.mlp_norm, eps, mapping.branches)
            delta = ranks.all_reduce(mapping.apply(mlp, block, x))
        assert delta is not None
        return ranks.all_tokens(hidden + delta, len(inputs))

    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        weight, head = self._placed(None if norm is None else norm[None]), self._placed(linear)
        self.head_bytes += self._size(head) + self._size(weight)
        self.kernels.uses.add_linear(head)

        def project(hidden: Tensor) -> Tensor:
            if weight is not None:
                _, hidden = self.kernels.ops.add_rms_norm(hidden, None, weight, self.shape.rms_norm_eps)
            return head(hidden, None, self.kernels.ops.scaled_linear).float()

        return project

    def rewrite_adapter(self, name: str, alias: str) -> None:
        number = self.adapter_numbers[name]

        def rewrite(block: Block | None, fresh: Block | None) -> None:
            if block is None or fresh is None:
                return
            for part in ("qkv", "out", "gate_up", "down"):
                if (lora := getattr(fresh, part).adapters.get(name)) and (loras := getattr(block, part).loras):
                    loras.down[loras.lines[number]], loras.up[:, loras.lines[number]] = lora.down, lora.up
            rewrite(block.generation, fresh.generation)

        for block, layer in zip(self._blocks, self.layers, strict=True):
            rewrite(block, shard_layer(layer, self.shape))
        for earlier in [each for each, own in self.adapter_numbers.items() if own == number and each != name]:
            del self.adapter_numbers[earlier]
        self.adapter_numbers[alias] = number

    def _mapping(self, plan: AttentionMetadata) -> tuple[TokenMapping, Tensor | None]:
        own = self._ranks.own_places(len(plan.kv_lens))
        mapping = TokenMapping.of(plan, self.placement.device, self.adapter_numbers, own)
        if own is None or plan.generation is None:
            return mapping, mapping.branches
        return mapping, upload(plan.generation.astype(int), self.placement.device)

    def _qkv(self, block: Block, x: Tensor, adapters: Adapters | None) -> Tensor:
        return block.qkv(x, adapters, self.kernels.ops.scaled_linear)

    def _out(self, block: Block, x: Tensor, adapters: Adapters | None) -> Tensor:
        return block.out(x, adapters, self.kernels.ops.scaled_linear)

    def _mlp(self, slots: Tensor | None, block: Block, x: Tensor, adapters: Adapters | None) -> Tensor:
        ops, activation = self.kernels.ops, self.shape.activation
        if block.experts and not block.down.weight.numel():
            return ops.experts(x, block.experts, activation, slots)
        inner = ops.gated_activation(block.gate_up(x, adapters, ops.scaled_linear), activation)
        dense = block.down(inner, adapters, ops.scaled_linear)
        if block.shared_gate is not None:
            dense = dense * F.linear(x, block.shared_gate).sigmoid()
        return dense + ops.experts(x, block.experts, activation, slots) if block.experts else dense

    def _placed(self, value: Any) -> Any:
        device, dtype = self.placement.device, self.placement.dtype
        if isinstance(value, Linear):
            weight, scale = self._placed_weight(value.weight, value.scale)
            if self.placement.quantization and device.type != "meta":
                weight = quantized(weight, self.placement.quantization)
            return Linear(weight, self._placed(value.bias), {}, scale, self._side_by_side(value.adapters))
        if isinstance(value, Experts):
            gate_up, gate_up_scale = self._placed_weight(value.gate_up, value.gate_up_scale)
            down, down_scale = self._placed_weight(value.down, value.down_scale)
            router = self._placed(value.router).float()
            return Experts(router, value.own, gate_up, down, value.top_k, value.normalised, gate_up_scale, down_scale)
        if isinstance(value, Block):
            return replace(value, **{field.name: self._placed(getattr(value, field.name)) for field in fields(value)})
        return value.detach().to(device, dtype).contiguous() if isinstance(value, Tensor) else value

    def _placed_weight(self, weight: Tensor, scale: Scale | None) -> tuple[Tensor, Scale | None]:
        if scale is None:
            return self._placed(weight), None
        device = self.placement.device
        weight, scale = weight.to(device).contiguous(), Scale(scale.values.to(device).contiguous(), scale.width)
        return (weight, scale) if self.placement.keeps_fp8 else (widened(weight, scale, self.placement.dtype), None)

    def _side_by_side(self, adapters: Mapping[str, Lora]) -> Loras | None:
        if not adapters:
            return None
        names, numbers = sorted(adapters), self.adapter_numbers
        loras = [adapters[name] for name in names]
        own, ranks = [numbers.setdefault(name, len(numbers) + 1) for name in names], [len(lora.down) for lora in loras]
        lines = dict(zip(own, starmap(slice, pairwise(accumulate(ranks, initial=0))), strict=True))
        down, up = torch.cat([lora.down for lora in loras]), torch.cat([lora.up for lora in loras], dim=1)
        return Loras(self._placed(down), self._placed(up), upload(np.repeat(own, ranks), self.placement.device), lines)

    def _size(self, value: Any) -> int:
        if isinstance(value, Linear) and self.placement.quantization:  # to one byte each
            return value.weight.numel() + self._size(value.bias) + self._size(value.loras)
        if isinstance(value, Block | Experts | Linear | Loras):
            return sum(self._size(getattr(value, field.name)) for field in fields(value))
        if isinstance(value, Scale):
            return value.values.nbytes
        return value.nbytes if isinstance(value, Tensor) else 0
