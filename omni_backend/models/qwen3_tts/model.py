"""Qwen3-TTS's talker. Its blocks are Qwen3's, and it has a text embedding of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers.activations import ACT2FN

from omni_backend.layers.causal_lm import Embedding
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.loading.weights import Weights
from omni_backend.models.causal_lm.talker import Qwen3Talker
from omni_backend.ops.device import Placement


class TalkerModel(Qwen3Talker):
    """The text of each of its inputs is a token id."""

    blank_text = 0

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        super().__init__(config, weights, placement)
        loader = self.loader(weights, "talker").for_first_rank()
        width = config.text_hidden_size
        table = loader.tensor("model.text_embedding.weight", config.text_vocab_size, width)
        first = loader.linear("text_projection.linear_fc1", width, width, bias=True)
        second = loader.linear("text_projection.linear_fc2", config.hidden_size, width, bias=True)
        self.text_embedding = Embedding(loader, table)
        self.text_fc1 = ReplicatedLinear(loader, first)
        self.text_fc2 = ReplicatedLinear(loader, second)
        self._activation = ACT2FN[config.hidden_act]

    def text_arrays(self, texts: Sequence[int]) -> list[NDArray[Any]]:
        return [np.array(texts, np.int64)]

    def embed_text(self, *arrays: Tensor) -> Tensor:
        (tokens,) = arrays
        return self.text_fc2(self._activation(self.text_fc1(self.text_embedding(tokens))))
