"""The GPU's attention: the paged backend, the split of a decode's keys, and joint attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.attention.triton_backend import TritonAttention
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.ops.joint_attention import cudnn_joint_attention, joint_attention
from omni_backend.ops.kernels.decode_attention import max_splits, plan_splits
from omni_backend.ops.registry import Ops, choose_ops
from tests.support.attention import assert_equals_torch, batches
from tests.support.kernels import DEVICE, DTYPES, FAST, TOLERANCE, assert_near


@pytest.mark.parametrize("ops", [choose_ops, lambda *_: Ops()], ids=["with a dense kernel", "without"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(**batches, dtype=st.sampled_from(DTYPES))
def test_the_triton_backend(ops, seqs, mode, window, shape, softmax, dtype):
    placement = replace(FAST, dtype=dtype)
    chosen = ops(placement, shape[1])
    assert_equals_torch(TritonAttention, chosen, placement, seqs, mode, window, shape, TOLERANCE[dtype], softmax)


@pytest.mark.parametrize(
    "segment",
    [
        SeqMetadata([9], 0, np.array([1])),
        SeqMetadata([-1], 0, np.array([1])),
        SeqMetadata([0], 16, np.array([17])),
        SeqMetadata([0], 3, np.array([5])),
    ],
)
def test_the_kernels_are_never_given_a_step_that_reaches_outside_its_pages(segment):
    attention = TritonAttention(KVCache(Layout((0,), 1, 16, 16, "float32"), 9, FAST), Ops())
    with pytest.raises(ValueError, match="outside its pages"):
        attention.plan(AttentionMetadata.of(KVMode.STORED, [segment]))


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("softmax", [(None, None, False), (0.1, 2.0, True)], ids=["plain", "capped, with sinks"])
def test_decodes_whose_keys_are_split_unevenly(window, softmax):
    seqs = [(3, 1, "causal"), (1000, 1, "causal"), (64, 1, "causal"), (290, 1, "causal")]
    assert_equals_torch(TritonAttention, Ops(), FAST, seqs, KVMode.STORED, window, (3, 16, 16), 2e-5, softmax)


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_one_long_decode_among_63_gets_programs_in_proportion_to_its_keys(set_hardware, in_a_graph):
    set_hardware(multiprocessors=132)
    lengths = [32_000, *[1000] * 63]
    segments = [SeqMetadata([0] * pages_for(length, 16), length - 1, np.array([length])) for length in lengths]
    plan = AttentionMetadata.of(KVMode.STORED, segments)
    attention = TritonAttention(KVCache(Layout((0,), 8, 128, 16, "float32"), 1, FAST), Ops())
    if in_a_graph:
        assert attention.plan_static(plan, 64, torch.zeros(10_000, dtype=torch.int64, device=DEVICE))
    else:
        attention.plan(plan)
    splits = {token: count for token, count, _, _ in attention._splits.tolist() if count}
    assert max(length / splits[token] for token, length in enumerate(lengths)) <= 1500
    assert splits[1] == 1


@given(st.lists(st.integers(1, 200_000), max_size=80), st.integers(1, 600))
def test_the_splits_of_any_decodes_fit_a_graphs_table(lengths, target):
    tokens = np.arange(len(lengths))
    table = plan_splits(tokens, tokens, np.array(lengths, np.int64), target)
    assert len(table) <= max_splits(len(lengths), target)
    for token in tokens:
        lines = table[table[:, 0] == token]
        assert lines[:, 3].tolist() == list(range(lines[0, 1]))


@pytest.mark.parametrize("lengths", [[5], [512], [513, 37, 1100]], ids=str)
def test_joint_attention_in_cudnn_equals_the_plain_form(lengths):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN's attention is used from compute capability 9.0")
    qkv = torch.randn(3, sum(lengths), 2, 32, generator=torch.Generator().manual_seed(0)).half()
    qkv[1, -1] *= 8  # so that the last key takes most of some queries' weight
    found = cudnn_joint_attention(*qkv.to(DEVICE), lengths)
    assert_near(found, joint_attention(*qkv.float(), lengths), torch.float16)
