"""The blocks, which both stages run, and their two-dimensional RoPE."""

from typing import Any

import torch
from torch import Tensor

from omni_backend.errors import StartError
from omni_backend.layers.block import Layer, Mixture, Mlp, Shape
from omni_backend.layers.stack import Stack
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack

ADAPTABLE = r"model\.layers\.\d+\.(self_attn\.(qkv|o)_proj|mlp\.shared_mlp\.\w+_proj)"


def load_stack(checkpoint: Checkpoint, weights: Weights, config: dict[str, Any], placement: Placement) -> Stack:
    depth, width, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
    experts, top_k = _for_each(config["num_experts"], depth), _for_each(config["moe_topk"], depth)
    if min(top_k) < 2:
        raise StartError("model: HunyuanImage-3 is not served with a moe_topk below 2")
    shape = Shape(
        depth,
        width,
        config["intermediate_size"],
        heads,
        config.get("num_key_value_heads") or heads,
        config.get("attention_head_dim") or width // heads,
        config["rms_norm_eps"],
        experts=min(experts),
        top_k=max(top_k),
        expert_size=max(_for_each(config.get("moe_intermediate_size") or config["intermediate_size"], depth)),
        adapted=weights.adapt(checkpoint, ADAPTABLE),
        norm_after_rope=True,
    )
    return make_stack(shape, lambda at: _layer(weights, f"model.layers.{at}", shape, experts[at], top_k[at]), placement)


def _for_each(value: int | list[int], layers: int) -> list[int]:
    return value if isinstance(value, list) else [value] * layers


def _layer(weights: Weights, name: str, shape: Shape, experts: int, top_k: int) -> Layer:
    width, dim = shape.hidden_size, shape.head_dim
    # Each key head lies with its queries before it, and its values after it.
    qkv = weights.linear(f"{name}.self_attn.qkv_proj", (shape.heads + 2 * shape.kv_heads) * dim, width)
    outputs = torch.arange(len(qkv.weight)).view(shape.kv_heads, -1, dim)
    q, k, v = (qkv.pick(part.flatten()) for part in outputs.split([shape.heads // shape.kv_heads, 1, 1], dim=1))
    mlps = [_mlp(weights, f"{name}.mlp.experts.{index}", width, shape.expert_size) for index in range(experts)]
    return Layer(
        weights.tensor(f"{name}.input_layernorm.weight", width),
        q,
        k,
        v,
        weights.linear(f"{name}.self_attn.o_proj", width, shape.heads * dim),
        weights.tensor(f"{name}.post_attention_layernorm.weight", width),
        _mlp(weights, f"{name}.mlp.shared_mlp", width, shape.expert_size),
        weights.tensor(f"{name}.self_attn.query_layernorm.weight", dim),
        weights.tensor(f"{name}.self_attn.key_layernorm.weight", dim),
        mixture=Mixture(weights.tensor(f"{name}.mlp.gate.wg.weight", experts, width), mlps, top_k, normalised=True),
    )


def _mlp(weights: Weights, name: str, width: int, inner: int) -> Mlp:
    both = weights.linear(f"{name}.gate_and_up_proj", 2 * inner, width)
    up, gate = both.split(*[len(both.weight) // 2] * 2)  # in spite of the name
    return Mlp(gate, up, weights.linear(f"{name}.down_proj", width, inner))


def text_positions(start: int, count: int) -> Tensor:
    """As [tokens, 2]: the row and the column."""
    return torch.arange(start, start + count)[:, None].repeat(1, 2)


def grid_positions(start: int, height: int, width: int) -> Tensor:
    """An image lies in the middle of the positions that as many text tokens would take."""
    axes = [start + (height * width - side) // 2 + torch.arange(side) for side in (height, width)]
    return torch.cartesian_prod(*axes)


def cos_sin(positions: Tensor, theta: float, stack: Stack) -> Tensor:
    """The pairs of channels turn with the row and with the column alternately."""
    channels = stack.shape.head_dim
    speeds = 1 / theta ** (torch.arange(0, channels, 2) / channels)
    angles = positions.repeat(1, channels // 4) * speeds
    return upload(torch.stack([angles.cos(), angles.sin()]), stack.placement.device)
