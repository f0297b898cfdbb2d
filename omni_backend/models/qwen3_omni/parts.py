"""Loads one part of the checkpoint, and runs the thinker's or the talker's blocks over pages."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Qwen3OmniMoeForConditionalGeneration

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, Ints
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.layers.block import Layer, Mixture, Shape
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.loading.weights import Weights, open_weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack
from omni_backend.runners.media_prompt import step_positions
from omni_backend.scheduler.output import ScheduledSequence

PARTS = ("thinker", "talker", "code2wav")


def load_part(checkpoint: Checkpoint, part: str, placement: Placement) -> tuple[Any, Any]:
    """The module, and the whole model's config."""
    settings = checkpoint.read_json("config.json")
    if "quantization_config" in settings or placement.quantization:
        raise StartError("quantization: Qwen3-Omni runs only unquantized")
    if not settings.get("enable_audio_output", True):
        raise StartError("model: this Qwen3-Omni has no talker")
    others = [other for other in PARTS if other != part]

    class OnePart(Qwen3OmniMoeForConditionalGeneration):
        _keys_to_ignore_on_load_unexpected = [*(rf"^{other}\." for other in others), r"model\.layers\."]

        def post_init(self) -> None:
            for other in others:
                delattr(self, other)
            if part != "code2wav":  # a Tower reads these
                del (self.talker.model if part == "talker" else self.thinker.model.language_model).layers[:]
            super().post_init()

    # transformers converts old weight names only for its own classes.
    OnePart.__module__ = Qwen3OmniMoeForConditionalGeneration.__module__
    model = load_pretrained(OnePart, checkpoint, "", placement.device, placement.dtype)
    return getattr(model, part), model.config


def chunk_size(config: StageConfig, first: int, most: int, sent: int) -> int:
    """Each chunk is as large as all before it, so it is ready before they have been played."""
    first = config.first_chunk_size or first
    return min(max(first, sent), config.chunk_size or most) if sent else first


def _layer(weights: Weights, name: str, shape: Shape, config: Any) -> Layer:
    attention, mlp, mixture, width = f"{name}.self_attn", f"{name}.mlp", None, shape.hidden_size
    talks = name.startswith("talker")  # only the talker has a shared expert
    if (router := weights.optional(f"{mlp}.gate.weight", shape.experts, width)) is not None:
        experts = weights.experts(f"{mlp}.experts", shape)
        shared_gate = weights.optional(f"{mlp}.shared_expert_gate.weight", 1, width, expected=talks)
        mixture, mlp = Mixture(router, experts, shape.top_k, config.norm_topk_prob, shared_gate), f"{mlp}.shared_expert"
    q, k, v, out = weights.attention(f"{attention}.{{}}_proj", shape)
    return Layer(
        weights.tensor(f"{name}.input_layernorm.weight", width),
        q,
        k,
        v,
        out,
        weights.tensor(f"{name}.post_attention_layernorm.weight", width),
        weights.mlp(mlp, width, shape.intermediate_size) if mixture is None or talks else None,
        weights.tensor(f"{attention}.q_norm.weight", shape.head_dim),
        weights.tensor(f"{attention}.k_norm.weight", shape.head_dim),
        mixture=mixture,
    )


class Tower:
    def __init__(self, checkpoint: Checkpoint, part: str, model: Any, placement: Placement) -> None:
        config, weights = model.config, open_weights(checkpoint, placement)
        self.depth, self.heads = config.num_hidden_layers, config.num_key_value_heads
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shared = config.shared_expert_intermediate_size if part == "talker" else 0
        sizes = (config.hidden_size, shared, config.num_attention_heads, self.heads, self.head_dim)
        experts = {"experts": config.num_experts, "top_k": config.num_experts_per_tok}
        shape = Shape(self.depth, *sizes, config.rms_norm_eps, **experts, expert_size=config.moe_intermediate_size)
        name = f"{part}.model" if f"{part}.model.norm.weight" in weights.names else f"{part}.model.language_model"
        self.stack = make_stack(
            shape, lambda index: _layer(weights, f"{name}.layers.{index}", shape, config), placement
        )
        self._rotary = model.rotary_emb
        self._device = placement.device

    def begin(self, scheduled_seqs: Sequence[ScheduledSequence], known: Sequence[Ints], cache: KVCache) -> ForwardBatch:
        """`known` has the positions of each prompt's tokens."""
        plan = AttentionMetadata.causal(scheduled_seqs)
        positions = step_positions(scheduled_seqs, plan, known)
        turns = self._rotary(torch.empty(0, device=self._device), upload(positions, self._device)[:, None])
        return ForwardBatch(cache, plan, torch.cat(turns)[..., : self.head_dim // 2].contiguous())
