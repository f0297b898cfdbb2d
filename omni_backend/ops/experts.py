"""Computes a mixture of experts in plain torch. A step's tokens are sorted by expert, and multiplied in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import plain
from omni_backend.ops.grouped import GroupedMatrix, grouped_linear
from omni_backend.ops.matrix import Matrix

ALIGNMENT = 8  # of the grouped product's sizes


class Routing(NamedTuple):
    """Holds each token's experts and their weights, both as [tokens, top_k]."""

    chosen: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Experts:
    """Holds one layer's router, and this rank's experts."""

    router: Tensor  # [all experts, width] in float32. In 16 bits, many tokens' scores would tie.
    own: range  # the indices of this rank's experts
    gate_up: Matrix  # [own experts, 2 * inner, width]
    down: Matrix
    top_k: int
    normalised: bool  # the chosen experts' weights add up to 1
    router_bias: Tensor | None = None  # [all experts] in float32
    gate_up_bias: Tensor | None = None  # [own experts, 2 * inner]
    down_bias: Tensor | None = None  # [own experts, width]
    routing: Routing | None = None  # takes the router's place, for a model that routes the step's tokens by itself

    def scores(self, x: Tensor) -> Tensor:
        """Returns the router's logits, as [tokens, all experts] in float32."""
        return F.linear(x.float(), self.router.float(), self.router_bias)

    def route(self, x: Tensor) -> Routing:
        scores = self.scores(x)
        chosen = scores.topk(self.top_k).indices
        weights = scores.softmax(1).gather(1, chosen)
        if self.normalised:
            weights = weights / weights.sum(1, keepdim=True)
        return Routing(chosen, weights)


def experts(
    x: Tensor,
    mixture: Experts,
    activation: plain.Activation,
    slots: Tensor | None = None,
    gated_activation: Callable[[Tensor, plain.Activation], Tensor] = plain.gated_activation,
) -> Tensor:
    """Returns what this rank's experts add to each token.

    A kernel may skip the tokens whose slot is -1, which are a graph's padding.
    """
    chosen, weights = mixture.routing or mixture.route(x)

    # A pair is a token and one of its chosen experts.
    own = mixture.own
    pair_experts, pairs = chosen.flatten().sort()
    bounds = torch.searchsorted(pair_experts, torch.arange(own.start, own.stop + 1, device=x.device))
    if len(own) < len(mixture.router):
        own_pairs = slice(int(bounds[0]), int(bounds[-1]))
        pairs = pairs[own_pairs]
        pair_experts = pair_experts[own_pairs] - own.start
    ends = (bounds[1:] - bounds[0]).int()

    def linear(inputs: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        if isinstance(matrix, GroupedMatrix):
            products = _multiply_one_by_one(inputs, matrix, ends)
        else:
            products = F.grouped_mm(inputs, matrix.dequantized(x.dtype).mT, offs=ends)
        return products if bias is None else products + bias[pair_experts]

    # Each pair gets a row of its own. On a GPU, index_add's order, and so its rounding, would change from run to run.
    outputs = x.new_zeros(chosen.numel(), x.shape[1])
    if len(pairs):
        gate_up = linear(x[pairs // mixture.top_k], mixture.gate_up, mixture.gate_up_bias)
        outputs[pairs] = linear(gated_activation(gate_up, activation), mixture.down, mixture.down_bias)
    return (outputs.unflatten(0, chosen.shape) * weights[..., None].to(x.dtype)).sum(1)


def _multiply_one_by_one(x: Tensor, matrix: GroupedMatrix, ends: Tensor) -> Tensor:
    """Dequantizes only the experts that have rows, one at a time. `ends` says where each expert's rows of `x` end."""
    out = x.new_empty(len(x), matrix.outputs)
    for index, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            grouped_linear(x[start:end], matrix.expert(index), out=out[start:end])
    return out
