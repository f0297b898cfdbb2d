"""Tests the experts with a routing that the model has chosen by itself."""

import pytest
import torch
from torch.nn import functional as F

from omni_backend.ops.device import Placement
from omni_backend.ops.experts import Experts, Routing
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import choose_ops


@pytest.mark.parametrize("kernels", ["torch", "native"])
@pytest.mark.parametrize("own", [range(6), range(2, 5)], ids=["all", "some"])
def test_a_given_routing_replaces_the_router(kernels, own):
    torch.manual_seed(0)
    ops = choose_ops(Placement(torch.device("cpu"), torch.float32, threads=1, kernels=kernels), head_dim=16)
    x = torch.randn(9, 32)
    gate_up = torch.randn(6, 32, 32) / 6
    down = torch.randn(6, 32, 16) / 4
    routing = Routing(chosen=torch.rand(9, 6).topk(2).indices, weights=torch.randn(9, 2))
    mixture = Experts(
        router=torch.randn(6, 32),
        own=own,
        gate_up=ops.pack(Matrix(gate_up[own.start : own.stop])),
        down=ops.pack(Matrix(down[own.start : own.stop])),
        top_k=2,
        normalised=True,
        routing=routing,
    )

    wanted = torch.zeros_like(x)
    for token, row in enumerate(x):
        for expert, weight in zip(routing.chosen[token].tolist(), routing.weights[token], strict=True):
            if expert in own:
                gate, up = (gate_up[expert] @ row).chunk(2)
                wanted[token] += weight * (down[expert] @ (F.silu(gate) * up))
    torch.testing.assert_close(ops.experts(x, mixture, F.silu), wanted, atol=1e-4, rtol=1e-4)
