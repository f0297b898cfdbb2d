"""Adds LoRA adapters to a linear layer's output, in plain torch. Each token may have another adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


class AdapterRun(NamedTuple):
    """Marks adjacent tokens that have the same adapter at the same scale."""

    tokens: slice
    slot: int
    scale: float


@dataclass(frozen=True)
class AdapterMapping:
    """Tells which adapter each token of a tensor has. Slot 0 means no adapter."""

    slots: Tensor  # [tokens, 1] in int64
    scales: Tensor | None = None  # [tokens, 1] in float32. None if every scale is 1.
    runs: Sequence[AdapterRun] = ()  # the same facts on the host. A graph for any mix of adapters has none.
    joined: bool = True  # one product with all slots is cheaper than one product for each run
    run_numbers: Tensor | None = None  # each token's run, counted from 1. Set only if an adapter changes a norm.


@dataclass(frozen=True)
class LoraWeights:
    """Holds all the adapters of one linear layer, slot after slot along the rank axis."""

    down: Tensor  # [ranks of all slots, inputs]
    up: Tensor  # [ranks of all slots, outputs], already multiplied by alpha / rank
    owners: Tensor  # [ranks of all slots]: the slot that each rank belongs to
    used: list[slice]  # for each slot, the ranks that its adapter fills. The others are zero.
    used_bounds: Tensor  # the same as [slots, 2] in int64, for a kernel


def add_lora(y: Tensor, x: Tensor, weights: LoraWeights, adapters: AdapterMapping) -> None:
    """Adds each token's `scale * x @ down.T @ up` to `y`."""
    if adapters.joined:
        inner = F.linear(x, weights.down)
        if adapters.scales is not None:
            inner.mul_(adapters.scales)
        y.addmm_(inner.where(adapters.slots == weights.owners, 0), weights.up)
        return
    for run in adapters.runs:
        ranks = weights.used[run.slot]
        if ranks.stop > ranks.start:
            inner = F.linear(x[run.tokens], weights.down[ranks])
            y[run.tokens].addmm_(inner, weights.up[ranks], alpha=run.scale)
