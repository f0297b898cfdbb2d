"""Qwen3-Omni's three transformers: the thinker, the talker and the code predictor.

All have Qwen3's blocks, and they differ in their MLPs, embeddings and heads. Audio is generated in frames. A frame has
one code from each of the codec's codebooks, which the checkpoint calls code groups.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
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
from omni_backend.models.causal_lm.qwen import Qwen3ForCausalLM, Qwen3MoeForCausalLM, Qwen3VLText
from omni_backend.ops.device import Placement

SPECIAL_CODES = 1024  # The talker's vocabulary ends with this many special tokens, which are not audio.


class Qwen3OmniDecoder(Qwen3VLText, Qwen3MoeForCausalLM):
    """A Qwen3-MoE decoder with Qwen3-VL's M-RoPE, in which a token's position is a time, a row and a column."""

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self.norm is not None
        normed, _ = self.norm(hidden)
        return normed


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


class TalkerModel(Qwen3OmniDecoder):
    """Predicts the first code of each audio frame, from the previous frame and from the thinker's embeddings."""

    # This mask is added to the logits. It is minus infinity for every special code except the end of audio.
    forbidden_codes: Tensor

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        super().__init__(config.text_config, weights, placement, "talker.model", has_head=True)
        loader = self.loader(weights).for_first_rank()

        def projection(name: str) -> nn.Module:
            return load_module(weights, loader.placement, lambda: Qwen3OmniMoeTalkerResizeMLP(config), name)

        self.text_projection = projection("talker.text_projection.")
        self.hidden_projection = projection("talker.hidden_projection.")
        forbidden = torch.zeros(self.config.vocab_size)
        forbidden[-SPECIAL_CODES:] = -torch.inf
        forbidden[config.codec_eos_token_id] = 0
        self.register_buffer("forbidden_codes", loader.place(forbidden, torch.float32))

    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        return replace(super().sizes(config), intermediate_size=config.shared_expert_intermediate_size)

    def make_embedding_and_head(self, root: LayerLoader, prefix: str, has_head: bool) -> tuple[Embedding, LMHead]:
        root = root.for_first_rank()
        sizes = (self.config.vocab_size, self.config.hidden_size)
        embedding = Embedding(root, root.tensor(f"{prefix}.codec_embedding.weight", *sizes))
        return embedding, LMHead.load(root, "talker.codec_head", *sizes)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        experts = super().make_mlp(layer, index)
        shared_size = self.config.shared_expert_intermediate_size
        return SharedExpertMoE(layer.at("mlp"), experts, shared_size, activation_named(self.config.hidden_act))

    def first_code_logits(self, normed: Tensor) -> Tensor:
        assert self.lm_head is not None
        return self.lm_head(normed) + self.forbidden_codes


class CodePredictorModel(Qwen3ForCausalLM):
    """Predicts a frame's remaining codes, one code group at a time. Each group has its own embeddings and head."""

    # The groups' embedding tables are concatenated. This holds the index at which each group starts.
    group_offsets: Tensor

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        super().__init__(config, weights, placement, "talker.code_predictor.model", has_head=True)
        self.num_groups = config.num_code_groups - 1  # The talker predicts the first group.
        loader = self.loader(weights, "talker.code_predictor.lm_head")
        self.heads = nn.ModuleList(
            LMHead.load(loader, str(group), config.vocab_size, config.hidden_size) for group in range(self.num_groups)
        )
        offsets = torch.arange(self.num_groups) * config.vocab_size
        self.register_buffer("group_offsets", loader.place(offsets, torch.int64))
        self.kernels.uses.vocabularies.add(config.vocab_size)

    def make_embedding_and_head(self, root: LayerLoader, prefix: str, has_head: bool) -> tuple[Embedding, None]:
        sizes = (self.config.vocab_size, self.config.hidden_size)
        groups = range(self.config.num_code_groups - 1)
        tables = [root.tensor(f"{prefix}.codec_embedding.{group}.weight", *sizes) for group in groups]
        return Embedding(root, torch.cat(tables)), None

    def embed_group(self, codes: Tensor, group: int) -> Tensor:
        table = self.embed_tokens.weight.unflatten(0, (self.num_groups, -1))[group]
        return F.embedding(codes, table)

    def embed_all_groups(self, codes: Tensor) -> Tensor:
        """Embeds codes of shape [frames, groups], and returns [frames, groups, hidden_size]."""
        return self.embed(codes + self.group_offsets)

    def group_logits(self, hidden: Tensor, group: int) -> Tensor:
        assert self.norm is not None
        normed, _ = self.norm(hidden)
        return self.heads[group](normed)
