"""A transformers decoder, with paged attention plugged in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from omni_backend.errors import StartError
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.weights import load_module
from omni_backend.scheduler.plan import Piece
from omni_backend.worker.attention import Keys, PagedAttention, prompt_segment
from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import Placement


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, paged: PagedAttention, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
    return paged(module.layer_idx, q, k, v, options.get("sliding_window"))[None], None


AttentionInterface.register("omni_paged", _attend)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, layers: int | None = None) -> None:
        """With `layers`, only so many are kept, and no logits can be had."""
        settings = checkpoint.read_json("config.json")
        if "quantization_config" in settings:
            raise StartError("model: quantized checkpoints are not supported")
        if not all(name.endswith("ForCausalLM") for name in settings.get("architectures") or ()):
            raise StartError(f"model: {settings['architectures']} is not a causal language model")
        if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
            raise StartError("model: its tokens attend both ways, which paged attention would get wrong")
        self.model = load_module(
            AutoModelForCausalLM, checkpoint.folder, dtype=placement.dtype, attn_implementation="omni_paged"
        )
        if layers is not None:
            del self.model.model.layers[layers:], self.model.lm_head
        self.model.to(placement.device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.device = placement.device
        config = self.model.config
        self.layers = tuple(range(len(self.model.model.layers)))
        self.heads: int = config.num_key_value_heads
        self.head_dim: int = self.model.model.layers[0].self_attn.head_dim
        self.max_len: int = config.max_position_embeddings
        if config.rope_parameters["rope_type"] == "longrope":
            # Beyond this length transformers switches every position to other frequencies, and with them
            # the keys that are already in the pages. Dynamic RoPE does so beyond max_position_embeddings.
            self.max_len = config.rope_parameters["original_max_position_embeddings"]

    def run(self, pieces: Sequence[Piece], cache: KVCache) -> Tensor:
        """Stores the pieces' keys and values, and returns the hidden state of each one's last token."""
        core = self.model.model
        tokens = torch.tensor([[token for piece in pieces for token in piece.tokens]], device=self.device)
        positions = [piece.start + offset for piece in pieces for offset in range(len(piece.tokens))]
        attention = PagedAttention(cache, [prompt_segment(piece) for piece in pieces], Keys.STORED)
        hidden = core.embed_tokens(tokens)
        rotation = core.rotary_emb(hidden, torch.tensor([positions], device=self.device))
        for layer in core.layers:
            hidden = layer(hidden, position_embeddings=rotation, paged=attention)
        last: Tensor = hidden[0, torch.tensor([len(piece.tokens) for piece in pieces]).cumsum(0) - 1]
        return last

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(self.model.model.norm(hidden))
        return logits.float()
