"""Samples each request's token, in plain torch. This defines what the kernels must compute.

It is an exponential race, which is the Gumbel-max method without logarithms. Every token gets an exponential waiting
time from a hash of the request's key and the token's id, and the token with the highest weight / time wins. Rounding
hardly ever changes that winner, as it would in a walk along the cumulative sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The hash's multipliers. Each is odd, and positive as an int32.
SPREAD = 0x61C88647
FIRST_MIX = 0x7FEB352D
SECOND_MIX = 0x5BD1E995
# The short times decide the race, and 1 - uniform would round them. So below this, the kernels use a series.
SERIES_BELOW = 1 / 64
MOST_UNIFORM = 1 - 2**-24  # the highest float32 below 1


class Rules(NamedTuple):
    """Holds the sampling parameters of a step's requests."""

    settings: Tensor  # [requests, 3] in float32: the temperature (0 is greedy), top_p and min_p
    keys: Tensor  # [requests, 2] in int32
    floors: Tensor  # the lowest logit that top_k leaves
    # These two flags change no result. They let the plain op skip work.
    greedy: bool = False  # no temperature is above 0
    nucleus: bool = True  # some top_p is below 1


Sample = Callable[[Tensor, Rules], Tensor]


def sample(logits: Tensor, rules: Rules) -> Tensor:
    """Returns each request's token, or -1 if its highest logit is not finite or any of its logits is NaN."""
    highest, tokens = logits.max(1)
    if not rules.greedy:
        sampled = (weights(logits, rules) / waiting_times(rules.keys, logits.shape[1])).argmax(1)
        tokens = sampled.where(rules.settings[:, 0] > 0, tokens)
    return tokens.where(highest.isfinite(), -1)


def weights(logits: Tensor, rules: Rules) -> Tensor:
    """Returns each probability divided by the highest, and 0 for what top_k, top_p and then min_p rule out."""
    temperature, top_p, least = rules.settings.T[..., None]
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
    kept = scaled.exp().where(logits >= rules.floors[:, None], 0)
    if rules.nucleus:
        ranked = kept.sort(descending=True).values
        cumulative = ranked.cumsum(1)
        in_nucleus = (cumulative - ranked < top_p * cumulative[:, -1:]) | (top_p >= 1)
        least_in_nucleus = ranked.where(in_nucleus, 1).amin(1, keepdim=True)
        least = least.maximum(least_in_nucleus)
    return kept.where(kept >= least, 0)


def waiting_times(keys: Tensor, vocabulary: int) -> Tensor:
    """Returns exponentially distributed numbers as [requests, vocabulary]. They depend only on the keys."""
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mixed(tokens * SPREAD + keys[:, :1])
    bits = _mixed(bits ^ keys[:, 1:])
    uniform = ((_unsigned_shift(bits, 1).float() + 0.5) * 2**-31).clamp(max=MOST_UNIFORM)
    return -torch.log1p(-uniform)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _unsigned_shift(bits, 16)) * FIRST_MIX
    bits = (bits ^ _unsigned_shift(bits, 15)) * SECOND_MIX
    return bits ^ _unsigned_shift(bits, 16)


def _unsigned_shift(bits: Tensor, count: int) -> Tensor:
    """Shifts int32 numbers to the right as if they had no sign."""
    return (bits >> count) & ((1 << (32 - count)) - 1)
