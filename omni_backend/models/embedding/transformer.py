"""Runs an encoder or a decoder over packed sequences, and pools each one's last hidden states."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.config.settings import BLOCK_SIZE
from omni_backend.kv.layout import Layout
from omni_backend.layers.model import Model, weight_bytes
from omni_backend.loading.weights import Weights
from omni_backend.models.causal_lm.llama import LlamaForCausalLM, rms_norm
from omni_backend.models.causal_lm.mistral import MistralForCausalLM
from omni_backend.models.causal_lm.qwen import Qwen2ForCausalLM, Qwen3ForCausalLM
from omni_backend.models.embedding.bert import BertModel, DistilBertModel, RobertaModel, positions_in_sequences
from omni_backend.models.embedding.modules import Modules
from omni_backend.models.embedding.mpnet import MPNetModel
from omni_backend.models.embedding.pooling import LogitScore, classifier, pool
from omni_backend.ops.dense_attention import dense_kernels
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner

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


class Sequences(NamedTuple):
    """Holds a step's sequences. Their tokens follow one another."""

    ids: Ints
    types: Ints
    lengths: Ints
    skipped: Ints  # for each sequence: its first tokens, which the pooling leaves out


class Transformer(ABC):
    model_runner: ModelRunner[Model] | None = None
    max_model_len: int
    weight_bytes: int

    def reserve(self, max_tokens: int) -> None:
        """Prepares for steps of up to so many tokens."""
        return

    @abstractmethod
    def workspace_bytes(self, max_tokens: int, max_length: int) -> int:
        """Estimates a step's memory, apart from that of a model runner's blocks."""

    @abstractmethod
    def __call__(self, sequences: Sequences) -> Tensor:
        """Returns a row in float32 for each sequence: its pooled hidden states, or a cross-encoder's logit."""


class PackedTransformer(Transformer):
    """Runs a model of ours, in one pass without padding."""

    model_runner: ModelRunner[Model]

    def __init__(self, model: Model, modules: Modules, head: list[nn.Module]) -> None:
        """`head` has the layers that turn a cross-encoder's pooled hidden state into its logit."""
        self.model_runner = ModelRunner(model)
        self._pooling = modules.pooling
        self._head = nn.Sequential(*head)
        self.weight_bytes = model.weight_bytes + weight_bytes(self._head)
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
        """On a CPU, the steps are replayed from a graph where one fits."""
        if self.model_runner.placement.uses_native:
            self.model_runner.capture(self._cache, KVMode.UNCACHED, max_tokens)

    def workspace_bytes(self, max_tokens: int, max_length: int) -> int:
        return max_tokens * self.model_runner.config.hidden_size * torch.float32.itemsize  # for the pooling

    def __call__(self, sequences: Sequences) -> Tensor:
        hidden = self.hidden_states(sequences.ids, sequences.types, sequences.lengths)
        return self._head(pool(hidden, sequences.lengths, sequences.skipped, self._pooling))

    @abstractmethod
    def hidden_states(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        """Returns [tokens, hidden_size]."""


class Encoder(PackedTransformer):
    def __init__(self, config: Any, modules: Modules, weights: Weights, placement: Placement) -> None:
        model = ENCODERS[config.model_type](config, weights, placement)
        super().__init__(model, modules, classifier(weights, model) if modules.is_cross_encoder else [])
        self.model = model
        self.max_model_len = model.max_model_len

    def hidden_states(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        hidden = self.model.embed(ids, types, lengths)
        no_rope = hidden.new_empty((2, len(ids), 0), dtype=torch.float32)
        step = ModelInput(hidden, no_rope, _metadata(lengths, kv_lens=lengths.repeat(lengths)), self._cache)
        if self.model.uses_backend:
            return self.model_runner.run(step)
        # A model without a cache would get a graph for each combination of lengths, and those seldom recur.
        eager = self.model_runner.eager
        return eager.forward(hidden, eager.prepare(ModelInput(hidden, no_rope, step.metadata)))


class Decoder(PackedTransformer):
    def __init__(self, config: Any, modules: Modules, weights: Weights, placement: Placement) -> None:
        prefix = "" if weights.has("norm.weight") else "model"
        self.model = DECODERS[config.model_type](config, weights, placement, prefix, has_head=False)
        self.model.norm = rms_norm(self.model.loader(weights, prefix), "norm", config)
        head: list[nn.Module] = []
        if modules.score_tokens:
            loader = self.model.loader(weights)
            is_tied = config.tie_word_embeddings and not weights.has_linear("lm_head")
            name = loader.at(prefix).name("embed_tokens") if is_tied else "lm_head"
            lm_head = loader.linear(name, config.vocab_size, config.hidden_size).dequantized().weight
            head.append(LogitScore(lm_head, modules.score_tokens, placement))
        super().__init__(self.model, modules, head)
        self.max_model_len = self.model.max_model_len

    def hidden_states(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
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
