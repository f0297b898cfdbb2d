"""The kernels of recurrent layers and gates equal their plain ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.ops.registry import Ops, choose_ops
from tests.support import recurrent_ops
from tests.support.kernels import DEVICE, DTYPES, FAST, assert_near

quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
dtypes = st.sampled_from(DTYPES)


def assert_equals_plain(run, dtype, *sizes, **options):
    for ours, theirs in zip(
        *(run(ops, DEVICE, dtype, *sizes, **options) for ops in (choose_ops(FAST, 64), Ops())), strict=True
    ):
        assert_near(ours, theirs, dtype)


@quick
@given(recurrent_ops.steps, st.sampled_from([(1, 8), (3, 40), (2, 512)]), st.sampled_from([2, 4]), dtypes)
def test_causal_conv(step, heads, taps, dtype):
    assert_equals_plain(recurrent_ops.causal_conv, dtype, step, *heads, taps)


@quick
@given(recurrent_ops.steps, st.sampled_from([(1, 1, 8, 8), (2, 2, 24, 40), (1, 3, 16, 16), (1, 1, 128, 64)]), dtypes)
def test_gated_delta_rule(step, sizes, dtype):
    assert_equals_plain(recurrent_ops.gated_delta_rule, dtype, step, *sizes)


@pytest.mark.parametrize("decay_rate", [1e-4, 16.0])
def test_a_chunk_of_equal_keys_at_full_strength_loses_no_precision(decay_rate):
    step = [(5, 70)]
    assert_equals_plain(recurrent_ops.gated_delta_rule, torch.float32, step, 1, 1, 16, 16, repeats=decay_rate)


@quick
@given(st.integers(1, 70), st.sampled_from([(1, 8), (3, 24), (4, 128)]), dtypes)
def test_gated_rms_norm(tokens, heads, dtype):
    assert_equals_plain(recurrent_ops.gated_rms_norm, dtype, tokens, *heads)


@quick
@given(st.integers(1, 70), st.sampled_from([8, 96, 1536]), st.booleans(), dtypes)
def test_sigmoid_gate(tokens, width, is_shared_expert, dtype):
    assert_equals_plain(recurrent_ops.sigmoid_gate, dtype, tokens, width, is_shared_expert)


def test_a_graphs_padding_writes_no_state():
    step = [(3, 1), (0, 1)]
    fast = choose_ops(FAST, 64)
    for run, sizes in [(recurrent_ops.causal_conv, (2, 8, 4)), (recurrent_ops.gated_delta_rule, (1, 2, 8, 8))]:
        _, pool = run(fast, DEVICE, torch.float32, step, *sizes, padding=2)
        _, unpadded = run(fast, DEVICE, torch.float32, step, *sizes)
        torch.testing.assert_close(pool, unpadded, equal_nan=True, atol=0, rtol=0)
