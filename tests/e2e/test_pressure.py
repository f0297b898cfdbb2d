"""A real server with too few pages, too many callers, or callers that keep cancelling."""

import asyncio
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from omni_client import AsyncClient, Client, OmniError
from tests.support.pictures import largest_error
from tests.support.server import Served
from tests.support.text import Reference, save_random_model, tokens_in, words

LONG = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


def settings(*pairs):
    return [f"--set={pair}" for pair in ("dtype=float32", *pairs)]


@pytest.mark.long
def test_with_pools_for_two_pictures_64_at_once_all_come_out_right(omnigen_folder, stock_omnigen):
    page, size = 2 * 2 * 16 * 64 * 4, {"height": 32, "width": 32, "num_inference_steps": 3}
    pools = settings(f"kv_cache_memory_bytes={2 * 2 * 7 * page}", "max_model_len=112", "max_rows_per_request=2")
    prompts = [f"{number} {words(90)}" for number in range(64)]  # seven pages in each of two rows
    with Served("--model", omnigen_folder, *pools) as server, ThreadPoolExecutor(64) as pool:
        pictures = list(pool.map(lambda prompt: server.client.image(prompt, seed=1, **size).images[0], prompts))
        server.assert_nothing_leaks()
        assert server.metric("omni_kv_pages", stage="diffusion") == 28
    for prompt, picture in zip(prompts, pictures, strict=True):
        assert largest_error(picture, stock_omnigen(prompt, seed=1, **size)[0]) <= 2


@pytest.mark.long
@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_with_pools_for_two_texts_64_at_once_all_come_out_right(small_model, kind):
    pools = settings(f"kv_cache_memory_bytes={2 * 4 * 8192}", "max_model_len=64")
    prompts, reference = [f"{number} {words(number % 20)}" for number in range(64)], Reference(small_model)
    with Served(kind, "--model", small_model, *pools, name="text") as server, ThreadPoolExecutor(64) as pool:
        results = list(pool.map(lambda p: server.client.text(p, max_tokens=40, temperature=0, logprobs=0), prompts))
        server.assert_nothing_leaks()
        assert server.metric("omni_preemptions_total") > 0
    assert [tokens_in(result.logprobs[0]) for result in results] == [reference.greedy(p, 40) for p in prompts]


@pytest.mark.parametrize("count", [1000, pytest.param(5000, marks=LONG)])
def test_grpc_cancels_at_random_moments_crash_nothing(small_model, count):
    async def cancel_all(server):
        outcomes, numbers, durations = Counter(), iter(range(count)), [0.1]

        async def one(client, number):
            rng, options = random.Random(number), {"max_tokens": 6, "ignore_eos": True}
            if number % 4 == 0:  # a unary call, about when it would end
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.uniform(0, 1.2) * statistics.median(durations[-20:])):
                        await client.text("Once", **options)
                return
            started, events = time.monotonic(), client.stream("text", "Once", **options)
            for _ in range(rng.choice((1, 2, 3, 4, 5, 5, 5, 5))):  # at 5, the last token is on its way
                await anext(events, None)  # or here already, where a response had several
            durations.append(time.monotonic() - started)
            await asyncio.sleep(rng.choice((0, rng.uniform(0, durations[-1] / 2))))
            await events.aclose()

        async def caller(client):
            for number in numbers:
                try:
                    await one(client, number)
                except OmniError as error:
                    outcomes[str(error)] += 1

        async with AsyncClient(server.grpc, timeout=60) as client:
            await asyncio.gather(*(caller(client) for _ in range(16)))
        return outcomes

    with Served("text", "--model", small_model, name="text") as server:
        pids = {name: process.pid for name, process in server.processes().items()}
        errors = asyncio.run(cancel_all(server))
        server.assert_nothing_leaks()
        ends = {outcome: server.metric("omni_requests_total", outcome=outcome) for outcome in ("aborted", "completed")}
        print(ends)
        assert not errors
        assert min(ends.values()) > count / 50, "the cancels did not fall on both sides of the end"
        assert {name: process.pid for name, process in server.processes().items()} == pids


@pytest.mark.long
def test_beyond_its_queue_the_server_refuses_and_serves_the_rest():
    with (
        Served(*settings("max_num_seqs=2", "max_queue_size=2")) as server,
        Client(server.grpc, retry=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        stream = server.client.stream("image", "a square", num_inference_steps=200, n=4)
        next(stream)
        with pytest.raises(OmniError, match="the queue is full") as error:
            next(client.stream("image", "a circle"))
        assert error.value.code == "UNAVAILABLE"
        # The other public model has a door of its own, so here it is the stage that refuses.
        assert "the queue is full" in str(pool.submit(client.image, "a circle").exception(30))
        assert len(list(stream)[-1].images) == 4
        server.assert_nothing_leaks()
        assert server.metric("omni_requests_total", outcome="overloaded") == 2
