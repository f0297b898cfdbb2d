"""Workers' stores with a real holder."""

import os
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from omni_backend.sharing import connect
from omni_backend.sharing.connect import holder_of
from omni_backend.sharing.origin import deferred, origin_of, origin_of_files, values_of, with_origin
from omni_backend.sharing.protocol import Hello
from omni_backend.sharing.store import WeightStore, shared
from tests.support.server import eventually
from tests.support.sharing import held_segments, run_folder

CPU = torch.device("cpu")
WEIGHT = torch.arange(12.0).view(3, 4)


@pytest.fixture
def run():
    with run_folder() as run:
        yield run


def load(run, model, **makers):
    store = WeightStore(run, Hello(model, 0, "1"), CPU)
    with store.loading():
        values = {origin: shared(origin, CPU, make) for origin, make in makers.items()}
    store.finish_loading()
    return values


def never():
    raise AssertionError("the weight was made again")


def test_a_second_worker_gets_the_value_with_its_dtypes_and_layouts(run):
    convolution = torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last)
    value = {"tensors": [convolution, torch.tensor(3), torch.empty(0, 4), WEIGHT[:, 1]], "size": 7}
    first = load(run, "ar", weight=lambda: value)
    for found in (first["weight"], load(run, "diffusion", weight=never)["weight"]):
        torch.testing.assert_close(found, value, rtol=0, atol=0)
        assert found["tensors"][0].stride() == convolution.stride()
    assert len(held_segments(holder_of(run).pid)) == 1


def test_a_worker_waits_for_one_that_is_making_the_weight_and_takes_over_if_that_fails(run):
    is_making = threading.Event()
    may_fail = threading.Event()

    def fail():
        is_making.set()
        may_fail.wait(10)
        raise ValueError("a broken file")

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(load, run, "ar", weight=fail)
        assert is_making.wait(10)
        second = pool.submit(load, run, "diffusion", weight=lambda: WEIGHT)
        with pytest.raises(TimeoutError):
            second.result(0.3)
        may_fail.set()
        assert second.result(10)["weight"].equal(WEIGHT)
        assert isinstance(first.exception(), ValueError)


def test_what_the_model_has_dropped_is_freed_when_it_has_loaded(run):
    store = WeightStore(run, Hello("ar", 0, "1"), CPU)
    with store.loading():
        view = shared("kept", CPU, lambda: WEIGHT)[1]
        shared("dropped", CPU, lambda: torch.ones(20 << 20, dtype=torch.uint8))
    store.finish_loading()
    assert 0 < sum(held_segments(holder_of(run).pid).values()) <= 2 << 20
    assert view.equal(WEIGHT[1])


def test_a_new_holder_gets_the_weights_of_a_worker_that_serves_and_of_one_that_loads(run):
    serving = load(run, "ar", a=lambda: WEIGHT)
    old = holder_of(run)

    def kill_holder():
        old.signal(signal.SIGKILL)
        eventually(lambda: not old.alive)
        return 3 * WEIGHT

    loading = load(run, "diffusion", b=lambda: 2 * WEIGHT, c=kill_holder)
    assert holder_of(run) != old
    eventually(lambda: len(held_segments(holder_of(run).pid)) == 2)
    found = load(run, "other", a=never, b=never, c=never)
    torch.testing.assert_close(found, serving | loading)
    assert found["c"].equal(3 * WEIGHT)


def test_a_frozen_holder_is_replaced(run, monkeypatch):
    serving = load(run, "ar", weight=lambda: WEIGHT)
    frozen = holder_of(run)
    frozen.signal(signal.SIGSTOP)
    monkeypatch.setattr(connect, "GREETING_SECONDS", 1)
    assert load(run, "diffusion", weight=lambda: WEIGHT)["weight"].equal(serving["weight"])
    assert not frozen.alive


def test_the_holder_has_no_torch_and_only_its_user_can_reach_it(run):
    load(run, "ar")
    holder = psutil.Process(holder_of(run).pid)
    assert not any("torch" in each.path or "numpy" in each.path for each in holder.memory_maps())
    (address,) = {each.laddr for each in holder.net_connections("all")}
    assert os.path.dirname(address) == str(run.path) and stat.S_IMODE(run.path.stat().st_mode) == 0o700


WRITER = """
import sys, torch
from omni_backend.host.rundir import RunDir
from omni_backend.sharing.protocol import Hello
from omni_backend.sharing.store import WeightStore
store = WeightStore(RunDir(int(sys.argv[1])), Hello("ar", 0, "1"), torch.device("cpu"))
weight = store.get("weight", lambda: torch.ones(4))
print("loaded", flush=True)
weight.add_(1)
"""


def test_a_write_faults_and_the_holder_keeps_the_dead_workers_weights_until_its_model_is_unloaded(run):
    instance = run.enter("ar")
    run.enter("other")  # keeps the folder
    writer = subprocess.run([sys.executable, "-c", WRITER, str(os.getpid())], stdout=subprocess.PIPE, timeout=60)
    assert (writer.stdout, writer.returncode) == (b"loaded\n", -signal.SIGSEGV)
    holder = holder_of(run)
    assert len(held_segments(holder.pid)) == 1
    run.leave(instance)
    eventually(lambda: not holder.alive)


def test_a_file_that_is_rewritten_with_its_size_and_time_has_another_origin(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    status = path.stat()
    before = origin_of_files([path])
    assert origin_of_files([path]) == before

    def rewrite():  # again, if the clock has not ticked
        path.write_bytes(b"new")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return origin_of_files([path]) != before

    eventually(rewrite, 1)


def test_each_view_has_its_own_origin_and_a_computed_tensor_has_none():
    square = with_origin(torch.zeros(4, 4), "saved")
    views = [square, square.T, square[:2], square[2:], square[:, :2], square[::2], square.view(torch.int32)]
    assert len({origin_of(view) for view in views} - {None}) == len(views)
    assert origin_of(square + 1) is None
    assert values_of(deferred("saved", WEIGHT.shape, WEIGHT.dtype, lambda: WEIGHT)[1:, -1]).equal(WEIGHT[1:, -1])


def test_a_stage_that_comes_back_without_sharing_has_its_old_weights_freed(run):
    run.enter("ar")
    subprocess.run([sys.executable, "-c", WRITER, str(os.getpid())], stdout=subprocess.DEVNULL, timeout=60)
    holder = holder_of(run)
    assert held_segments(holder.pid)
    connect.decline_sharing(run, "ar", 0)
    eventually(lambda: not held_segments(holder.pid))
