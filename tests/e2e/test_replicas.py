"""Replicas of a real server come and go under load."""

import time
from contextlib import contextmanager

import pytest

from tests.support.load import Load
from tests.support.pictures import largest_error
from tests.support.server import Served, eventually, omni

PROMPT = "a green triangle at the top"


@contextmanager
def two_replicas():
    with Served("--set=dtype=float32", "--set=stages.diffusion.num_replicas=2") as server:
        server.picture = server.client.image(PROMPT, seed=1).images[0]
        yield server


@pytest.fixture(scope="module")
def server():
    with two_replicas() as server:
        yield server


@pytest.fixture
def own_server():
    with two_replicas() as server:
        yield server


def replicas(server, *arguments):
    done = omni("replicas", *arguments, "--http-port", server.addresses.http)
    return (done.stdout + done.stderr).splitlines()


def load_on(server):
    return Load(lambda _: time.sleep(0.1) or server.client.image(PROMPT, seed=1).images[0], 3)


def steps(server, stage, replica):
    return server.metric("omni_batch_size_count", stage=stage, replica=replica)


def assert_none_lost(server, load):
    assert not load.errors
    assert max(largest_error(outcome.result, server.picture) for outcome in load.outcomes) <= 2
    server.assert_nothing_leaks()


def test_a_replica_is_drained_and_another_added_and_one_killed_and_no_request_is_lost(server):
    with load_on(server) as load:
        eventually(lambda: len(load.outcomes) > 6)
        assert steps(server, "diffusion", 0) and steps(server, "diffusion", 1)
        assert replicas(server, "drain", "diffusion", 0) == ["diffusion 0 drained"]
        eventually(lambda: "image_diffusion" not in server.processes())
        assert "is the last of diffusion" in replicas(server, "drain", "diffusion", 1)[0]
        assert replicas(server, "add", "ar") == ["ar 1 up"]
        assert replicas(server, "list") == ["ar 0 up", "ar 1 up", "diffusion 1 up"]
        server.signal("image_ar worker")
        killed = time.monotonic()
        eventually(lambda: load.successes_since(killed) > 3)
        assert server.healthy() and steps(server, "ar", 1)
    eventually(lambda: "ar 0 up" in replicas(server, "list"), 120)  # until then, its gauges stand as it left them
    assert_none_lost(server, load)


def test_what_cannot_be_done_is_refused(server):
    assert "and no 7" in replicas(server, "drain", "diffusion", 7)[0]
    assert "did you mean diffusion?" in replicas(server, "add", "difusion")[0]
    assert "has no pipeline '../x'" in replicas(server, "list", "--pipeline", "../x")[0]
    assert "runs no server on port 1 " in omni("replicas", "list", "--http-port", 1).stderr


@pytest.mark.long
def test_an_added_replica_is_restarted_like_any_other_and_outlives_a_restart_of_triton(own_server):
    server = own_server
    assert replicas(server, "drain", "diffusion", 0) == ["diffusion 0 drained"]
    assert replicas(server, "add", "diffusion") == ["diffusion 0 up"]
    number = replicas(server, "add", "diffusion")[0].split()[1]
    before = eventually(lambda: (found := replicas(server, "list")) and "down" not in str(found) and found, 120)
    with load_on(server) as load:
        server.signal(f"image_diffusion_{number} worker")
        eventually(lambda: server.metric("omni_stage_restarts_total", stage="diffusion", replica=number), 60)
        eventually(lambda: replicas(server, "list") == before, 120)
    assert_none_lost(server, load)
    killed = server.signal("tritonserver")
    eventually(lambda: (new := server.processes().get("tritonserver")) and new.pid != killed and server.healthy(), 240)
    eventually(lambda: replicas(server, "list") == before, 120)
