"""The CPU's attention kernel for decoding in a model whose heads share no KV heads."""

import pytest
import torch

from omni_backend.attention.metadata import KVMode
from omni_backend.attention.native_backend import NativeAttention
from omni_backend.ops.device import Placement
from omni_backend.ops.registry import choose_ops
from tests.support.attention import assert_equals_torch

HEAD_DIM = 64


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
@pytest.mark.parametrize("mode", KVMode, ids=str)
@pytest.mark.parametrize(
    ("block_size", "window", "softmax"),
    [(16, None, (None, None, False)), (5, 70, (0.1, 2.0, True)), (40, 21, (0.07, None, False))],
    ids=["plain", "small pages", "large pages"],
)
def test_it_equals_torch_alone_and_beside_a_prompt(dtype, tolerance, mode, block_size, window, softmax):
    placement = Placement(torch.device("cpu"), dtype, threads=2, kernels="native")
    ops = choose_ops(placement, HEAD_DIM)
    decodes = [(context, 1, "causal") for context in (0, 15, 16, 137)]
    # The threads split the heads of a sequence if the number of sequences is odd.
    for seqs in (decodes[-1:], decodes, [*decodes[:2], (3, 20, "causal"), *decodes[2:]]):
        shape = (1, HEAD_DIM, block_size)
        assert_equals_torch(NativeAttention, ops, placement, seqs, mode, window, shape, tolerance, softmax)
