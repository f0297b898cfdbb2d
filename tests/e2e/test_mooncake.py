"""A real server whose stages hand pages over with Mooncake."""

import time

import pytest

from tests.support.load import Load
from tests.support.local import local, picture
from tests.support.pictures import largest_error
from tests.support.server import Served, eventually

pytestmark = pytest.mark.timeout(900)

PROMPTS = ["a red circle on the left", "a blue square at the top" + ", please" * 20]
CALLERS = 4


def draw(server, number):
    kind = number % len(PROMPTS)
    return server.client.image(PROMPTS[kind], seed=kind, timeout=180).images[0]


@pytest.fixture(scope="module")
def with_nixl():
    with local("image") as pipeline:
        return [picture(pipeline.submit(prompt, seed=seed)) for seed, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module")
def server(with_nixl):
    with Served("--set=dtype=float32", "--set", "kv_transfer_config.kv_connector=mooncake") as server:
        yield server
        processes = list(server.processes().values())
    assert server.process.returncode == 0
    eventually(lambda: not any(process.is_running() and process.status() != "zombie" for process in processes))


def test_the_picture_is_the_same_as_with_nixl(server, with_nixl):
    assert [largest_error(draw(server, number), image) for number, image in enumerate(with_nixl)] == [0, 0]
    server.assert_nothing_leaks()
    assert server.metric("omni_kv_transfer_seconds_count", connector="mooncake") == len(PROMPTS)


@pytest.mark.long
def test_killing_the_producer_under_load_loses_no_request(server, with_nixl):
    with Load(lambda number: draw(server, number), CALLERS) as load:
        eventually(lambda: load.successes_since(0) > CALLERS, 60)
        killed = server.signal("image_ar worker")
        eventually(
            lambda: (new := server.processes().get("image_ar worker")) and new.pid != killed and server.healthy(), 180
        )
        back = time.monotonic()
        eventually(lambda: load.successes_since(back) > 2 * CALLERS, 60)
    assert load.errors == []
    # Rounding, in another batch.
    assert all(largest_error(each.result, with_nixl[each.number % len(PROMPTS)]) <= 1 for each in load.outcomes)
    assert server.metric("omni_stage_restarts_total", stage="ar") == 1
    server.assert_nothing_leaks()


@pytest.mark.long
def test_idle_stages_take_under_two_percent_of_a_core(server):
    draw(server, 0)
    server.assert_nothing_leaks()
    stages = [server.processes()[f"image_{stage}{part}"] for stage in ("ar", "diffusion") for part in ("", " worker")]
    before = sum(sum(stage.cpu_times()[:2]) for stage in stages)
    time.sleep(10)
    share = (sum(sum(stage.cpu_times()[:2]) for stage in stages) - before) / 10
    print(f"{share:.1%} of a core")
    assert share < 0.02
