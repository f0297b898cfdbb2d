"""The talker and the code predictor that Qwen3-Omni and Qwen3-TTS have in common. Both have Qwen3's blocks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.causal_lm import Embedding, LMHead
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.loading.weights import Weights
from omni_backend.models.causal_lm.qwen import Qwen3ForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.talker.model import PredictorModel, TalkerModel


class Qwen3Talker(Qwen3ForCausalLM, TalkerModel):
    """Predicts the first code of each audio frame. A family adds the embedding of its text."""

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        super().__init__(config, weights, placement, "talker.model", has_head=True)

    def make_embedding_and_head(self, root: LayerLoader, prefix: str, has_head: bool) -> tuple[Embedding, LMHead]:
        root = root.for_first_rank()
        sizes = (self.config.vocab_size, self.config.hidden_size)
        embedding = Embedding(root, root.tensor(f"{prefix}.codec_embedding.weight", *sizes))
        return embedding, LMHead.load(root, "talker.codec_head", *sizes)

    def first_code_logits(self, normed: Tensor) -> Tensor:
        assert self.lm_head is not None
        return self.lm_head(normed)


class Qwen3CodePredictor(Qwen3ForCausalLM, PredictorModel):
    """Predicts a frame's remaining codes. Each group has its own embeddings and head."""

    # The groups' embedding tables are concatenated. This holds the index at which each group starts.
    group_offsets: Tensor

    def __init__(self, config: Any, weights: Weights, placement: Placement, talker_hidden_size: int) -> None:
        self.embedding_size = talker_hidden_size
        super().__init__(config, weights, placement, "talker.code_predictor.model", has_head=True)
        self.num_groups = config.num_code_groups - 1  # The talker predicts the first group.
        loader = self.loader(weights, "talker.code_predictor")
        self.heads = nn.ModuleList(
            ReplicatedLinear(loader, loader.linear(f"lm_head.{group}", config.vocab_size, config.hidden_size))
            for group in range(self.num_groups)
        )
        self.input_projection = None
        if talker_hidden_size != config.hidden_size:
            saved = loader.linear("small_to_mtp_projection", config.hidden_size, talker_hidden_size, bias=True)
            self.input_projection = ReplicatedLinear(loader, saved)
        offsets = torch.arange(self.num_groups) * config.vocab_size
        self.register_buffer("group_offsets", loader.place(offsets, torch.int64))
        self.kernels.uses.vocabularies.add(config.vocab_size)

    def make_embedding_and_head(self, root: LayerLoader, prefix: str, has_head: bool) -> tuple[Embedding, None]:
        sizes = (self.config.vocab_size, self.embedding_size)
        groups = range(self.config.num_code_groups - 1)
        tables = [root.tensor(f"{prefix}.codec_embedding.{group}.weight", *sizes) for group in groups]
        return Embedding(root, torch.cat(tables)), None

    def embed_group(self, codes: Tensor, group: int) -> Tensor:
        table = self.embed_tokens.weight.unflatten(0, (self.num_groups, -1))[group]
        return F.embedding(codes, table)

    def embed_all_groups(self, codes: Tensor) -> Tensor:
        return self.embed(codes + self.group_offsets)

    def project(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.input_projection is None else self.input_projection(embeddings)

    def group_logits(self, hidden: Tensor, group: int) -> Tensor:
        return self.heads[group](self.final_norm(hidden))


def predictor_placement(talker: Qwen3Talker, weights: Weights) -> Placement:
    """Puts the predictor on the first rank, neither sharded nor offloaded. It is small, and runs many times a step."""
    return replace(talker.loader(weights).for_first_rank().placement, rank=None, offloads=False)
