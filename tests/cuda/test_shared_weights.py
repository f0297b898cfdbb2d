"""Weights in a GPU's shared memory. On a real GPU, this is the part `sharing` of `make gpu`."""

import os
import signal
import subprocess
import sys

import msgspec
import pytest
import torch

from omni_backend.host.rundir import RunDir
from omni_backend.models.registry import open_pipeline
from omni_backend.sharing.connect import holder_of
from omni_backend.sharing.memory import SEGMENT_BYTES
from omni_backend.sharing.protocol import Hello
from omni_backend.sharing.store import WeightStore
from omni_backend.worker.build import build_stage
from omni_backend.worker.estimate import plan_pipelines, without_sharing
from omni_backend.worker.footprint import PROCESS_BYTES
from omni_backend.worker.memory_plan import MARGIN_BYTES, MAX_UTILIZATION, MemoryBudget, MemoryPlan, total_bytes
from tests.cuda.conftest import SIMULATED
from tests.simulated_cuda.state import FAULT_PREFIX
from tests.support.load import Load
from tests.support.recovery import EXPLICIT, export_with_neighbour, post
from tests.support.server import Served, eventually
from tests.support.sharing import megabytes_read, run_folder, server_holder
from tests.support.text import Reference, save_random_model, words

GPU = torch.device("cuda", 0)
VALUES = 16 << 20
# It makes a weight, and then tries to change it.
MAKER = f"""
import os, sys, torch
from omni_backend.host.rundir import RunDir
from omni_backend.sharing.protocol import Hello
from omni_backend.sharing.store import WeightStore
store = WeightStore(RunDir(int(sys.argv[1])), Hello("ar", 0, "1"), torch.device("cuda", 0))
weight = store.get("weight", lambda: torch.arange({VALUES}, dtype=torch.int32, device="cuda:0"))
print(weight[-1].item(), flush=True)
weight.zero_()
torch.cuda.synchronize()
print("written", flush=True)
"""


def free_bytes():
    return torch.cuda.mem_get_info(GPU)[0]


def test_a_weight_cannot_be_written_and_outlasts_the_process_that_made_it():
    with run_folder() as run:
        run.enter("ar")
        maker = subprocess.run([sys.executable, "-c", MAKER, str(os.getpid())], stdout=subprocess.PIPE, timeout=120)
        assert maker.returncode != 0 and maker.stdout.split() == [b"%d" % (VALUES - 1)]
        allocated = torch.cuda.memory_allocated(GPU)
        store = WeightStore(run, Hello("ar", 0, "1"), GPU)
        weight = store.get("weight", lambda: pytest.fail("the weight has gone"))
        assert weight.device == GPU and torch.cuda.memory_allocated(GPU) <= allocated
        assert weight.cpu().equal(torch.arange(VALUES, dtype=torch.int32))

        # Once nobody uses it, the GPU has its memory back.
        del weight
        before = free_bytes()
        store.finish_loading()
        eventually(lambda: free_bytes() >= before + 4 * VALUES)
        assert holder_of(run).alive


@pytest.mark.simulated
def test_the_measured_pools_get_the_memory_that_sharing_saves(tmp_path, vocabulary, set_hardware):
    set_hardware(gpus=1, memory_bytes=3 << 30)
    model = save_random_model(tmp_path, "llama", vocabulary, hidden_size=512, intermediate_size=4096)
    settings = ["dtype=float32", "kernels=torch", "num_replicas=2", "max_num_seqs=2", "max_num_batched_tokens=16"]
    pipeline = open_pipeline("text", str(model), settings)

    shared_plan = plan_pipelines([pipeline])
    private_plan = plan_pipelines([without_sharing(pipeline)])

    def pool_bytes(plan, replica, server_pid):
        parts = build_stage(pipeline, "ar", replica, plan[pipeline.stage_model("ar", replica)], server_pid)
        return parts.pages * parts.identity.layout.page_bytes

    private = pool_bytes(private_plan, 0, None)
    with run_folder():
        first, second = (pool_bytes(shared_plan, replica, os.getpid()) for replica in range(2))
    gained = second - private
    assert second - SEGMENT_BYTES < first < second  # the first has allocated a segment, and has not filled it
    # The two replicas' pools divide one copy between them.
    assert gained == pytest.approx((model / "model.safetensors").stat().st_size / 2, rel=0.1)


@pytest.mark.long
def test_two_stages_share_and_a_killed_worker_and_a_killed_holder_lose_nothing(tmp_path, vocabulary):
    sizes = {} if SIMULATED else {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    model = save_random_model(tmp_path, "llama", vocabulary, initializer_range=0.05, **sizes)
    size = (model / "model.safetensors").stat().st_size
    expected = Reference(model).text(words(20), 2)
    settings = ["devices=0", "dtype=float32", "kv_cache_memory_bytes=64MiB", "max_model_len=64", "max_num_seqs=2"]
    flags = [f"--set={setting}" for setting in (*settings, "max_num_batched_tokens=64")]
    with Served("text-split", "--model", model, *flags, name="text") as server:

        def ask(number):
            return server.client.text(words(20), max_tokens=2, temperature=0, timeout=300).text

        assert ask(0) == expected
        assert sum(megabytes_read(server)) == pytest.approx(size / 1e6, rel=0.01, abs=0.11)
        free = free_bytes()
        with Load(ask, 1) as load:
            holder = server_holder(server)
            holder.send_signal(signal.SIGKILL)
            eventually(lambda: (new := server_holder(server)) != holder and new.num_threads() == 3, 30)
            server.signal("text_decode worker")
            eventually(lambda: len(megabytes_read(server)) == 3 and server.healthy(), 240)
            answered = len(load.outcomes)
            eventually(lambda: len(load.outcomes) > answered, 240)
        assert load.errors == [] and {outcome.result for outcome in load.outcomes} == {expected}
        assert megabytes_read(server)[2] == 0
        print(f"{size >> 20} MiB of weights; {free_bytes() >> 20} MiB free after the kills, {free >> 20} before")
        assert free_bytes() > free - size / 4
        assert FAULT_PREFIX not in server.log


@pytest.mark.long
@pytest.mark.simulated
def test_a_new_checkpoint_rolls_out_on_a_gpu_that_just_fits_two_copies(tmp_path, vocabulary, set_hardware):
    sizes = {"hidden_size": 1024, "intermediate_size": 16384, "num_hidden_layers": 3}
    old = save_random_model(tmp_path / "old", "llama", vocabulary, initializer_range=0.05, **sizes)
    new = save_random_model(tmp_path / "new", "llama", vocabulary, initializer_range=0.1, **sizes)
    settings = ["devices=0", "dtype=float32", "kernels=torch", "max_model_len=64", "max_num_seqs=2"]
    settings.append("max_num_batched_tokens=64")
    private = plan_pipelines([without_sharing(open_pipeline("text-split", str(old), settings))])
    least = sum(rank.budget - rank.spare_pool for (rank,) in private.values())
    spare = (old / "model.safetensors").stat().st_size * 3 // 4
    total = least + spare + MARGIN_BYTES + PROCESS_BYTES
    set_hardware(gpus=1, memory_bytes=total)
    flags = [f"--set={setting}" for setting in settings]
    repository = export_with_neighbour(tmp_path / "models", "text-split", "--model", old, *flags)
    with Served("--model-repository", repository, *EXPLICIT, plain=True, name="text") as server:
        # The simulated device does not see other processes' memory, so a budget stands for the rest of the GPU.
        run = RunDir(server.processes()["tritonserver"].pid)
        plan = msgspec.json.decode(run.marks("memory-plan.json")[0], type=MemoryPlan)
        rest = int(MAX_UTILIZATION * total) - total_bytes([rank for (rank,) in plan.values()])
        run.put("memory-plan.json", msgspec.json.encode(plan | {"other": (MemoryBudget(0, rest, 0, 0),)}))
        file = repository / "text" / "pipeline.yaml"
        file.write_text(file.read_text().replace(str(old), str(new)))
        post(server, "repository/models/text/load", {})
        assert "restarting text_decode with smaller KV caches" in server.log
        answer = server.client.text(words(20), max_tokens=2, temperature=0, timeout=120)
        assert answer.text == Reference(new).text(words(20), 2)
        assert FAULT_PREFIX not in server.log
