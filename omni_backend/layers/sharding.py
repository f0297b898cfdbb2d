"""Which part of a layer each rank takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.config.parallel import PARALLEL_KINDS, ParallelConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.layers.block import Block, Layer, Mixture, Mlp, Shape
from omni_backend.layers.linear import Linear, Lora
from omni_backend.ops.experts import ALIGNMENT, Experts
from omni_backend.ops.fp8 import Scale

WHOLE, FIRST = ParallelConfig(), ParallelConfig().place(0)


def shard_range(count: int, index: int, parts: int) -> range:
    """Where there are more parts than things, neighbours get the same one."""
    first = index * count // parts
    return range(first, max((index + 1) * count // parts, first + 1))


def shard_shape(shape: Shape, parallel: ParallelConfig, place: ParallelConfig = FIRST) -> Shape:
    """The layers and heads that one rank's blocks have."""
    index, parts = place.expert * parallel.tensor + place.tensor, parallel.expert * parallel.tensor
    return replace(
        shape,
        num_layers=len(shard_range(shape.num_layers, place.pipeline, parallel.pipeline)),
        heads=shape.heads // parts,
        kv_heads=len(shard_range(shape.kv_heads, index, parts)),
    )


def shard_layout(whole: Layout, parallel: ParallelConfig, place: ParallelConfig) -> Layout:
    """The layers and heads whose keys and values one rank keeps."""
    layers = shard_range(len(whole.layers), place.pipeline, parallel.pipeline)
    index = (place.expert * parallel.tensor + place.tensor) * parallel.sequence + place.sequence
    heads = shard_range(whole.heads, index, parallel.expert * parallel.tensor * parallel.sequence)
    return replace(whole, layers=whole.layers[layers.start : layers.stop], heads=len(heads), first_head=heads.start)


def check_parallel(shape: Shape, parallel: ParallelConfig, seqs: int) -> None:
    def fits(parallel: ParallelConfig) -> bool:
        head_parts = (parallel.tensor * parallel.expert, parallel.tensor * parallel.expert * parallel.sequence)
        even = all(shape.heads % n == 0 and 0 in (shape.kv_heads % n, n % shape.kv_heads) for n in head_parts)
        return (
            even
            and parallel.expert <= max(shape.experts, 1)
            and parallel.pipeline <= shape.num_layers
            and parallel.cfg <= seqs
        )

    so_far = WHOLE
    for kind in reversed(PARALLEL_KINDS):
        sizes = [size for size in range(1, 65) if fits(replace(so_far, **{kind: size}))]
        if (size := getattr(parallel, kind)) not in sizes:
            facts = {
                "cfg": f"a request has at most {seqs} rows",
                "pipeline": f"this model has {shape.num_layers} layers",
            }.get(kind, f"this model has {shape.heads} heads, {shape.kv_heads} for keys, and {shape.experts} experts")
            can = f"1 to {len(sizes)}" if 3 < len(sizes) == sizes[-1] else ", ".join(map(str, sizes))
            beside = "" if so_far == WHOLE else " beside the other sizes"
            raise StartError(f"{kind}_parallel_size: cannot be {size}; {facts}, so{beside} it can be {can}")
        so_far = replace(so_far, **{kind: size})


def shard_layer(layer: Layer, shape: Shape, parallel: ParallelConfig = WHOLE, place: ParallelConfig = FIRST) -> Block:
    """Attention and the dense MLP are shared out over the tensor and the expert ranks alike, so one sum joins all."""
    index, parts = place.expert * parallel.tensor + place.tensor, parallel.expert * parallel.tensor
    heads, kv_heads = (shard_range(count, index, parts) for count in (shape.heads, shape.kv_heads))
    q, kv = (slice(part.start * shape.head_dim, part.stop * shape.head_dim) for part in (heads, kv_heads))
    none = Linear(torch.empty(0, 0))
    gate_up, down = _shard_mlp(layer.mlp, index, parts) if layer.mlp else (none, none)
    experts = None
    if mixture := layer.mixture:
        own = shard_range(len(mixture.experts), place.expert, parallel.expert)
        shards = [_shard_mlp(mixture.experts[number], place.tensor, parallel.tensor) for number in own]
        experts = _experts(mixture, own, shards)
    branches = [layer, layer.generation] if layer.generation else [layer]
    qk_norms = [norm for each in branches for norm in (each.q_norm, each.k_norm) if norm is not None]
    return Block(
        torch.stack([each.attention_norm for each in branches]),
        joined_outputs((layer.q, q), (layer.k, kv), (layer.v, kv)),
        part_of_inputs(layer.out, q),
        torch.stack([each.mlp_norm for each in branches]),
        gate_up,
        down,
        torch.stack(qk_norms).view(len(branches), 2, shape.head_dim) if qk_norms else None,
        layer.window,
        experts,
        mixture.shared_gate if mixture else None,
        shard_layer(layer.generation, shape, parallel, place) if layer.generation else None,
    )


def _shard_mlp(mlp: Mlp, index: int, parts: int) -> tuple[Linear, Linear]:
    inner = len(mlp.gate.weight)
    part = slice(index * inner // parts, (index + 1) * inner // parts)
    return joined_outputs((mlp.gate, part), (mlp.up, part)), part_of_inputs(mlp.down, part)


def joined_outputs(*parts: tuple[Linear, slice | Tensor]) -> Linear:
    """One layer that gives these outputs, side by side."""
    linears = _alike([linear.pick(part) for linear, part in parts])
    biases, adapters = [linear.bias for linear in linears if linear.bias is not None], {}
    for name in {name for linear in linears for name in linear.adapters}:
        loras = [
            each.adapters.get(name) or Lora(torch.empty(0, each.weight.shape[1]), torch.empty(len(each.weight), 0))
            for each in linears
        ]
        adapters[name] = Lora(torch.cat([each.down for each in loras]), torch.block_diag(*(each.up for each in loras)))
    weight, scale = _joined(torch.cat, linears)
    return Linear(weight, torch.cat(biases) if biases else None, adapters, scale)


def part_of_inputs(linear: Linear, part: slice) -> Linear:
    """The parts' results are added up, so only the first has the bias."""
    adapters = {name: Lora(lora.down[:, part].contiguous(), lora.up) for name, lora in linear.adapters.items()}
    scale = linear.scale and linear.scale.of_inputs(part.start, part.stop)
    return Linear(linear.weight[:, part].contiguous(), None if part.start else linear.bias, adapters, scale)


def _experts(mixture: Mixture, own: range, mlps: Sequence[tuple[Linear, Linear]]) -> Experts:
    missing = -mlps[0][1].weight.shape[1] % ALIGNMENT
    (gate_up, gate_up_scale), (down, down_scale) = (
        _joined(torch.stack, [each.widened() for each in linears] if missing else _alike(linears))
        for linears in zip(*mlps, strict=True)
    )
    if missing:
        gate_up = F.pad(gate_up.unflatten(1, (2, -1)), (0, 0, 0, missing)).flatten(1, 2)
        down = F.pad(down, (0, missing))
    return Experts(mixture.router, own, gate_up, down, mixture.top_k, mixture.normalised, gate_up_scale, down_scale)


def _alike(linears: Sequence[Linear]) -> Sequence[Linear]:
    """A checkpoint may have left some of them out of fp8."""
    same = len({linear.scale and linear.scale.width for linear in linears}) == 1
    return linears if same else [linear.widened() for linear in linears]


def _joined(join: Callable[[list[Tensor]], Tensor], linears: Sequence[Linear]) -> tuple[Tensor, Scale | None]:
    scales = [linear.scale for linear in linears if linear.scale]
    scale = Scale(join([each.values for each in scales]), scales[0].width) if scales else None
    return join([linear.weight for linear in linears]), scale
