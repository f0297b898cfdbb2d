"""BERT, and the encoders that have its blocks under the same or other names: RoBERTa, DistilBERT and MPNet."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from omni_backend.attention.backend import Softmax
from omni_backend.attention.metadata import Ints
from omni_backend.layers.causal_lm import Embedding
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.layer_norm import LayerNorm
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.model import Model
from omni_backend.loading.text_config import activation_named
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement, upload


class BlockNames(NamedTuple):
    """Holds the names of a block's layers in a checkpoint."""

    blocks: str = "encoder.layer"
    q: str = "attention.self.query"
    k: str = "attention.self.key"
    v: str = "attention.self.value"
    o: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class BertAttention(nn.Module):
    """Lets each token attend to all of its sequence."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        self._softmax = Softmax()
        loader.kernels.uses.attentions.add(AttentionUse(sizes.heads, sizes.heads, sizes.head_dim))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.attention is not None
        return batch.attention(0, q, k, v, None, self._softmax)


class BertLayer(nn.Module):
    def __init__(self, loader: LayerLoader, model: "BertModel") -> None:
        super().__init__()
        names = model.names
        sizes = model.model_config
        width = sizes.hidden_size
        qkv = [loader.linear(name, width, width, bias=True) for name in (names.q, names.k, names.v)]
        self.qkv_proj = ReplicatedLinear(loader, *qkv)
        self.o_proj = ReplicatedLinear(loader, loader.linear(names.o, width, width, bias=True))
        self.attention_norm = LayerNorm(loader.at(names.attention_norm), width, model.eps)
        self.up_proj = ReplicatedLinear(loader, loader.linear(names.up, sizes.intermediate_size, width, bias=True))
        self.down_proj = ReplicatedLinear(loader, loader.linear(names.down, width, sizes.intermediate_size, bias=True))
        self.mlp_norm = LayerNorm(loader.at(names.mlp_norm), width, model.eps)
        self._activation: Any = activation_named(model.config.hidden_act)
        self._is_gelu = model.config.hidden_act == "gelu"
        self._kernels = loader.kernels
        self._heads = sizes.heads

    def forward(self, hidden: Tensor, attention: nn.Module, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(hidden).unflatten(1, (3, self._heads, -1)).unbind(1)
        attended = attention(q, k, v, batch).flatten(1)
        hidden, _ = self.attention_norm(hidden, self.o_proj(attended))
        inner = self.up_proj(hidden)
        inner = self._kernels.ops.gelu_(inner, exact=True) if self._is_gelu else self._activation(inner)
        hidden, _ = self.mlp_norm(hidden, self.down_proj(inner))
        return hidden


class BertModel(Model):
    names = BlockNames()
    prefix = "bert"  # of the encoder's weights, in a checkpoint that has a head
    has_token_types = True
    uses_backend = True  # whether it attends through an attention backend
    # The two linear layers of a cross-encoder's head, and the activation between them.
    head_names = ("bert.pooler.dense", "classifier")
    head_activation: type[nn.Module] = nn.Tanh

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        width = config.hidden_size
        sizes = ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=width,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=width // config.num_attention_heads,
        )
        super().__init__(sizes, placement)
        self.config = config
        self.cos_sin_pairs = 0  # it has no RoPE
        self.eps = config.layer_norm_eps
        self.max_model_len = config.max_position_embeddings - self.first_position
        has_prefix = weights.has(f"{self.prefix}.embeddings.word_embeddings.weight")
        loader = self.loader(weights, self.prefix if has_prefix else "")

        def embedding(name: str, count: int) -> Embedding:
            return Embedding(loader, loader.tensor(f"embeddings.{name}_embeddings.weight", count, width))

        self.word_embeddings = embedding("word", config.vocab_size)
        self.position_embeddings = embedding("position", config.max_position_embeddings)
        self.type_embeddings = embedding("token_type", config.type_vocab_size) if self.has_token_types else None
        self.embedding_norm = LayerNorm(loader.at("embeddings.LayerNorm"), width, self.eps)
        self.attention = self.make_attention(loader)
        self.layers = self.make_blocks(loader.at(self.names.blocks), sizes.num_layers, self.make_layer)

    def embed(self, ids: Ints, types: Ints, lengths: Ints) -> Tensor:
        """Embeds packed sequences of these lengths."""
        indices = np.stack([ids, types, self.positions(ids, lengths)])
        word_indices, type_indices, positions = upload(indices, self.placement.device)
        words = self.word_embeddings(word_indices)
        if self.type_embeddings:
            words += self.type_embeddings(type_indices)
        hidden, _ = self.embedding_norm(words, self.position_embeddings(positions))
        return hidden

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        for layer in self.layers.selected(batch):
            hidden = layer(hidden, self.attention, batch)
        return hidden

    def make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        return BertLayer(loader, self)

    # A subclass overrides the methods below where its architecture differs from BERT's.

    @property
    def first_position(self) -> int:
        return 0

    def positions(self, ids: Ints, lengths: Ints) -> Ints:
        return positions_in_sequences(lengths)

    def make_attention(self, loader: LayerLoader) -> nn.Module:
        """Builds the module that all blocks attend with."""
        return BertAttention(loader, self.model_config)


class DistilBertModel(BertModel):
    names = BlockNames(
        blocks="transformer.layer",
        q="attention.q_lin",
        k="attention.k_lin",
        v="attention.v_lin",
        o="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    prefix = "distilbert"
    has_token_types = False
    head_names = ("pre_classifier", "classifier")
    head_activation = nn.ReLU

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        config.intermediate_size = config.hidden_dim
        config.hidden_act = config.activation
        config.layer_norm_eps = 1e-12
        super().__init__(config, weights, placement)


class RobertaModel(BertModel):
    """Counts positions from after the padding token's id. A padding token in a text has that id as its position."""

    prefix = "roberta"
    head_names = ("classifier.dense", "classifier.out_proj")

    @property
    def first_position(self) -> int:
        return self.config.pad_token_id + 1

    def positions(self, ids: Ints, lengths: Ints) -> Ints:
        padding_id = self.first_position - 1
        is_counted = ids != padding_id
        counts = np.concatenate([[0], is_counted.cumsum()])  # of the tokens before each token, and then of all
        before_sequence = counts[lengths.cumsum() - lengths].repeat(lengths)
        return padding_id + np.where(is_counted, counts[1:] - before_sequence, 0)


def positions_in_sequences(lengths: Ints) -> Ints:
    """Returns each packed token's index in its own sequence."""
    starts = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) - starts.repeat(lengths)
