"""One copy of the weights in a real server, through a changed checkpoint, kills, a reload and an unload."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from omni_backend.bench.reference import StockOmniGen, save_random_omnigen
from omni_backend.host.rundir import RunDir
from omni_backend.host.worker_lock import WorkerLock, asking_to_stop
from tests.support.load import Load
from tests.support.pictures import largest_error
from tests.support.recovery import EXPLICIT, LONG, is_running, post, reload
from tests.support.server import Served, eventually, omni
from tests.support.sharing import held_segments, megabytes_read, server_holder

SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "seed": 1}
MOST_COPIES = 1.15


def draw(server, _=None):
    return server.client.image("a cat", timeout=120, **SMALL).images[0]


def proportional_bytes(server, folder):
    """The PSS of the workers and the holder: private memory, shared memory, and any mapping of the checkpoint.

    It leaves out the libraries' code, whose share depends on which other processes the machine runs.
    """
    workers = [process for name, process in server.processes().items() if name.endswith(" worker")]
    total = 0
    for process in [*workers, server_holder(server)]:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
        total += sum(each.pss for each in process.memory_maps() if each.path.startswith(str(folder)))
    return total


def weights_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("width", "layers", "replicas"),
    [(512, 16, 1), pytest.param(1024, 20, 1, marks=LONG), pytest.param(1024, 20, 2, marks=LONG)],
    ids=["240MB", "1GB", "1GB-two-replicas"],
)
def test_omnigen_takes_one_copy_which_outlasts_workers_and_holders(width, layers, replicas, tmp_path, small_vocabulary):
    folder = tmp_path / "omnigen"
    repository = tmp_path / "repository"
    save_random_omnigen(folder, width=32, layers=1, heads=2, vocabulary=small_vocabulary)
    settings = ["dtype=float32", "kv_cache_memory_bytes=128MiB", "max_model_len=128", f"num_replicas={replicas}"]
    done = omni("export", "--model", folder, *(f"--set={each}" for each in settings), "--output", repository)
    assert done.returncode == 0, done.stderr
    stages = sorted(path.name for path in repository.iterdir() if re.match("image_(ar|diffusion)", path.name))
    is_large = width > 512
    with Served("--model-repository", repository, *EXPLICIT, plain=True) as server:
        run = RunDir(server.processes()["tritonserver"].pid)
        # With a checkpoint of a few MB, the workers take what the interpreters and the libraries take.
        without_weights = proportional_bytes(server, folder) - weights_bytes(folder)
        old_segments = held_segments(server_holder(server).pid)

        # Another checkpoint under the same path gets its own weights, and the old ones are freed.
        shutil.rmtree(folder)
        save_random_omnigen(folder, width, layers, heads=width // 64, vocabulary=small_vocabulary)
        for stage in stages:
            reload(server, repository, stage)
        holder = server_holder(server)
        eventually(lambda: not held_segments(holder.pid).keys() & old_segments.keys())

        def assert_one_copy():
            copies = (proportional_bytes(server, folder) - without_weights) / weights_bytes(folder)
            print(f"{len(stages)} workers take {copies:.3f} copies of {weights_bytes(folder) / 1e6:.0f} MB")
            assert 0.85 < copies <= MOST_COPIES

        assert_one_copy()
        expected = draw(server)
        assert largest_error(expected, StockOmniGen(folder)("a cat", **SMALL)[0]) <= 2
        if is_large:  # beside less, the pages and activations that a request has touched would count for too much
            assert_one_copy()
        segments = held_segments(holder.pid)

        # The workers give their weights to a new holder, and a killed worker finds them there.
        starts = len(megabytes_read(server))
        with Load(lambda _: draw(server), 2) as load:
            holder.kill()
            eventually(lambda: (new := server_holder(server)) != holder and held_segments(new.pid) == segments)
            assert server.metric("omni_stage_restarts_total") == 0
            # Another stage is stopped meanwhile, as when a GPU needs a part of its pool for new weights.
            with asking_to_stop(run, ["image_ar"]):
                assert WorkerLock(run, "image_ar").wait_until_free(90)
                server.signal("image_diffusion worker")
            eventually(lambda: len(megabytes_read(server)) == starts + 2 and server.healthy(), 120)
            answered = len(load.outcomes)
            eventually(lambda: len(load.outcomes) > answered + 2, 120)
        assert load.errors == []
        assert all(largest_error(outcome.result, expected) <= 1 for outcome in load.outcomes)
        assert megabytes_read(server)[starts:] == [0, 0]

        holder = server_holder(server)
        assert held_segments(holder.pid) == segments
        if is_large:
            reload(server, repository, "image_ar")
            assert megabytes_read(server)[starts:] == [0, 0, 0]
            for model in ("image", "image_stream", *stages):
                post(server, f"repository/models/{model}/unload", {})
        else:
            server.signal("tritonserver", signal.SIGKILL)
        eventually(lambda: not is_running(holder), 30)
    eventually(lambda: not run.path.exists())  # which has the holder's socket
