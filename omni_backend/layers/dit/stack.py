"""A diffusion transformer's blocks, on one rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from omni_backend.config.parallel import ParallelConfig
from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow, PackedRows
from omni_backend.layers.dit.block import DitLayer, DitShard, shard_dit_layer
from omni_backend.layers.dit.forward import DitBlock, DitPass
from omni_backend.layers.dit.offload import OffloadedBlocks, Weights
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.linear import Lora
from omni_backend.ops.device import Placement
from omni_backend.ops.native.build import Unavailable
from omni_backend.ops.native.choice import native_if_chosen
from omni_backend.ops.native.dit import NativeDitOps
from omni_backend.ops.quantize import quantized, quantized_linear

SATURATION = {"cuda": 4096, "cpu": 2048}  # tokens beyond which a step gets no faster for each
_IN_FLOAT32 = ("offset", "sandwich", "cross_norm")


@dataclass(frozen=True)
class DitAdapter:
    """Unless the stack was told to keep it, it forgets it when nobody else has it."""

    blocks: list[dict[str, Lora]]


class DitStack:
    """For one thread at a time. `shape.qk_norm` says that each head has a norm of its own, and not all heads one."""

    def __init__(self, shape: Shape, read: Callable[[int], DitLayer], placement: Placement) -> None:
        self.shape, self.placement, self._ranks = shape, placement, Collectives(placement.rank)
        self._parallel = parallel = placement.rank.parallel if placement.rank else ParallelConfig()
        self.saturation = SATURATION.get(placement.device.type, 0) * parallel.ranks
        heads = shape.heads // (parallel.tensor * parallel.sequence)
        self._native = _native_ops(shape.head_dim, placement)
        self.kernels = _kernels(replace(shape, heads=heads, kv_heads=heads), placement, self._native)
        self.block_sizes: list[int] = []  # in bytes
        self._blocks: list[DitBlock] = []
        self._adapters: WeakValueDictionary[str, DitAdapter] = WeakValueDictionary()
        self._kept: list[DitAdapter] = []
        blocks = (self._take(read(layer)) for layer in range(shape.num_layers))
        self._offloaded = OffloadedBlocks(blocks, placement.device) if placement.offloads else None
        self._resident = list(blocks)

    def run(self, seqs: Sequence[DitRow], layers: range) -> list[Tensor]:
        """Each row's tokens after these blocks."""
        this_pass = DitPass(self.shape, PackedRows(seqs, self._ranks), self.kernels.ops, self._ranks)
        adapters = {seq.adapter: self._adapters[seq.adapter] for seq in seqs if seq.adapter}
        blocks = self._offloaded.each(layers) if self._offloaded else self._resident[layers.start : layers.stop]
        for layer, weights in zip(layers, blocks, strict=True):
            loras = {name: adapter.blocks[layer] for name, adapter in adapters.items()}
            this_pass.run(replace(self._blocks[layer], weights=weights, loras=loras))
        return this_pass.result()

    def add_adapter(self, name: str, layers: Iterable[DitLayer], keep: bool) -> DitAdapter:
        """From layers that have it, and need have no weights. Also during a pass."""
        shards = (self._shard(layer).linears.items() for layer in layers)
        blocks = [
            {key: each.adapters[name].to(self.placement) for key, each in linears if name in each.adapters}
            for linears in shards
        ]
        adapter = self._adapters.setdefault(name, DitAdapter(blocks))
        self._kept += [adapter] * keep
        return adapter

    def _shard(self, layer: DitLayer) -> DitShard:
        index = self.placement.rank.place.tensor if self.placement.rank else 0
        return shard_dit_layer(layer, self.shape, index, self._parallel.tensor)

    def _take(self, layer: DitLayer) -> Weights:
        placement, shard, uses = self.placement, self._shard(layer), self.kernels.uses
        self._blocks.append(DitBlock({}, {}, layer.image.gate is not None, layer.parallel, layer.columns))
        uses.modulations.add(layer.sandwich is not None)
        uses.activations |= {shard.linears["down"].weight.shape[1]} if layer.image.gate else set()
        tensors = shard.tensors | {name: linear.weight for name, linear in shard.linears.items()}
        tensors |= {f"{name}.bias": each.bias for name, each in shard.linears.items() if each.bias is not None}
        weights, size = {}, 0
        for name, x in tensors.items():
            dtype = torch.float32 if name in _IN_FLOAT32 else placement.dtype
            # A copy, or else the whole checkpoint would stay mapped.
            x = x.detach().to(x.device if placement.offloads else placement.device, dtype, copy=True).contiguous()
            kind = placement.quantization if name in shard.linears else None
            size += x.numel() if kind else x.nbytes
            if name in shard.linears and not x.is_meta:
                x = quantized(x, kind) if kind else self._native.pack(x) if self._native else x
            weights[name] = x
        self.block_sizes.append(size)
        return weights


def _native_ops(head_dim: int, placement: Placement) -> NativeDitOps | None:
    suits = placement.dtype is torch.float32 and not placement.quantization

    def make() -> NativeDitOps:
        if not suits:
            raise Unavailable("it runs a diffusion transformer only in float32, and without quantization")
        return NativeDitOps(head_dim, placement.threads)

    return native_if_chosen(placement, suits, make)


def _kernels(shape: Shape, placement: Placement, native: NativeDitOps | None) -> Kernels:
    placement = placement if placement.uses_triton else replace(placement, kernels="torch")  # which builds no sampler
    if native:
        return Kernels(shape, placement, "native", native.forms)
    return Kernels(shape, placement, own={"linear": quantized_linear} if placement.quantization else None)
