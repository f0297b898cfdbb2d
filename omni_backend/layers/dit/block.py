"""The block that the diffusion transformers share, and one rank's shard of it.

It has attention over a row's text and image together, perhaps cross attention, and an MLP. Before each is a norm whose
scale and shift follow from the conditioning, and after each a gate that does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from omni_backend.layers.block import Shape
from omni_backend.layers.linear import Linear
from omni_backend.layers.sharding import joined_outputs, part_of_inputs

TEXT = "text."  # before the names of the text's own weights


@dataclass(frozen=True)
class Branch:
    """The weights that one kind of token goes through."""

    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Tensor  # of one head, or of all heads together
    k_norm: Tensor
    up: Linear
    down: Linear
    gate: Linear | None = None  # with it the MLP is gated by SiLU, and without it has a GELU
    modulation: Linear | None = None  # from the conditioning, to the shift, scale and gate of attention and of the MLP


@dataclass(frozen=True)
class CrossAttention:
    norm: Tensor  # a layer norm's bias and weight
    q: Linear
    out: Linear
    q_norm: Tensor
    contexts: tuple[tuple[Linear, Linear, Tensor], ...]  # for each, the keys, the values and the keys' norm


@dataclass(frozen=True)
class DitLayer:
    """A block as a checkpoint has it."""

    image: Branch
    text: Branch | None = None  # without it, the text goes through the image's weights
    parallel: bool = False  # attention and the MLP have one input, and one gate
    columns: tuple[int, int] | None = None  # of the conditioning, which are its modulation as they stand
    offset: Tensor | None = None  # is added to the modulation
    sandwich: Tensor | None = None  # RMS norms, as [attention or MLP, before or after, width]. There is no shift.
    cross: CrossAttention | None = None


@dataclass(frozen=True)
class DitShard:
    """With the projections that share an input joined."""

    linears: dict[str, Linear]
    tensors: dict[str, Tensor]


def shard_dit_layer(layer: DitLayer, shape: Shape, index: int, parts: int) -> DitShard:
    """For one of `parts` tensor ranks."""

    def own(size: int) -> slice:
        return slice(index * size // parts, (index + 1) * size // parts)

    # These models rotate neighbouring channels together, and our op those that are half a head apart.
    order = torch.arange(shape.heads * shape.head_dim).view(shape.heads, -1, 2).transpose(1, 2).flatten()
    heads, branches = own(len(order)), {"": layer.image} | ({TEXT: layer.text} if layer.text else {})
    linears: dict[str, Linear] = {}
    for name, branch in branches.items():
        inner = own(len(branch.up.weight))
        linears[f"{name}qkv"] = joined_outputs((branch.q, order[heads]), (branch.k, order[heads]), (branch.v, heads))
        linears[f"{name}out"] = part_of_inputs(branch.out, heads)
        linears[f"{name}up"] = joined_outputs(*((each, inner) for each in (branch.gate, branch.up) if each))
        linears[f"{name}down"] = part_of_inputs(branch.down, inner)
        if modulation := branch.modulation:  # up to a third of the weights
            linears[f"{name}modulation"] = part_of_inputs(modulation, own(modulation.weight.shape[1]))
    norms = torch.stack([torch.stack([branch.q_norm, branch.k_norm]) for branch in branches.values()])
    tensors = {"qk_norm": norms[..., order[: shape.head_dim] if shape.qk_norm else order[heads]]}
    tensors |= {name: x for name, x in (("offset", layer.offset), ("sandwich", layer.sandwich)) if x is not None}
    if cross := layer.cross:
        linears |= {"cross_q": joined_outputs((cross.q, heads)), "cross_out": part_of_inputs(cross.out, heads)}
        tensors |= {"cross_norm": cross.norm, "cross_q_norm": cross.q_norm[heads]}
        for number, (k, v, k_norm) in enumerate(cross.contexts):
            linears[f"cross_kv{number}"] = joined_outputs((k, heads), (v, heads))
            tensors[f"cross_k_norm{number}"] = k_norm[heads]
    return DitShard(linears, tensors)
