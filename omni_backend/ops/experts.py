"""A mixture's experts, in plain torch. A step's tokens are sorted by expert, and multiplied in one call."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import plain
from omni_backend.ops.matrix import Matrix

ALIGNMENT = 8  # of the grouped product's sizes


@dataclass(frozen=True)
class Experts:
    router: Tensor  # [all experts, width]. In 16 bits, many tokens' scores would tie.
    own: range
    gate_up: Matrix  # [own experts, 2 * inner, width]
    down: Matrix
    top_k: int
    normalised: bool  # the chosen experts' weights add up to 1


def experts(
    x: Tensor,
    mixture: Experts,
    activation: plain.Activation,
    slots: Tensor | None = None,
    gated_activation: Callable[[Tensor, plain.Activation], Tensor] = plain.gated_activation,
) -> Tensor:
    """What these experts add to each token. A kernel may skip those whose slot is -1, which are a graph's padding."""
    scores, own = F.linear(x.float(), mixture.router.float()), mixture.own
    chosen = scores.topk(mixture.top_k).indices
    weights = scores.softmax(1).gather(1, chosen)
    if mixture.normalised:
        weights = weights / weights.sum(1, keepdim=True)
    ranked, order = chosen.flatten().sort()
    ends = torch.searchsorted(ranked, torch.arange(own.start, own.stop + 1, device=x.device))
    if len(own) < len(mixture.router):
        order = order[ends[0] : ends[-1]]
    offsets = (ends[1:] - ends[0]).int()
    # Not index_add: on a GPU its order, and so its rounding, changes from run to run.
    added = x.new_zeros(chosen.numel(), x.shape[1])
    if len(order):
        gate_up = mixture.gate_up.dequantized(x.dtype)
        inner = gated_activation(F.grouped_mm(x[order // mixture.top_k], gate_up.mT, offs=offsets), activation)
        added[order] = F.grouped_mm(inner, mixture.down.dequantized(x.dtype).mT, offs=offsets)
    return (added.unflatten(0, chosen.shape) * weights[..., None].to(x.dtype)).sum(1)
