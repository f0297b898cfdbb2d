"""One of SenseNova's two sets of Qwen3 blocks. The first reads and writes text, and the second draws."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.layers.block import Layer, Mixture, Shape
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack

MODEL = "language_model.model"
ADAPTABLE = r"language_model\.model\.layers\.\d+\.(self_attn\.[qkvo]_proj(_mot_gen)?|mlp(_mot_gen)?\.\w+_proj)"
_ONLY = {"template": "neo1_0", "concat_time_token_num": 0}
_ONLY_IN_BLOCKS = {"hidden_act": "silu", "rope_scaling": None, "use_sliding_window": False, "partial_rotary_factor": 1}


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.read_json("config.json")
    for settings, only in ((config, _ONLY), (config["llm_config"], _ONLY_IN_BLOCKS)):
        for name, value in only.items():
            if settings.get(name, value) != value:
                raise StartError(f"model: SenseNova needs a {name} of {shown(value)}, not {shown(settings[name])}")
    if config["fm_head_layers"] > 2 and not config["use_pixel_head"]:
        raise StartError("model: SenseNova needs fm_head_layers of at most 2, or use_pixel_head")
    return config


def frequencies(theta: float, pairs: int) -> Tensor:
    rates: Tensor = 1 / theta ** (torch.arange(pairs) / pairs)
    return rates


def grid(height: int, width: int) -> Tensor:
    """Each place's row and column, as [places, 2]."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width))


class Tower:
    """Half of a head turns with time, and a quarter each with the row and the column. The checkpoint pairs channels
    within each part, and we reorder them so that the pairs are the stack's.
    """

    def __init__(self, checkpoint: Checkpoint, weights: Weights, llm: Any, placement: Placement, draws: bool) -> None:
        self._llm, self._suffix, self._device = llm, "_mot_gen" if draws else "", placement.device
        channels, experts, top_k = llm["head_dim"], llm.get("num_experts") or 0, llm.get("num_experts_per_tok")
        if draws:
            experts, top_k = llm.get("gen_num_experts") or experts, llm.get("gen_num_experts_per_tok") or top_k
        parts = torch.arange(channels).split([channels // 2, channels // 4, channels // 4])
        self._order = torch.cat([part.view(2, -1) for part in parts], dim=1).flatten()
        in_space = frequencies(llm["rope_theta_hw"], channels // 8)
        self._rates = torch.block_diag(frequencies(llm["rope_theta"], channels // 4), in_space, in_space)
        shape = Shape(
            llm["num_hidden_layers"],
            llm["hidden_size"],
            llm["intermediate_size"],
            llm["num_attention_heads"],
            llm["num_key_value_heads"],
            channels,
            llm["rms_norm_eps"],
            experts=experts,
            top_k=top_k or 0,
            expert_size=llm.get("moe_intermediate_size") or 0,
            adapted=weights.adapt(checkpoint, ADAPTABLE),
            qk_norm_groups=2,  # the channels of time and those of space are normed apart
        )
        self.stack = make_stack(shape, partial(self._layer, weights, shape), placement)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """From each token's time, row and column to the cosines and sines, as [2, tokens, pairs]."""
        angles = positions.float() @ self._rates
        return upload(torch.stack([angles.cos(), angles.sin()]), self._device)

    def _layer(self, weights: Weights, shape: Shape, index: int) -> Layer:
        name, own, width, dim = f"{MODEL}.layers.{index}", self._suffix, shape.hidden_size, shape.head_dim
        q, k, v, out = weights.attention(f"{name}.self_attn.{{}}_proj{own}", shape)
        q, k = (x.pick(torch.arange(len(x.weight)).view(-1, dim)[:, self._order].flatten()) for x in (q, k))

        def head_norm(part: str) -> Tensor:
            halves = [
                weights.tensor(f"{name}.self_attn.{part}_norm{axes}{own}.weight", dim // 2) for axes in ("", "_hw")
            ]
            return torch.cat(halves)[self._order]

        mlp, mixture = f"{name}.mlp{own}", None
        if (
            router := weights.optional(f"{mlp}.gate.weight", shape.experts, width, expected=bool(shape.experts))
        ) is not None:
            experts = [weights.mlp(f"{mlp}.experts.{at}", width, shape.expert_size) for at in range(shape.experts)]
            mixture = Mixture(router, experts, shape.top_k, self._llm.get("norm_topk_prob", False))
        before, after = (
            weights.tensor(f"{name}.{x}_layernorm{own}.weight", width) for x in ("input", "post_attention")
        )
        dense = None if mixture else weights.mlp(mlp, width, shape.intermediate_size)
        return Layer(before, q, k, v, out, after, dense, head_norm("q"), head_norm("k"), mixture=mixture)
