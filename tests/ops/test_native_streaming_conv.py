"""The native kernel of a codec's convolution, against torch's convolution."""

from unittest.mock import Mock

import pytest
import torch

from omni_backend.ops.native.arguments import FourierConv, StreamingConv
from omni_backend.ops.registry import choose_ops
from tests.ops.test_native_ops import cpu, in_both_dtypes  # noqa: F401 (`cpu` runs each test for each kind of CPU)
from tests.ops.test_native_recurrent import all_threads  # noqa: F401
from tests.support.codec import CONV_SIZES, assert_conv_equals_torchs
from tests.support.kernels import NATIVE

# Each is the sequences and their rows. The last two have several blocks: of sequences, and of rows.
BATCHES = [(1, 1), (3, 13), (41, 30), (2, 1601)]


@in_both_dtypes
@pytest.mark.parametrize("sizes", CONV_SIZES, ids=str)
def test_it_equals_torchs_convolution(dtype, sizes):
    for number, batch in enumerate(BATCHES):
        assert_conv_equals_torchs(choose_ops(NATIVE, 64), "cpu", dtype, sizes, *batch, has_snake=number != 1)


def test_in_float32_with_weights_that_are_packed_in_bfloat16():
    ops = choose_ops(NATIVE, 64)
    assert_conv_equals_torchs(ops, "cpu", torch.float32, CONV_SIZES[1], 3, 70, True, weight_dtype=torch.bfloat16)


@pytest.mark.parametrize(("rows", "kernel"), [(32, StreamingConv), (800, FourierConv)])
def test_only_a_long_chunk_takes_the_fourier_transform(monkeypatch, rows, kernel):
    ops = choose_ops(NATIVE, 64)
    launch = Mock(wraps=ops.native._launch)
    monkeypatch.setattr(ops.native, "_launch", launch)
    assert_conv_equals_torchs(ops, "cpu", torch.float32, CONV_SIZES[1], 1, rows, has_snake=True)
    assert type(launch.call_args_list[0].args[0]) is kernel
