"""Draws each request's token with no sort.

The race's winner stands if the likelier tokens together weigh less than top_p. If not, only those race again, with
the same waiting times. So it ends with the winner among just the tokens that top_p leaves.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops import sampling
from omni_backend.ops.kernels.launch import launch

MAX_COLUMNS = 4096
SPREAD, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (sampling.SPREAD, sampling.FIRST_MIX, sampling.SECOND_MIX))
SERIES_BELOW, MOST_UNIFORM = map(tl.constexpr, (sampling.SERIES_BELOW, sampling.MOST_UNIFORM))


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
    request, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    logits += request * VOCABULARY
    temperature, top_p = tl.load(settings + 3 * request), tl.load(settings + 3 * request + 1)
    min_p, floor = tl.load(settings + 3 * request + 2), tl.load(floors + request)
    first_key = tl.load(keys + 2 * request).to(tl.uint32, bitcast=True)
    second_key = tl.load(keys + 2 * request + 1).to(tl.uint32, bitcast=True)

    highest, tokens = tl.full((COLUMNS,), float("-inf"), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, VOCABULARY, COLUMNS):
        x = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        highest, tokens = tl.maximum(highest, x), tl.where(x > highest, start + lane, tokens)
    top = tl.max(highest)
    finite = tl.abs(top) < float("inf")
    winner = tl.where(finite, first_best(highest, tokens), -1)

    beaten, racing = tl.full((), float("-inf"), tl.float32), finite & (temperature > 0)
    while racing:
        best, mass = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for start in range(0, VOCABULARY, COLUMNS):
            x = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
            weight = tl.where(x >= floor, tl.exp((x - top) / temperature), 0.0)
            score = weight / waiting_times(start + lane, first_key, second_key)
            better = (score > best) & (weight >= min_p) & (x > beaten)
            best, tokens, mass = tl.where(better, score, best), tl.where(better, start + lane, tokens), mass + weight
        winner = first_best(best, tokens)
        beaten, above = tl.load(logits + winner), tl.zeros((COLUMNS,), tl.float32)
        if top_p < 1:
            for start in range(0, VOCABULARY, COLUMNS):
                x = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
                above += tl.where(x > beaten, tl.exp((x - top) / temperature), 0.0)
        racing = (tl.sum(above) > 0) & (tl.sum(above) >= top_p * tl.sum(mass))
    tl.store(out + request, winner)


def sample(logits: Tensor, rules: sampling.Rules) -> Tensor:
    requests, vocabulary = logits.shape
    out = logits.new_empty(requests, dtype=torch.int64)
    columns = min(triton.next_power_of_2(vocabulary), MAX_COLUMNS)
    inputs = (each.contiguous() for each in (logits, rules.settings, rules.keys, rules.floors))
    launch(_sample, (requests,), *inputs, out, vocabulary, columns, num_warps=min(max(columns // 256, 1), 16))
    return out
