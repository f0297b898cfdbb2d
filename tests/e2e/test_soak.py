"""Many small requests, some of them cancelled. `make soak` runs the long one."""

import asyncio
import random
import time
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path

import numpy as np
import pytest

from omni_client import AsyncClient
from tests.support.pictures import SUBJECTS, judge
from tests.support.server import Served

SMALL_POOLS = ["--set=kv_cache_memory_bytes=64MiB", "--set=max_model_len=64"]  # so that the cache is soon full


async def soak(server, count, cancelled_share):
    """Half are streams; a third of all goes over HTTP."""
    outcomes, numbers = Counter(), iter(range(count))

    async def verdict(client, picture, subject, prompt, options):
        """In two steps the model sometimes misses. It must then miss alike from pages of its own."""
        if judge(picture) == subject:
            return "right"
        again = (await client.image(prompt, cache_salt=str(options["seed"]), **options)).images[0]
        return "missed by the model" if np.abs(np.asarray(picture, int) - np.asarray(again)).mean() < 1 else "wrong"

    async def one(client, number):
        rng = random.Random(number)
        subject = rng.choice(SUBJECTS)
        prompt, options = (
            "a {} {} at the {}".format(*subject),
            {"seed": number, "num_inference_steps": 2, "timeout": 60},
        )
        if number % 2:
            return await verdict(client, (await client.image(prompt, **options)).images[0], subject, prompt, options)
        with suppress(TimeoutError):
            async with aclosing(client.stream("image", prompt, **options)) as events:
                cancel = rng.random() < cancelled_share
                at_once = cancel and rng.random() < 0.5  # the others leave one step before the end
                async with asyncio.timeout(rng.uniform(0, 0.05) if at_once else None):
                    async for event in events:
                        if cancel:
                            break
                        if event.images:
                            picture = event.images[0]
                if not cancel:
                    return await verdict(client, picture, subject, prompt, options)
        return "cancelled"

    async def caller(grpc, http):
        for number in numbers:
            outcome = await one(grpc if number % 3 else http, number)
            outcomes[outcome] += 1

    async with AsyncClient(server.grpc, timeout=90) as grpc, AsyncClient(server.http, timeout=90) as http:
        await asyncio.gather(*(caller(grpc, http) for _ in range(64)))
    return outcomes


def footprint(server):
    """Megabytes of memory, and of Triton's shared memory."""
    processes = server.processes().values()
    regions = [Path("/dev/shm", word) for each in processes for word in each.cmdline() if "shm_region" in word]
    return sum(each.memory_info().rss for each in processes) >> 20, sum(path.stat().st_size for path in regions) >> 20


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("count", "cancelled_share"), [(2000, 1.0), (20_000, 0.25)])
def test_nothing_crashes_hangs_or_grows(count, cancelled_share):
    with Served(*SMALL_POOLS) as server:
        pids = {name: process.pid for name, process in server.processes().items()}
        asyncio.run(soak(server, 1000, cancelled_share))
        before, started = footprint(server), time.monotonic()
        outcomes = asyncio.run(soak(server, count, cancelled_share))
        seconds = time.monotonic() - started
        server.assert_nothing_leaks()
        after = footprint(server)
        print(f"{dict(outcomes)} in {seconds:.0f} s; MB of memory and shared memory: {before} to {after}")
        assert outcomes.total() == count
        assert outcomes["wrong"] == 0
        assert outcomes["missed by the model"] <= 0.01 * count
        assert server.metric("omni_requests_total", outcome="error") == 0
        assert server.metric("omni_requests_total", outcome="aborted") > 0
        assert {name: process.pid for name, process in server.processes().items()} == pids
        assert after[0] - before[0] < 0.05 * before[0]
        assert after[1] - before[1] <= 2
