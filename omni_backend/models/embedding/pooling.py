"""Turns the hidden states of each sequence's tokens into one embedding or one score. All of it is in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.attention.metadata import Ints
from omni_backend.errors import StartError, shown
from omni_backend.loading.weights import Weights
from omni_backend.models.embedding.bert import BertModel, positions_in_sequences
from omni_backend.models.embedding.modules import DenseConfig
from omni_backend.ops.device import Placement, upload

_ACTIVATIONS = (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.Softplus)


def pool(hidden: Tensor, lengths: Ints, skipped: Ints, modes: Sequence[str]) -> Tensor:
    """Pools packed sequences in each mode, and concatenates the results. A sequence's first tokens may be `skipped`."""
    return torch.cat([_pool_in_mode(hidden, lengths, skipped, mode) for mode in modes], dim=1)


def _pool_in_mode(hidden: Tensor, lengths: Ints, skipped: Ints, mode: str) -> Tensor:
    device = hidden.device
    ends = lengths.cumsum()
    if mode == "cls":
        return hidden[upload(ends - lengths + skipped, device)].float()
    if mode == "lasttoken":
        return hidden[upload(ends - 1, device)].float()

    positions = positions_in_sequences(lengths)
    pooled_tokens = np.flatnonzero(positions >= skipped.repeat(lengths))
    counts = lengths - skipped
    first_pooled = counts.cumsum() - counts
    # Each sequence is one bag of rows of `hidden`.
    bags = (upload(pooled_tokens, device), hidden.float(), upload(first_pooled, device))
    if mode == "max":
        return F.embedding_bag(*bags, mode="max")
    weights = positions[pooled_tokens] + 1 if mode == "weightedmean" else np.ones(len(pooled_tokens))
    totals = np.add.reduceat(weights, first_pooled)
    if mode == "mean_sqrt_len_tokens":
        totals = np.sqrt(totals)
    shares = (weights / totals.repeat(counts)).astype(np.float32)
    return F.embedding_bag(*bags, mode="sum", per_sample_weights=upload(shares, device))


def activation_of(name: str) -> nn.Module:
    """Builds an activation from the full name of its class, without importing what a checkpoint names."""
    for known in _ACTIVATIONS:
        if name.startswith("torch.nn.") and name.endswith(f".{known.__name__}"):
            return known()
    raise StartError(f"model: its activation function {shown(name)} is not supported")


def _in_float32(tensor: Tensor, placement: Placement) -> Tensor:
    return tensor.to(placement.device, torch.float32, copy=True)  # A view would keep the checkpoint memory-mapped.


class Float32Linear(nn.Module):
    """A small linear layer after the pooling, which is never quantized."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weights: Weights, placement: Placement, name: str, outputs: int, inputs: int, bias: bool = True
    ) -> None:
        super().__init__()
        saved = weights.linear(name, outputs, inputs, bias).dequantized()
        if saved.weight.shape != (outputs, inputs):
            raise StartError(f"model: {name} has the shape {list(saved.weight.shape)}, and not {[outputs, inputs]}")
        self.register_buffer("weight", _in_float32(saved.weight, placement))
        self.register_buffer("bias", None if saved.bias is None else _in_float32(saved.bias, placement))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Dense(nn.Module):
    def __init__(self, weights: Weights, placement: Placement, config: DenseConfig) -> None:
        super().__init__()
        self.linear = Float32Linear(weights, placement, "linear", config.outputs, config.inputs, config.bias)
        self.activation = activation_of(config.activation)
        self.residual: nn.Module | None = None
        if config.residual and config.inputs == config.outputs:
            self.residual = nn.Identity()
        elif config.residual:
            self.residual = Float32Linear(weights, placement, "residual", config.outputs, config.inputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.activation(self.linear(x))
        return out if self.residual is None else out + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class LogitScore(nn.Module):
    """Computes a language model's logit for one token, minus that for another if there are two."""

    weight: Tensor

    def __init__(self, lm_head: Tensor, tokens: Sequence[int], placement: Placement) -> None:
        super().__init__()
        weight, *others = (_in_float32(lm_head[token], placement) for token in tokens)
        self.register_buffer("weight", (weight - sum(others))[None])

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


def check_one_label(config: Any) -> None:
    if config.num_labels != 1:
        raise StartError(f"model: it classifies into {config.num_labels} labels, and reranking needs one score")


def classifier(weights: Weights, model: BertModel) -> list[nn.Module]:
    """Returns the layers that turn the hidden state of a pair's first token into a cross-encoder's logit."""
    check_one_label(model.config)
    width = model.model_config.hidden_size
    placement = model.placement
    first, second = model.head_names
    return [
        Float32Linear(weights, placement, first, width, width),
        model.head_activation(),
        Float32Linear(weights, placement, second, 1, width),
    ]
