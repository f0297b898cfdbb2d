"""The plain attention backend, the registry, and a batch's plan. tests/cuda has the GPU's backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.attention import registry, torch_backend
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.ops.registry import Ops
from tests.support.attention import assert_equals_torch, batches
from tests.support.kernels import PLAIN, Seqs, assert_near, random_runner, sizes


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(**batches, dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_plain_backend(seqs, mode, window, shape, softmax, dtype):
    tolerance = 1e-5 if dtype is torch.float32 else 0.03
    placement = replace(PLAIN, dtype=dtype)
    assert_equals_torch(TorchAttention, Ops(), placement, seqs, mode, window, shape, tolerance, softmax)


def test_the_plain_backend_takes_a_long_prompt_with_sinks_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(torch_backend, "MAX_SCORES", 5000)
    seqs = [(20, 101, "text around an image")]
    assert_equals_torch(TorchAttention, Ops(), PLAIN, seqs, KVMode.STORED, 30, (3, 16, 16), 1e-5, (0.1, 2.0, True))


class Counting(TorchAttention):
    calls = 0

    def __call__(self, *arguments):
        Counting.calls += 1
        return super().__call__(*arguments)


def test_a_new_backend_is_one_line_in_the_registry(monkeypatch):
    shape = sizes(2, 32, 32, 2, 1, 16)
    expected = Seqs(random_runner(shape, PLAIN), 1, 16).step([5])
    entry = registry.BackendEntry(f"{__name__}:Counting", can_run=lambda placement: True)
    monkeypatch.setitem(registry.BACKENDS, "counting", entry)
    assert_near(Seqs(random_runner(shape, PLAIN), 1, 16).step([5]), expected)
    assert Counting.calls == 2


@pytest.mark.parametrize("mode", KVMode)
def test_a_plan_survives_as_bytes(mode):
    segments = [
        SeqMetadata([3, 1], 17, np.array([18, 19]), 1, "b", np.array([True, False])),
        SeqMetadata([], 0, np.array([1])),
    ]
    for plan in (AttentionMetadata.of(mode, segments), AttentionMetadata.of(mode, segments[1:])):
        np.testing.assert_equal(vars(AttentionMetadata.from_bytes(plan.to_bytes())), vars(plan))
