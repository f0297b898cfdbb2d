"""Compares a server's throughput at ten times its capacity with its throughput when it is kept just full."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

from omni_backend.bench.contest import OURS, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.bench.work import image_parameters, omnigen, prompts, text_parameters
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import Reason
from omni_client import AsyncClient, OmniError

OVERLOAD = 10  # the arrival rate, as a multiple of the server's capacity
TIMEOUT_SECONDS = 600  # for a round
_prompt_numbers = count(1)


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # the kind of pipeline
    model: object
    send: Callable[[AsyncClient, str], Awaitable[Any]]
    prompt_tokens: int
    requests: int  # how many are served in a round


def run(options: Options) -> Iterator[Figure]:
    if "image" in options.parts:
        send = partial(AsyncClient.image, **image_parameters(options.size, options.steps))
        with omnigen(options) as folder:
            workload = Workload("OmniGen", "image", folder, send, prompt_tokens=20, requests=2 * options.clients)
            yield _figure(workload, options)
    if "text" in options.parts:
        send = partial(AsyncClient.text, **text_parameters(options.tokens))
        workload = Workload("text", "text", DEFAULT_MODEL, send, options.tokens, requests=3 * options.clients)
        yield _figure(workload, options)
    if "sketch" in options.parts:
        send = partial(AsyncClient.image)
        workload = Workload("sketch", "image", DEFAULT_MODEL, send, prompt_tokens=8, requests=16 * options.clients)
        yield _figure(workload, options)


async def _round(url: str, workload: Workload, clients: int, rate: float | None) -> Timed:
    """Runs until the workload's requests are served. The output is how long each refused request waited.

    Requests arrive at `rate`. Without one, as many callers as the server has room for each ask again at once.
    """
    refusal_seconds: list[float] = []
    outcomes: asyncio.Queue[OmniError | None] = asyncio.Queue()  # None for a request that was served
    tasks: set[asyncio.Task[None]] = set()

    def start(coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    async def call(client: AsyncClient, repeat: bool) -> None:
        prompt = prompts(next(_prompt_numbers), [workload.prompt_tokens])[0]
        sent = time.perf_counter()
        try:
            await workload.send(client, prompt)
            outcomes.put_nowait(None)
        except OmniError as error:
            if error.reason != Reason.QUEUE_FULL.value:
                outcomes.put_nowait(error)
            refusal_seconds.append(time.perf_counter() - sent)
        if repeat:
            start(call(client, repeat=True))

    async def arrive(client: AsyncClient, started: float, rate: float) -> None:
        for number in count():
            await asyncio.sleep(started + number / rate - time.perf_counter())
            start(call(client, repeat=False))

    async with AsyncClient(url, retry=False) as client, asyncio.timeout(TIMEOUT_SECONDS):
        await asyncio.sleep(1)  # for the server to finish the last round's cancels
        await workload.send(client, "a")
        started = time.perf_counter()
        for _ in range(2 * clients):
            start(call(client, repeat=rate is None))
        if rate:
            start(arrive(client, started, rate))
        for _ in range(workload.requests):
            error = await outcomes.get()
            if error:
                raise error
        seconds = time.perf_counter() - started
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return Timed(seconds, refusal_seconds)


def _describe_refusals(ours: list[list[float]], theirs: list[list[float]]) -> str:
    waits = list(chain(*ours))
    if not waits:
        raise Disagreement("nothing was refused")
    median_ms = 1000 * statistics.median(waits)
    return f"{len(waits)} refused; half within {median_ms:.0f} ms, all within {1000 * max(waits):.0f}"


def _figure(workload: Workload, options: Options) -> Figure:
    settings = [f"max_num_seqs={options.clients}", f"max_queue_size={options.clients}"]
    with serving(workload.kind, workload.model, options, *settings) as ours:

        def run_round(rate: float | None, number: int) -> Timed:
            if number == 0:  # measuring the capacity has warmed the server up
                return Timed(1)
            return asyncio.run(_round(ours.server.addresses.url("grpc"), workload, options.clients, rate))

        capacity = workload.requests / run_round(None, 1).seconds
        rate = OVERLOAD * capacity
        return contest(
            suite="overload",
            work=f"{workload.name}, {rate:.0f} arrivals a second",
            unit="requests/s",
            amount=workload.requests,
            runners={OURS: partial(run_round, rate), "kept full": partial(run_round, None)},
            compare=_describe_refusals,
            rounds=options.rounds,
        )
