"""Runs an encoder or a decoder over packed sequences, and returns each token's last hidden state."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.config.settings import BLOCK_SIZE
from omni_backend.errors import StartError, shown
from omni_backend.kv.layout import Layout
from omni_backend.layers.model import Model
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_text_config
from omni_backend.loading.weights import Weights
from omni_backend.models.causal_lm.llama import LlamaForCausalLM, rms_norm
from omni_backend.models.causal_lm.mistral import MistralForCausalLM
from omni_backend.models.causal_lm.qwen import Qwen2ForCausalLM, Qwen3ForCausalLM
from omni_backend.models.embedding.bert import BertModel, DistilBertModel, RobertaModel, positions_in_sequences
from omni_backend.models.embedding.mpnet import MPNetModel
from omni_backend.ops.dense_attention import dense_kernels
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.native_graphs import MAX_TOKENS as MAX_GRAPH_TOKENS

# By the config's model_type.
ENCODERS: dict[str, type[BertModel]] = {
    "bert": BertModel,
    "camembert": RobertaModel,
    "distilbert": DistilBertModel,
    "mpnet": MPNetModel,
    "roberta": RobertaModel,
    "xlm-roberta": RobertaModel,
}
DECODERS: dict[str, type[LlamaForCausalLM]] = {
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
}


class Transformer(ABC):
    max_model_len: int

    def __init__(self, model: Model) -> None:
        self.model_runner = ModelRunner(model)
        placement = model.placement
        sizes = model.model_config
        # An attention backend needs a KV cache, although no step here reads or writes it.
        layers = tuple(range(sizes.num_layers))
        layout = Layout(layers, sizes.kv_heads, sizes.head_dim, BLOCK_SIZE, placement.dtype_name)
        self._cache = KVCache(layout, 1, placement)
        # Our own kernel takes all of a step's sequences in one call.
        dense = dense_kernels(placement, sizes.head_dim)
        model.kernels.leave_out({kernel.__name__: "it needs a call for each length of text" for kernel in dense})

    def reserve(self, max_tokens: int) -> None:
        """Prepares for steps of up to so many tokens. On a CPU, they are replayed from a graph where one fits."""
        if self.model_runner.placement.uses_native:
            self.model_runner.capture(self._cache, KVMode.UNCACHED, max_tokens)

    @abstractmethod
    def __call__(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        """Returns [tokens, hidden_size] for sequences of these lengths, whose tokens follow one another."""


class Encoder(Transformer):
    def __init__(self, model: BertModel) -> None:
        super().__init__(model)
        self.model = model
        self.max_model_len = model.max_model_len

    def reserve(self, max_tokens: int) -> None:
        self.model.reserve(max(max_tokens, MAX_GRAPH_TOKENS))
        super().reserve(max_tokens)

    def __call__(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        hidden = self.model.embed(ids, types, lengths)
        no_rope = hidden.new_empty((2, len(ids), 0), dtype=torch.float32)
        step = ModelInput(hidden, no_rope, _metadata(lengths, kv_lens=lengths.repeat(lengths)), self._cache)
        if self.model.uses_backend:
            return self.model_runner.run(step)
        # A model without a cache would get a graph for each combination of lengths, and those seldom recur.
        eager = self.model_runner.eager
        return eager.forward(hidden, eager.prepare(ModelInput(hidden, no_rope, step.metadata)))


class Decoder(Transformer):
    def __init__(
        self, model_class: type[LlamaForCausalLM], config: Any, weights: Weights, placement: Placement
    ) -> None:
        prefix = "" if weights.has("norm.weight") else "model"
        self.model = model_class(config, weights, placement, prefix, has_head=False)
        self.model.norm = rms_norm(self.model.loader(weights, prefix), "norm", config)
        super().__init__(self.model)
        self.max_model_len = self.model.max_model_len

    def __call__(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        positions = positions_in_sequences(lengths)
        hidden = self.model.embed(upload(ids, self.model.placement.device))
        step = ModelInput(hidden, self.model.cos_sin(positions), _metadata(lengths, positions + 1), self._cache)
        assert self.model.norm is not None
        normed, _ = self.model.norm(self.model_runner.run(step))
        return normed


def _metadata(lengths: Ints, kv_lens: Ints) -> AttentionMetadata:
    """Describes sequences without pages. Each token sees as many of its sequence's first tokens as `kv_lens` says."""
    by_sequence = np.split(kv_lens, lengths.cumsum()[:-1])
    return AttentionMetadata.of(KVMode.UNCACHED, [SeqMetadata((), 0, each) for each in by_sequence])


def check_architecture(checkpoint: Checkpoint, is_cross_encoder: bool) -> None:
    """Refuses a checkpoint whose transformer we would not run exactly."""
    config = checkpoint.read_json("config.json")
    known = list(ENCODERS) if is_cross_encoder else [*ENCODERS, *DECODERS]
    if checkpoint.architecture not in known:
        kind = "a cross-encoder" if is_cross_encoder else "an embedding model"
        cause = f"{kind} must be one of {', '.join(known)}"
        raise StartError(f"model: its architecture is {shown(checkpoint.architecture)}, and {cause}")
    if "AutoModel" in (config.get("auto_map") or ()):
        raise StartError("model: it has its own code for the model, which this server never runs")
    if (config.get("position_embedding_type") or "absolute") != "absolute":
        raise StartError(f"model: its position_embedding_type is {shown(config['position_embedding_type'])}")
    if checkpoint.architecture in ENCODERS and config.get("is_decoder"):
        raise StartError("model: it is an encoder's architecture with is_decoder set")


def load_transformer(checkpoint: Checkpoint, config: Any, weights: Weights, placement: Placement) -> Transformer:
    if config.model_type in ENCODERS:
        return Encoder(ENCODERS[config.model_type](config, weights, placement))
    return Decoder(DECODERS[config.model_type], read_text_config(checkpoint, config), weights, placement)
