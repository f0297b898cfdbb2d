"""Draws each request's token, in plain torch. This defines what the kernels must compute.

Every token gets an exponential waiting time from a hash of the request's key and the token's id, and the highest
weight for its time wins. Unlike a walk along the cumulative sum, rounding hardly ever changes the winner of this race.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPREAD, FIRST_MIX, SECOND_MIX = 0x61C88647, 0x7FEB352D, 0x5BD1E995  # odd, and positive as int32
SERIES_BELOW = 1 / 64  # the short times decide the race, and 1 - uniform would round them
MOST_UNIFORM = 1 - 2**-24


class Rules(NamedTuple):
    """For each request."""

    settings: Tensor  # [requests, 3] in float32: the temperature, which is 0 for the likeliest token, top_p and min_p
    keys: Tensor  # [requests, 2] in int32
    floors: Tensor  # the lowest logit that top_k leaves
    greedy: bool = False  # no temperature is above 0. This and the next only save the plain form its work.
    nucleus: bool = True  # some top_p is below 1


Sample = Callable[[Tensor, Rules], Tensor]


def sample(logits: Tensor, rules: Rules) -> Tensor:
    """-1 where the highest logit is not finite, or any is NaN."""
    best, tokens = logits.max(1)
    if not rules.greedy:
        drawn = (weights(logits, rules) / waiting_times(rules.keys, logits.shape[1])).argmax(1)
        tokens = drawn.where(rules.settings[:, 0] > 0, tokens)
    return tokens.where(best.isfinite(), -1)


def weights(logits: Tensor, rules: Rules) -> Tensor:
    """In proportion to the probabilities. They are 0 for what top_k, top_p and min_p rule out, in that order."""
    temperature, top_p, least = rules.settings.T[..., None]
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
    kept = scaled.exp().where(logits >= rules.floors[:, None], 0)
    if rules.nucleus:
        ranked = kept.sort(descending=True).values
        total = ranked.cumsum(1)
        inside = (total - ranked < top_p * total[:, -1:]) | (top_p >= 1)
        least = least.maximum(ranked.where(inside, 1).amin(1, keepdim=True))
    return kept.where(kept >= least, 0)


def waiting_times(keys: Tensor, vocabulary: int) -> Tensor:
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mixed(_mixed(tokens * SPREAD + keys[:, :1]) ^ keys[:, 1:])
    uniform = ((_shifted(bits, 1).float() + 0.5) * 2**-31).clamp(max=MOST_UNIFORM)
    return -torch.log1p(-uniform)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 16)) * FIRST_MIX
    bits = (bits ^ _shifted(bits, 15)) * SECOND_MIX
    return bits ^ _shifted(bits, 16)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """As if they had no sign."""
    return (bits >> places) & ((1 << 32 - places) - 1)
