"""Graphs of the native ops."""

import gc

import pytest
import torch

from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import choose_ops
from tests.support.kernels import NATIVE

WIDTH = 64
TOKENS = 40


@pytest.fixture
def ops():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield choose_ops(NATIVE, WIDTH)


@pytest.fixture
def weight(ops):
    return ops.pack(Matrix(torch.randn(WIDTH, WIDTH) / WIDTH**0.5))


def test_one_graph_computes_any_number_of_its_first_rows(ops, weight):
    x = torch.empty(TOKENS, WIDTH)

    def forward(hidden):
        for _ in range(3):
            hidden = ops.add(hidden, ops.gelu_(ops.linear(hidden, weight)))
        return hidden

    graph = ops.native.graph_pool().capture(lambda: forward(x))
    assert graph.is_resizable()
    for tokens in (1, TOKENS, 13):
        x.normal_()
        assert torch.equal(graph.replay_first(tokens), forward(x[:tokens]))


def test_torchs_copies_are_replayed_between_the_kernels_in_memory_that_is_reused(ops, weight):
    x = torch.empty(TOKENS, WIDTH)
    index = torch.tensor([3, 9, 27])

    def forward(layers):
        hidden = x
        for _ in range(layers):
            out = hidden.new_empty(TOKENS, WIDTH)
            torch.add(ops.linear(hidden, weight), hidden, out=out)
            out.index_copy_(0, index, ops.linear(hidden[1:].index_select(0, index), weight))
            heads = out.unflatten(1, (2, -1))
            hidden = ops.joint_attention(heads, heads, heads, [11, TOKENS - 11]).flatten(1)
        return hidden

    pool = ops.native.graph_pool()
    pool.capture(lambda: forward(2))
    blocks = len(pool._blocks)
    graph = pool.capture(lambda: forward(8))
    assert len(pool._blocks) == blocks
    assert not graph.is_resizable()

    del pool
    for length in range(1, 20):  # the graph outlives its pool, and the plans that attention caches
        heads = torch.ones(length, 1, WIDTH)
        ops.joint_attention(heads, heads, heads, [length])
    gc.collect()
    for _ in range(2):
        x.normal_()
        assert torch.equal(graph(), forward(8))


def test_a_graph_whose_kernels_take_other_rows_is_not_resizable(ops, weight):
    x = torch.ones(TOKENS, WIDTH)
    graph = ops.native.graph_pool().capture(lambda: ops.linear(ops.linear(x, weight)[:5], weight))
    assert not graph.is_resizable()


@pytest.mark.parametrize(
    "in_torch",
    [
        torch.sin,
        lambda x: x.T.reshape(TOKENS, WIDTH),
        lambda x: torch.tensor([[1.0] * WIDTH]),
        lambda x: x[0, 0].item(),
    ],
    ids=["computes", "copies in a view", "makes a tensor", "reads a value"],
)
def test_a_function_that_needs_torch_has_no_graph(ops, weight, in_torch):
    x = torch.ones(TOKENS, WIDTH)
    assert ops.native.graph_pool().capture(lambda: ops.linear(in_torch(x), weight)) is None
    assert torch.allclose(ops.linear(x, weight), x @ weight.dequantized(torch.float32).T, atol=1e-5)
