"""Samples each request's token without sorting, by the race that `ops/sampling.py` describes.

The race's winner stands if the likelier tokens together weigh less than top_p. If not, only those tokens race again,
with the same waiting times. So the last winner is the winner among just the tokens that top_p leaves.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops import sampling
from omni_backend.ops.kernels.launch import launch

MAX_COLUMNS = 4096
COLUMNS_PER_WARP = 256
SPREAD = tl.constexpr(sampling.SPREAD)
FIRST_MIX = tl.constexpr(sampling.FIRST_MIX)
SECOND_MIX = tl.constexpr(sampling.SECOND_MIX)
SERIES_BELOW = tl.constexpr(sampling.SERIES_BELOW)
MOST_UNIFORM = tl.constexpr(sampling.MOST_UNIFORM)


@triton.jit
def mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * FIRST_MIX
    bits = (bits ^ (bits >> 15)) * SECOND_MIX
    return bits ^ (bits >> 16)


@triton.jit
def waiting_times(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = mixed(mixed(token.to(tl.uint32) * SPREAD + first_key) ^ second_key)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * (0.5**31), MOST_UNIFORM)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < SERIES_BELOW, series, -tl.log(1 - uniform))


@triton.jit
def first_best(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns the lowest of the tokens that have the highest score."""
    return tl.min(tl.where(scores == tl.max(scores), tokens, 1 << 30))


@triton.jit(do_not_specialize_on_alignment=["settings", "keys", "floors"])
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    floors: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    logits += request * VOCABULARY
    temperature = tl.load(settings + 3 * request)
    top_p = tl.load(settings + 3 * request + 1)
    min_p = tl.load(settings + 3 * request + 2)
    floor = tl.load(floors + request)
    first_key = tl.load(keys + 2 * request).to(tl.uint32, bitcast=True)
    second_key = tl.load(keys + 2 * request + 1).to(tl.uint32, bitcast=True)

    highest = tl.full((COLUMNS,), float("-inf"), tl.float32)
    tokens = tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, VOCABULARY, COLUMNS):
        x = tl.load(logits + start + column, start + column < VOCABULARY, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        tokens = tl.where(x > highest, start + column, tokens)
        highest = tl.maximum(highest, x)
    top = tl.max(highest)
    finite = tl.abs(top) < float("inf")
    winner = tl.where(finite, first_best(highest, tokens), -1)

    winner_logit = tl.full((), float("-inf"), tl.float32)
    racing = finite & (temperature > 0)
    while racing:
        best = tl.zeros((COLUMNS,), tl.float32)
        mass = tl.zeros((COLUMNS,), tl.float32)
        for start in range(0, VOCABULARY, COLUMNS):
            x = tl.load(logits + start + column, start + column < VOCABULARY, float("-inf"))
            weight = tl.where(x >= floor, tl.exp((x - top) / temperature), 0.0)
            score = weight / waiting_times(start + column, first_key, second_key)
            better = (score > best) & (weight >= min_p) & (x > winner_logit)
            best = tl.where(better, score, best)
            tokens = tl.where(better, start + column, tokens)
            mass += weight
        winner = first_best(best, tokens)
        winner_logit = tl.load(logits + winner)
        likelier_mass = tl.zeros((COLUMNS,), tl.float32)
        if top_p < 1:
            for start in range(0, VOCABULARY, COLUMNS):
                x = tl.load(logits + start + column, start + column < VOCABULARY, float("-inf"))
                likelier_mass += tl.where(x > winner_logit, tl.exp((x - top) / temperature), 0.0)
        racing = (tl.sum(likelier_mass) > 0) & (tl.sum(likelier_mass) >= top_p * tl.sum(mass))
    tl.store(out + request, winner)


def sample(logits: Tensor, rules: sampling.Rules) -> Tensor:
    requests, vocabulary = logits.shape
    out = logits.new_empty(requests, dtype=torch.int64)
    columns = min(triton.next_power_of_2(vocabulary), MAX_COLUMNS)
    launch(
        _sample,
        (requests,),
        logits=logits.contiguous(),
        settings=rules.settings.contiguous(),
        keys=rules.keys.contiguous(),
        floors=rules.floors.contiguous(),
        out=out,
        VOCABULARY=vocabulary,
        COLUMNS=columns,
        num_warps=max(columns // COLUMNS_PER_WARP, 1),
    )
    return out
