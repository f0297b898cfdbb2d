"""Both stages of a real server split over ranks, one of which dies or freezes."""

import signal
import time

import pytest

from tests.support.load import Load
from tests.support.pictures import largest_error
from tests.support.server import Served, eventually
from tests.support.text import words

pytestmark = pytest.mark.timeout(600)
SIZE = {"height": 32, "width": 48, "num_inference_steps": 4}
SPLITS = ["ar.pipeline_parallel_size=2", "diffusion.tensor_parallel_size=2"]


@pytest.fixture(scope="module")
def server(omnigen_folder):
    with Served("--model", omnigen_folder, "--set=dtype=float32", *(f"--set=stages.{s}" for s in SPLITS)) as server:
        yield server
        rank_workers = [child for process in server.processes().values() for child in process.children()]
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in rank_workers))


@pytest.mark.parametrize(
    ("model", "victim", "number"),
    [
        ("image_diffusion", "follower", signal.SIGKILL),
        pytest.param("image_ar", "follower", signal.SIGKILL, marks=pytest.mark.long),
        pytest.param("image_diffusion", "first", signal.SIGKILL, marks=pytest.mark.long),
        pytest.param("image_diffusion", "follower", signal.SIGSTOP, marks=pytest.mark.long),
    ],
)
def test_a_lost_rank_fails_over_like_a_dead_stage(server, stock_omnigen, model, victim, number):
    expected, first = stock_omnigen(words(40), 1, **SIZE)[0], server.processes()[f"{model} worker"]
    (follower,) = first.children()
    with Load(lambda _: server.client.image(words(40), seed=1, **SIZE).images[0], 2) as load:
        eventually(lambda: len(load.outcomes) > 2, 60)
        (first if victim == "first" else follower).send_signal(number)
        hit = time.monotonic()
        eventually(lambda: load.successes_since(hit) > 2, 180)
    assert not load.errors
    assert max(largest_error(outcome.result, expected) for outcome in load.outcomes) <= 2
    assert not any(each.is_running() and each.status() != "zombie" for each in (first, follower))
    server.assert_nothing_leaks(40)
