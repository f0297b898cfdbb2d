"""Defines what the talker's runner needs of its two models. `models/causal_lm/talker.py` implements them."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.layers.token_mapping import TokenMapping


class TalkerModel(CausalLM):
    """Predicts the first code of each frame. `embed` takes codes of the first group."""

    rotary_emb: RotaryEmbedding
    blank_text: Any  # any valid `TalkerInput.text`

    def text_arrays(self, texts: Sequence[Any]) -> list[NDArray[Any]]:
        """Turns each token's `TalkerInput.text` into one row of some arrays, on the host."""
        raise NotImplementedError

    def embed_text(self, *arrays: Tensor) -> Tensor:
        """Turns those arrays into [tokens, hidden_size]. A CUDA graph replays it, and pads the arrays with zeros."""
        raise NotImplementedError

    def final_norm(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def first_code_logits(self, normed: Tensor) -> Tensor:
        raise NotImplementedError


class PredictorModel(CausalLM):
    """Predicts a frame's codes after the first, one group at a time. Its embeddings are as wide as the talker's."""

    num_groups: int  # without the first
    embedding_size: int

    def embed_group(self, codes: Tensor, group: int) -> Tensor:
        raise NotImplementedError

    def embed_all_groups(self, codes: Tensor) -> Tensor:
        """Embeds codes of shape [frames, groups], and returns [frames, groups, width]."""
        raise NotImplementedError

    def project(self, embeddings: Tensor) -> Tensor:
        """Takes embeddings from the talker's width to the predictor's."""
        raise NotImplementedError

    def group_logits(self, hidden: Tensor, group: int) -> Tensor:
        """Returns the logits in the model's dtype, from the last block's output."""
        raise NotImplementedError


def blocks_batch(model: CausalLM, cos_sin: Tensor, attention: AttentionBackend) -> ForwardBatch:
    """Describes a pass through all blocks of a model that has one rank and no adapters."""
    tokens = TokenMapping(kv_slots=attention.slots)
    return ForwardBatch(
        layers=model.own_layers,
        num_tokens=cos_sin.shape[1],
        cos_sin=cos_sin,
        tokens=tokens,
        all_tokens=tokens,
        attention=attention,
    )
