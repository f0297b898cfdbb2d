"""The native kernels of recurrent layers and gates, against the plain ops."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.ops.registry import Ops, choose_ops
from tests.ops.test_native_ops import cpu, in_both_dtypes  # noqa: F401 (`cpu` runs each test for each kind of CPU)
from tests.support import recurrent_ops
from tests.support.kernels import NATIVE, assert_near

quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", autouse=True)
def all_threads():
    """Small launches would run on one thread."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("omni_backend.ops.native.launch.MIN_SHARED_WORK", 0)
        yield


def assert_equals_plain(run, dtype, *sizes, **options):
    found, wanted = (run(ops, "cpu", dtype, *sizes, **options) for ops in (choose_ops(NATIVE, 64), Ops()))
    for ours, theirs in zip(found, wanted, strict=True):
        assert_near(ours, theirs, dtype)


@in_both_dtypes
@quick
@given(recurrent_ops.steps, st.sampled_from([(1, 16), (3, 48), (2, 512), (2, 5)]), st.sampled_from([2, 4]))
def test_causal_conv(dtype, step, heads, taps):
    assert_equals_plain(recurrent_ops.causal_conv, dtype, step, *heads, taps)


@in_both_dtypes
@quick
@given(recurrent_ops.steps, st.sampled_from([(1, 1, 16, 16), (1, 3, 32, 80), (2, 2, 128, 128), (1, 2, 16, 5)]))
def test_gated_delta_rule(dtype, step, sizes):
    assert_equals_plain(recurrent_ops.gated_delta_rule, dtype, step, *sizes)


@in_both_dtypes
@pytest.mark.parametrize("decay_rate", [1e-4, 16.0])
def test_equal_keys_at_full_strength(dtype, decay_rate):
    assert_equals_plain(recurrent_ops.gated_delta_rule, dtype, [(5, 70)], 1, 1, 16, 16, repeats=decay_rate)


@in_both_dtypes
@pytest.mark.parametrize(("tokens", "heads", "head_dim"), [(1, 1, 16), (37, 3, 128), (5, 2, 5)])
def test_gated_rms_norm(dtype, tokens, heads, head_dim):
    assert_equals_plain(recurrent_ops.gated_rms_norm, dtype, tokens, heads, head_dim)


@in_both_dtypes
@pytest.mark.parametrize("is_shared_expert", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(1, 16), (37, 96), (5, 5)])
def test_sigmoid_gate(dtype, tokens, width, is_shared_expert):
    assert_equals_plain(recurrent_ops.sigmoid_gate, dtype, tokens, width, is_shared_expert)
