"""The simulated device catches the mistakes that a real one would punish, and accepts the right form of each."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F

from omni_backend.ops.kernels.activation import gated_activation
from tests.simulated_cuda.state import CudaError, record

pytestmark = pytest.mark.simulated


@contextmanager
def caught(message):
    with pytest.raises(CudaError, match=message):
        yield
    assert len(record.faults) == 1
    record.faults.clear()


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        output = function()
    return graph, output


@pytest.fixture
def x():
    return torch.tensor([1.0, 2.0], device="cuda")


def test_a_missing_upload(x):
    assert (x + torch.ones(2).cuda()).tolist() == [2, 3]
    with caught("expected all tensors to be on the same device"):
        x + torch.ones(2)
    with caught("its argument gate_up is on cpu"):
        gated_activation(torch.ones(1, 2), F.silu)


def test_a_missing_wait(x):
    downloaded = x.to("cpu", non_blocking=True)
    assert downloaded.isnan().all()
    torch.cuda.Stream().synchronize()  # another stream's
    assert downloaded.isnan().all()
    torch.cuda.current_stream().record_event().synchronize()
    assert downloaded.tolist() == [1, 2]


@pytest.mark.parametrize(
    "waits",
    [lambda x: x.sum().item(), lambda x: x[x > 1], lambda x: x.cpu(), lambda x: torch.ones(2).cuda()],
    ids=["item", "mask", "download", "upload"],
)
def test_a_sync_during_capture(x, waits):
    record.waits.clear()
    waits(x)
    assert len(record.waits) == 1
    with caught("graph"):
        captured(lambda: waits(x))


def test_a_scalar_frozen_into_a_graph(x):
    number, on_host, on_device = 2, torch.tensor(2.0), torch.tensor(2.0, device="cuda")
    by_number, with_number = captured(lambda: x * number)
    by_host_tensor, _ = captured(lambda: x * on_host)
    by_device_tensor, with_device_tensor = captured(lambda: x * on_device)
    number = 3
    on_host.fill_(3)
    on_device.fill_(3)
    by_number.replay()
    by_device_tensor.replay()
    assert with_number.tolist() == [2, 4]
    assert with_device_tensor.tolist() == [3, 6]
    with caught("a graph froze its value"):
        by_host_tensor.replay()


def test_a_freed_graph_input(x):
    inputs = [x.clone()]
    graph, output = captured(lambda: inputs[0] + 1)
    inputs[0].copy_(x + 10)
    graph.replay()
    assert output.tolist() == [12, 13]
    inputs[0] = x + 20
    with caught("has been freed"):
        graph.replay()


@pytest.mark.parametrize("joined", [True, False])
def test_a_missing_stream_join(x, joined):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    if joined:
        torch.cuda.current_stream().wait_stream(side)
        assert (x * 2).tolist() == [4, 6]
    else:
        with caught("two streams race"):
            x * 2


def test_reused_pinned_memory(x):
    pinned = torch.zeros(2).pin_memory()
    x.copy_(pinned, non_blocking=True)
    torch.cuda.synchronize()
    pinned.fill_(1)
    x.copy_(pinned, non_blocking=True)
    pinned.fill_(2)
    with caught("pinned memory was reused"):
        torch.cuda.synchronize()


def test_a_cpu_generator_on_the_device():
    assert torch.randn(2, device="cuda", generator=torch.Generator("cuda")).is_cuda
    with caught("expected a 'cuda' generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())


def test_a_kernel_that_is_launched_from_a_thread_on_another_device():
    gate_up = torch.ones(1, 2, device="cuda:1")
    with torch.cuda.device(1):
        assert gated_activation(gate_up, F.relu).tolist() == [[1]]
        thread = threading.Thread(target=pytest.raises, args=(CudaError, gated_activation, gate_up, F.relu))
        thread.start()
        thread.join()
    assert "runs on cuda:0, but its argument gate_up is on cuda:1" in record.faults.pop()


def test_a_graphs_output_that_is_kept_over_a_replay_from_the_same_pool(x):
    pool = torch.cuda.graph_pool_handle()
    first, output = captured(lambda: x + 1, pool)
    second, _ = captured(lambda: x + 2, pool)
    first.replay()
    assert output.tolist() == [2, 3]
    second.replay()
    assert output.isnan().all()


def test_a_kernel_variant_is_counted_once():
    gate_up = torch.ones(40, 6, device="cuda")
    for tokens in (1, 16, 17):
        gated_activation(gate_up[:tokens], F.silu)
    assert len(record.compiled) == 1
    gated_activation(gate_up[1:], F.silu)  # which does not start at a multiple of 16 bytes
    assert len(record.compiled) == 2


def test_memory_is_counted_and_runs_out(set_hardware):
    set_hardware(memory_bytes=600 << 20)
    free, _ = torch.cuda.mem_get_info(1)
    taken = torch.empty(free, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device="cuda:1")
    del taken
    assert torch.cuda.mem_get_info(1)[0] == free
