"""Implements the ops of recurrent layers in plain torch. These are the reference for the faster kernels.

Each sequence of a step reads one state from the pool and writes another. So a step that is run twice gives the same
result twice. A sequence without earlier tokens starts from zeros, and reads nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

Ints = NDArray[np.int64]

# These are the columns of a sequence's row in a plan. From PAGES on, a row has the pages of the state that the sequence
# reads, and then those of the state that it writes.
FIRST_TOKEN = 0
NUM_TOKENS = 1
HAS_STATE = 2
PAGES = 3

HEADER = 2  # a plan starts with the number of sequences, padded to 16 bytes
NO_ROW = -1  # for a token that only pads a graph's step
L2_NORM_EPS = 1e-6
SOFTPLUS_IS_LINEAR = 20.0  # from this input on


class StatePlan(NamedTuple):
    """Describes a step's sequences to the recurrent ops. Those with only one token have the first rows."""

    host_rows: Ints  # [sequences, columns]
    header: Tensor
    row_of_token: Tensor
    rows: Tensor  # flattened. In a graph it has room for more.
    decodes: int  # the number of sequences with one token. In a graph it is the most that there can be.
    prompts: int  # the number of other sequences

    @staticmethod
    def numbers(counts: Ints, contexts: Ints, pages: Ints, tokens: int) -> tuple[Ints, Ints]:
        """Returns a plan's rows, and all its numbers in one array, with room for `tokens` tokens.

        Each sequence has `counts` tokens in this step and `contexts` before it. `pages` is [sequences, 2, pages].
        """
        order = np.argsort(counts > 1, kind="stable")
        first_tokens = counts.cumsum() - counts
        rows = np.column_stack([first_tokens, counts, contexts > 0, pages[:, 0], pages[:, 1]])[order]
        front = np.full(_rows_start(tokens), NO_ROW)
        front[0] = len(rows)
        front[HEADER : HEADER + counts.sum()] = order.argsort().repeat(counts)
        return rows, np.concatenate([front, rows.ravel()])

    @classmethod
    def of(cls, rows: Ints, numbers: Tensor, tokens: int) -> "StatePlan":
        """Takes the results of `numbers`, of which the second has been put on the device."""
        decodes = int((rows[:, NUM_TOKENS] == 1).sum())
        return cls(
            host_rows=rows,
            header=numbers[:HEADER],
            row_of_token=numbers[HEADER : HEADER + tokens],
            rows=numbers[_rows_start(tokens) :],
            decodes=decodes,
            prompts=len(rows) - decodes,
        )

    @property
    def state_pages(self) -> int:
        return (self.host_rows.shape[1] - PAGES) // 2


class StateStore(NamedTuple):
    """Tells where one part of one layer's state lies.

    Its head `h` has the number `n = first_head + h`. That lies in the state's page `first_page + n // heads_per_page`,
    after `n % heads_per_page` other heads.
    """

    pool: Tensor  # [pages, values] in float32
    plan: StatePlan
    first_page: int
    first_head: int
    heads_per_page: int


class DeltaRule(NamedTuple):
    """Holds the parameters of a gated delta rule. The tensors have a float32 value for each value head."""

    key_dim: int
    value_dim: int
    decay_rates: Tensor
    decay_bias: Tensor


def causal_conv(x: Tensor, weight: Tensor, store: StateStore) -> Tensor:
    """Convolves each channel with its own taps over the sequence's latest tokens, and applies SiLU.

    `x` is [tokens, heads, width]. `weight` is [taps, heads, width] in float32. Its last tap is for the token itself.
    A head's state is the `taps - 1` inputs before the next token, as [taps - 1, width].
    """
    taps, heads, width = weight.shape
    out = x.new_empty(x.shape)
    for tokens, state in _with_states(store, heads, taps - 1, width):
        inputs = torch.cat([state.transpose(0, 1), x[tokens].float()])
        windows = inputs.unfold(0, taps, 1).permute(0, 3, 1, 2)
        out[tokens] = F.silu((windows * weight).sum(1))
        state.copy_(inputs[1 - taps :].transpose(0, 1))
    return out


def gated_delta_rule(qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, store: StateStore) -> Tensor:
    """Computes linear attention by the gated delta rule, and returns [tokens, value heads, value_dim].

    `qkv` is [tokens, key heads, width]. Each key head has its query, its key, and the values of its value heads.
    `b` and `a` are [tokens, value heads]. They give the strength of a token's update, and the state's decay before it.
    A value head's state is a matrix of [key_dim, value_dim].
    """
    value_heads = len(rule.decay_rates)
    q, k, v = qkv.float().tensor_split([rule.key_dim, 2 * rule.key_dim], dim=2)
    copies = value_heads // qkv.shape[1]
    q = _l2_norm(q).repeat_interleave(copies, dim=1) * rule.key_dim**-0.5
    k = _l2_norm(k).repeat_interleave(copies, dim=1)
    v = v.reshape(len(v), value_heads, rule.value_dim)
    strengths = b.float().sigmoid()
    decays = torch.exp(-rule.decay_rates * F.softplus(a.float() + rule.decay_bias, threshold=SOFTPLUS_IS_LINEAR))
    out = qkv.new_empty(v.shape)
    for tokens, state in _with_states(store, value_heads, rule.key_dim, rule.value_dim):
        for token in range(tokens.start, tokens.stop):
            key = k[token, :, None]
            state *= decays[token, :, None, None]
            error = v[token, :, None] - key @ state
            state.baddbmm_(key.mT, error * strengths[token, :, None, None])
            out[token] = (q[token, :, None] @ state)[:, 0]
    return out


def _l2_norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


def _with_states(store: StateStore, heads: int, *shape: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's tokens and a copy of its state, as [heads, *shape]. It then stores the changed copy."""
    plan = store.plan
    size = shape[0] * shape[1]
    pool = store.pool[:, : store.heads_per_page * size].unflatten(1, (store.heads_per_page, *shape))
    numbers = store.first_head + torch.arange(heads, device=pool.device)
    in_page = numbers % store.heads_per_page
    columns = PAGES + store.first_page + numbers // store.heads_per_page
    rows = plan.rows[: plan.host_rows.size].view(plan.host_rows.shape)
    for row, (first, count, has_state) in zip(rows, plan.host_rows[:, :PAGES].tolist(), strict=True):
        state = pool[row[columns], in_page] if has_state else pool.new_zeros(heads, *shape)
        yield slice(first, first + count), state
        pool[row[columns + plan.state_pages], in_page] = state


def _rows_start(tokens: int) -> int:
    """Returns where a plan's rows start. That is a multiple of 16 bytes, or the GPU's kernels would compile again."""
    return HEADER + tokens + tokens % 2
