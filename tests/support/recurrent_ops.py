"""Runs the ops of recurrent layers and gates on seeded inputs. Each function returns all that its op writes."""

import numpy as np
import torch
from hypothesis import strategies as st

from omni_backend.ops.recurrent import DeltaRule, StatePlan, StateStore

# A step has, for each sequence, the number of its tokens before the step and in it.
steps = st.lists(st.tuples(st.sampled_from([0, 7]), st.sampled_from([1, 1, 2, 3, 32, 33, 70])), min_size=1, max_size=3)
HEADS_PER_PAGE = 2
FIRST_PAGE = 1
FIRST_HEAD = 3
PADDED_TOKENS = 256


class Inputs:
    def __init__(self, device, dtype):
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *size, dtype=None):
        return torch.randn(size, generator=self.generator).to(self.device, dtype or self.dtype)

    def columns(self, tokens, width):
        """Returns some columns of a wider matrix, as a fused projection gives them. Padding changes no other token."""
        return self.random(PADDED_TOKENS, 2 * width)[:tokens, width:]

    def store(self, step, heads, size, padding):
        """Only the states that the step should read are finite. Each page has some room to spare."""
        contexts, counts = np.array(step).T
        state_pages = FIRST_PAGE + (FIRST_HEAD + heads + 1) // HEADS_PER_PAGE
        pages = np.random.default_rng(0).permutation(len(step) * 2 * state_pages).reshape(len(step), 2, -1)
        pool = torch.full((pages.size, HEADS_PER_PAGE * size + 16), torch.nan)
        read = pages[contexts > 0, 0].ravel()
        pool[read] = torch.randn(len(read), pool.shape[1], generator=self.generator)
        tokens = int(counts.sum()) + padding
        rows, numbers = StatePlan.numbers(counts, contexts, pages, tokens)
        numbers = np.concatenate([numbers, np.ones(padding * rows.shape[1], int)])  # as earlier steps may leave it
        plan = StatePlan.of(rows, torch.from_numpy(numbers).to(self.device), tokens)
        if padding:
            plan = plan._replace(decodes=tokens)
        return tokens, StateStore(pool.to(self.device), plan, FIRST_PAGE, FIRST_HEAD, HEADS_PER_PAGE)


def causal_conv(ops, device, dtype, step, heads, width, taps, padding=0):
    inputs = Inputs(device, dtype)
    tokens, store = inputs.store(step, heads, (taps - 1) * width, padding)
    x = inputs.columns(tokens, heads * width).unflatten(1, (heads, width))
    return ops.causal_conv(x, inputs.random(taps, heads, width, dtype=torch.float32), store), store.pool


def gated_delta_rule(ops, device, dtype, step, key_heads, group, key_dim, value_dim, padding=0, repeats=None):
    """With `repeats`, which is then the rate of decay, all tokens have the same key and replace its value fully."""
    inputs = Inputs(device, dtype)
    heads = key_heads * group
    tokens, store = inputs.store(step, heads, key_dim * value_dim, padding)
    qkv = inputs.random(PADDED_TOKENS, key_heads, 2 * key_dim + group * value_dim)[:tokens]
    b, a = inputs.random(PADDED_TOKENS, 2 * heads)[:tokens].chunk(2, dim=1)
    rates = inputs.random(heads, dtype=torch.float32).square() / 8
    if repeats:
        qkv[:, :, key_dim : 2 * key_dim] = 1
        b.fill_(30)
        a[::2] = 100  # which must not overflow
        rates.fill_(repeats)
    rule = DeltaRule(key_dim, value_dim, rates, inputs.random(heads, dtype=torch.float32))
    return ops.gated_delta_rule(qkv, b, a, rule, store), store.pool


def gated_rms_norm(ops, device, dtype, tokens, heads, head_dim):
    inputs = Inputs(device, dtype)
    x = inputs.random(tokens, heads * head_dim)
    weight = inputs.random(head_dim, dtype=torch.float32)
    return [ops.gated_rms_norm(x, inputs.columns(tokens, heads * head_dim), weight, 1e-2)]


def sigmoid_gate(ops, device, dtype, tokens, width, is_shared_expert):
    inputs = Inputs(device, dtype)
    gate = inputs.random(tokens, 1 if is_shared_expert else width)
    gate[0, 0] = -200  # which must not overflow
    added = inputs.random(tokens, width) if is_shared_expert else None
    return [ops.sigmoid_gate(inputs.random(tokens, width), gate, added)]
