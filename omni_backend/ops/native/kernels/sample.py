"""The kernel that samples each request's token, as ops/sampling.py defines it.

Top-p needs no sorting. The kernel runs the race among all tokens. If the tokens that weigh more than the winner already
fill the nucleus, it runs the race again among those alone.
"""

import math

import numpy as np

from omni_backend.ops.native.arguments import SAMPLE_BLOCK, Floats, Sample, Words
from omni_backend.ops.native.kernels.language import LANES, as_floats, inline, jit, load, offset, splat, store, where
from omni_backend.ops.native.kernels.team import Worker, tasks, thread_index
from omni_backend.ops.native.kernels.vectors import LOWEST_EXPONENT, exp, largest_lane, maximum, row_of, sum_lanes
from omni_backend.ops.sampling import FIRST_MIX, MOST_UNIFORM, SECOND_MIX, SPREAD

NO_TOKEN = -1
SETTINGS = 3  # for each request: the temperature, top_p and min_p
HALF = np.float32(0.5)
UNIFORM_STEP = np.float32(2**-31)


@inline
def _mixed(bits: int) -> np.uint32:
    """Mixes the lowest 32 bits."""
    word = np.uint32(bits)
    word = np.uint32((word ^ (word >> 16)) * FIRST_MIX)
    word = np.uint32((word ^ (word >> 15)) * SECOND_MIX)
    return np.uint32(word ^ (word >> 16))


@inline
def _uniform(token: int, key: Words) -> np.float32:
    bits = _mixed(_mixed(token * SPREAD + key[0]) ^ key[1])
    return (np.float32(np.int32(bits >> 1)) + HALF) * UNIFORM_STEP


@jit
def _race(weights: Floats, size: int, min_p: float, beaten: float, key: Words) -> int:
    """Returns the winner among the tokens that weigh more than `beaten`.

    A waiting time is never below its uniform number, so only the few tokens that could still win need a logarithm.
    """
    best = np.float32(0)
    winner = 0
    for first in range(0, size, SAMPLE_BLOCK):
        hopeful = np.int32(0)
        for index in range(SAMPLE_BLOCK):
            weight = weights[first + index]
            could_win = (weight > best * _uniform(first + index, key)) & (weight >= min_p) & (weight > beaten)
            hopeful = np.int32(hopeful | could_win)
        if not hopeful:
            continue
        for token in range(first, first + SAMPLE_BLOCK):
            weight = weights[token]
            uniform = _uniform(token, key)
            if weight > best * uniform and weight >= min_p and weight > beaten:
                score = weight / -math.log1p(-min(uniform, np.float32(MOST_UNIFORM)))
                if score > best:
                    best = np.float32(score)
                    winner = token
    return winner


@jit
def _mass_above(weights: Floats, size: int, least: float) -> float:
    mass = splat(0)
    for token in range(0, size, LANES):
        weight = load(weights, token)
        mass += where(weight > least, weight, 0)
    return sum_lanes(mass)


@jit
def _highest(logits: Floats, size: int) -> float:
    """Returns the highest logit, or infinity if any is NaN."""
    highest = splat(-math.inf)
    for token in range(0, size, LANES):
        logit = load(logits, token)
        highest = maximum(where(logit == logit, logit, math.inf), highest)
    return largest_lane(highest)


@jit
def _sample_request(args: Sample, request: int, weights: Floats) -> int:
    temperature = args.settings[SETTINGS * request]
    top_p = args.settings[SETTINGS * request + 1]
    min_p = args.settings[SETTINGS * request + 2]
    size = args.padded_vocabulary
    logits = as_floats(row_of(args.logits, request).address)
    for token in range(args.vocabulary):
        weights[token] = logits[token]
    for token in range(args.vocabulary, size):
        weights[token] = -math.inf

    highest = _highest(weights, size)
    if not math.isfinite(highest):
        return NO_TOKEN
    if not temperature > 0:
        likeliest = 0
        while weights[likeliest] != highest:
            likeliest += 1
        return likeliest

    floor = args.floors[request]
    for token in range(0, size, LANES):
        logit = load(weights, token)
        scaled = (logit - highest) / temperature
        weight = where(scaled > LOWEST_EXPONENT, exp(scaled), 0)
        store(weights, token, where(logit >= floor, weight, 0))
    key = offset(args.keys, 2 * request)
    winner = _race(weights, size, min_p, 0, key)
    if top_p >= 1:
        return winner
    nucleus = top_p * _mass_above(weights, size, 0)
    while True:
        beaten = weights[winner]
        above = _mass_above(weights, size, beaten)
        if above == 0 or not above >= nucleus:
            return winner
        winner = _race(weights, size, min_p, beaten, key)
        if weights[winner] <= beaten:  # `min_p` has ruled out every token, and the race would repeat for ever
            return winner


def sample(worker: Worker, args: Sample) -> None:
    weights = offset(args.weights, thread_index(worker) * args.padded_vocabulary)
    for request in tasks(worker, args.tokens):
        args.out[request] = _sample_request(args, request, weights)
