"""Loads one part of the checkpoint, and runs the thinker's or the talker's blocks over pages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen3OmniMoeForConditionalGeneration

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.weights import load_module
from omni_backend.scheduler.plan import Piece
from omni_backend.worker.attention import Ints, Keys, prompt_segment
from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import Placement, upload
from omni_backend.worker.stack import Block, Linear, Pass, Shape
from omni_backend.worker.torch_stack import TorchStack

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
        _keys_to_ignore_on_load_unexpected = [rf"^{other}\." for other in others]

        def post_init(self) -> None:
            for other in others:
                delattr(self, other)
            super().post_init()

    # transformers converts old weight names only for its own classes.
    OnePart.__module__ = Qwen3OmniMoeForConditionalGeneration.__module__
    model = load_module(OnePart, checkpoint.folder, dtype=placement.dtype, device_map=placement.device)
    return getattr(model, part), model.config


def chunk_size(config: StageConfig, first: int, most: int, sent: int) -> int:
    """Each chunk is as large as all before it, so it is ready before they have been played."""
    first = config.first_chunk_size or first
    return min(max(first, sent), config.chunk_size or most) if sent else first


class Tower:
    """Attention is ours. The experts are transformers' modules, which group a step's tokens by expert."""

    def __init__(self, model: Any, placement: Placement) -> None:
        config, layers, none = model.config, list(model.layers), Linear(torch.empty(0, 0))
        del model.layers
        self.depth, self.heads, self.head_dim = len(layers), config.num_key_value_heads, layers[0].self_attn.head_dim
        blocks = (
            Block(
                layer.input_layernorm.weight,
                Linear.of(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                Linear.of(layer.self_attn.o_proj),
                layer.post_attention_layernorm.weight,
                none,
                none,
                layer.self_attn.q_norm.weight,
                layer.self_attn.k_norm.weight,
                mlp=layer.mlp,
            )
            for layer in layers
        )
        sizes = (config.hidden_size, 0, config.num_attention_heads, self.heads, self.head_dim)
        # No CUDA graphs: which experts run is decided on the host.
        self.stack = TorchStack(Shape(self.depth, *sizes, config.rms_norm_eps), blocks, replace(placement, eager=True))
        self._rotary = model.rotary_emb
        self._device = placement.device

    def begin(self, pieces: Sequence[Piece], positions: Sequence[Ints], cache: KVCache) -> Pass:
        """`positions` has each piece's time, row and column, as [3, tokens]."""
        like = torch.empty(0, device=self._device)
        turns = self._rotary(like, upload(np.hstack(positions), self._device)[:, None])
        cos, sin = (turn[0, :, : self.head_dim // 2] for turn in turns)
        return Pass(cache, [prompt_segment(piece) for piece in pieces], Keys.STORED, cos, sin)


def positions_of(known: Ints, piece: Piece) -> Ints:
    """Beyond the prompt's `known` positions, all three count up from the highest."""
    end, length = piece.start + len(piece.tokens), known.shape[1]
    later = np.arange(max(piece.start, length), end) - length + (known[:, -1].max() + 1 if length else 0)
    return np.hstack([known[:, piece.start : end], np.tile(later, (3, 1))])


def last_of(pieces: Sequence[Piece], wanted: Sequence[int], hidden: Tensor) -> Tensor:
    return hidden[upload(np.cumsum([len(piece.tokens) for piece in pieces])[list(wanted)] - 1, hidden.device)]
