"""Qwen3-Omni's thinker and talker. Both have Qwen3-MoE's blocks, and they differ in their MLPs, inputs and heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeAudioEncoder,
    Qwen3OmniMoeTalkerResizeMLP,
    Qwen3OmniMoeVisionEncoder,
)

from omni_backend.layers.causal_lm import Embedding, LMHead, load_embedding_and_head
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.gates import SharedExpertMoE
from omni_backend.layers.linear import TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.loading.modules import load_module
from omni_backend.loading.text_config import activation_named
from omni_backend.loading.weights import Weights
from omni_backend.models.causal_lm.qwen import Qwen3MoeForCausalLM, Qwen3VLText
from omni_backend.models.causal_lm.talker import Qwen3Talker
from omni_backend.models.qwen3_omni.talker_text import MediaState
from omni_backend.ops.device import Placement
from omni_backend.runners.talker.text import Vector


class Qwen3OmniDecoder(Qwen3VLText, Qwen3MoeForCausalLM):
    """A Qwen3-MoE decoder with Qwen3-VL's M-RoPE, in which a token's position is a time, a row and a column."""


class ThinkerModel(Qwen3OmniDecoder):
    """Generates text. Its image encoder and its audio encoder are transformers' own modules."""

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        # In each list, the first prefix is the published checkpoint's, and the second is that of transformers' modules.
        prefix = weights.prefix_of("norm.weight", ["thinker.model", "thinker.model.language_model"])
        encoder_prefix = weights.prefix_of("visual.pos_embed.weight", ["thinker", "thinker.model"])
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        super().__init__(config.text_config, weights, placement, prefix, has_head=True)
        self.prefix = prefix
        first_rank = self.loader(weights).for_first_rank().placement
        self.visual: Any = load_module(
            weights,
            first_rank,
            lambda: Qwen3OmniMoeVisionEncoder._from_config(config.vision_config),
            f"{encoder_prefix}.visual.",
        )
        self.audio_tower: Any = load_module(
            weights,
            first_rank,
            lambda: Qwen3OmniMoeAudioEncoder._from_config(config.audio_config),
            f"{encoder_prefix}.audio_tower.",
        )

    def make_embedding_and_head(
        self, root: LayerLoader, prefix: str, has_head: bool
    ) -> tuple[Embedding, LMHead | None]:
        return load_embedding_and_head(root, prefix, self.config, has_head, head_name="thinker.lm_head")


class Qwen3OmniTalkerModel(Qwen3Talker, Qwen3OmniDecoder):
    """Reads the thinker's embeddings and hidden states as its text."""

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        super().__init__(config.text_config, weights, placement)
        first_rank = self.loader(weights).for_first_rank().placement

        def projection(name: str) -> nn.Module:
            return load_module(weights, first_rank, lambda: Qwen3OmniMoeTalkerResizeMLP(config), name)

        self.text_projection = projection("talker.text_projection.")
        self.hidden_projection = projection("talker.hidden_projection.")
        self.blank_text = np.zeros(config.thinker_hidden_size, np.float32)

    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        return replace(super().sizes(config), intermediate_size=config.shared_expert_intermediate_size)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        experts = super().make_mlp(layer, index)
        shared_size = self.config.shared_expert_intermediate_size
        return SharedExpertMoE(layer.at("mlp"), experts, shared_size, activation_named(self.config.hidden_act))

    def text_arrays(self, texts: Sequence[Vector | MediaState]) -> list[NDArray[Any]]:
        vectors = [text.vector if isinstance(text, MediaState) else text for text in texts]
        is_media = [isinstance(text, MediaState) for text in texts]
        return [np.array(vectors, np.float32), np.array(is_media)]

    def embed_text(self, *arrays: Tensor) -> Tensor:
        """Text and media each have their own projection. A graph cannot choose one by the token, so it runs both."""
        vectors, is_media = arrays
        vectors = vectors.to(self.placement.dtype)
        return torch.where(is_media[:, None], self.hidden_projection(vectors), self.text_projection(vectors))
