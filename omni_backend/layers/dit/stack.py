"""A diffusion transformer's blocks, on one rank."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from omni_backend.config.parallel import ParallelConfig
from omni_backend.distributed.collectives import Collectives
from omni_backend.errors import StartError
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow, PackedRows
from omni_backend.layers.dit.block import DitLayer, DitShard, shard_dit_layer
from omni_backend.layers.dit.forward import DitBlock, DitPass
from omni_backend.layers.dit.offload import OffloadedBlocks, Weights
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.linear import Lora
from omni_backend.ops.device import Placement
from omni_backend.ops.native.build import Unavailable
from omni_backend.ops.native.dit import NativeDitOps
from omni_backend.ops.quantize import quantized, quantized_linear

log = logging.getLogger(__name__)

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
        plain = placement if placement.uses_triton else replace(placement, kernels="torch")
        self._native = _native_ops(shape, placement)
        self.kernels = Kernels(replace(shape, heads=heads, kv_heads=heads), plain, "native" if self._native else None)
        self.block_sizes: list[int] = []  # in bytes
        self._blocks: list[DitBlock] = []
        self._adapters: WeakValueDictionary[str, DitAdapter] = WeakValueDictionary()
        self._kept: list[DitAdapter] = []
        blocks = (self._take(read(layer)) for layer in range(shape.num_layers))
        self._offloaded = OffloadedBlocks(blocks, placement.device) if placement.offloads else None
        self._resident = list(blocks)

    def run(self, rows: Sequence[DitRow], layers: range) -> list[Tensor]:
        """Each row's tokens after these blocks."""
        ops = self._native.ops if self._native else self.kernels.ops
        ops = replace(ops, linear=quantized_linear) if self.placement.quantization else ops
        this_pass = DitPass(self.shape, PackedRows(rows, self._ranks), ops, self._ranks)
        adapters = {row.adapter: self._adapters[row.adapter] for row in rows if row.adapter}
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


def _native_ops(shape: Shape, placement: Placement) -> NativeDitOps | None:
    required, fits = placement.kernels == "native", placement.dtype is torch.float32 and not placement.quantization
    if not required and not (placement.kernels == "auto" and placement.device.type == "cpu" and fits):
        return None
    try:
        if not fits:
            raise Unavailable("it runs a diffusion transformer only in float32, and without quantization")
        return NativeDitOps(shape.head_dim, placement.threads)
    except Unavailable as cause:
        if required:
            raise StartError(f"kernels: the CPU kernel cannot run this stage, because {cause}") from None
        log.warning("running in torch, which is slower than the CPU kernel, because %s", cause)
        return None
