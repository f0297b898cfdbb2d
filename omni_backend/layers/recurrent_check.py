"""Runs the ops of recurrent layers and gates on sample inputs, for `kernel_check.py`. Each function yields outputs."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from omni_backend.layers.kernel_uses import KernelUses
from omni_backend.ops.device import upload
from omni_backend.ops.recurrent import DeltaRule, StatePlan, StateStore
from omni_backend.ops.registry import Ops

Random = Callable[..., Tensor]  # returns a tensor of the given sizes, in the stage's dtype and on its device

CONTEXTS = np.array([9, 5, 0, 0, 1])  # the tokens that each sequence has before the step
COUNTS = np.array([37, 1, 2, 1, 2])  # and in it
TOKENS = int(COUNTS.sum())
HEADS_PER_PAGE = 3
FIRST_HEAD = 2
FIRST_PAGE = 1
EPS = 1e-6


def causal_conv(uses: KernelUses, ops: Ops, random: Random) -> Iterator[Tensor]:
    for use in uses.delta_nets:
        store = _random_store(random, use.key_heads, (use.taps - 1) * use.width)
        weight = random(use.taps, use.key_heads, use.width).float()
        yield ops.causal_conv(random(TOKENS, use.key_heads, use.width), weight, store)
        yield store.pool


def gated_delta_rule(uses: KernelUses, ops: Ops, random: Random) -> Iterator[Tensor]:
    for use in uses.delta_nets:
        store = _random_store(random, use.value_heads, use.key_dim * use.value_dim)
        rates, bias = random(2, use.value_heads).float()
        rule = DeltaRule(use.key_dim, use.value_dim, rates.square() / 4, bias.clone())
        b, a = random(TOKENS, 2 * use.value_heads).chunk(2, dim=1)
        yield ops.gated_delta_rule(random(TOKENS, use.key_heads, use.width), b, a, rule, store)
        yield store.pool


def gated_rms_norm(uses: KernelUses, ops: Ops, random: Random) -> Iterator[Tensor]:
    for head_dim in uses.gated_norms:
        _, gate = random(TOKENS, 6 * head_dim).chunk(2, dim=1)
        yield ops.gated_rms_norm(random(TOKENS, 3 * head_dim), gate, random(head_dim).float(), EPS)


def sigmoid_gate(uses: KernelUses, ops: Ops, random: Random) -> Iterator[Tensor]:
    for use in uses.sigmoid_gates:
        added = random(TOKENS, use.width) if use.adds else None
        yield ops.sigmoid_gate(random(TOKENS, use.width), random(TOKENS, use.gate_width), added)


def _random_store(random: Random, heads: int, size: int) -> StateStore:
    """Returns a pool of random states, whose pages are in falling order."""
    state_pages = FIRST_PAGE + (FIRST_HEAD + heads - 1) // HEADS_PER_PAGE + 1
    pages = np.arange(len(COUNTS) * 2 * state_pages)[::-1].reshape(len(COUNTS), 2, state_pages)
    pool = random(pages.size, HEADS_PER_PAGE * size).float()
    rows, numbers = StatePlan.numbers(COUNTS, CONTEXTS, pages, TOKENS)
    plan = StatePlan.of(rows, upload(numbers, pool.device), TOKENS)
    return StateStore(pool, plan, FIRST_PAGE, FIRST_HEAD, HEADS_PER_PAGE)
