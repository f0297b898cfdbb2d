"""Compares `map` with callers that keep a fixed number of requests in flight, and measures its memory."""

import asyncio
import random
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from omni_backend.bench.contest import OURS, Disagreement, Figure, Runner, contest
from omni_backend.bench.host import tiny_model
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.bench.work import text_parameters
from omni_backend.plan.prompts import random_prompt
from omni_client import AsyncClient, Client, Result

WARM_UP_PROMPTS = 300
SETTLING_SHARE = 0.2  # memory is compared with what the process had after this share of the prompts


@dataclass
class Answers:
    """Keeps only what shows that each prompt got its own answer, so that the benchmark itself needs no memory."""

    count: int
    input_tokens: "array[int]" = field(init=False)
    settled_bytes: int = 0
    growth_bytes: int = 0

    def __post_init__(self) -> None:
        self.input_tokens = array("i", [0]) * self.count
        self._process = psutil.Process()

    def add(self, index: int, result: Result) -> None:
        self.input_tokens[index] = result.num_input_tokens or 0
        if index == int(SETTLING_SHARE * self.count):
            self.settled_bytes = self._process.memory_info().rss
        elif self.settled_bytes and index % 100 == 0:
            self.growth_bytes = max(self.growth_bytes, self._process.memory_info().rss - self.settled_bytes)


def run(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or tiny_model(Path(folder))
        with serving("text", model, options) as ours:
            url = ours.server.addresses.url("grpc")
            runners: dict[str, Runner] = {OURS: partial(_with_map, ours.client, options)}
            runners["AsyncClient.map"] = lambda number: asyncio.run(_with_async_map(url, options, number))
            for callers in callers_for(ours.client):
                runners[f"{callers} asyncio callers"] = partial(_with_callers, url, callers, options)
            yield contest(
                suite="map",
                work=f"{options.prompts} prompts, {options.tokens} tokens out, {options.model or 'a tiny model'}",
                unit="requests/s",
                amount=options.prompts,
                runners=runners,
                compare=_compare,
                rounds=options.rounds,
            )


def callers_for(client: Client) -> list[int]:
    """Returns the peers' numbers of callers: enough for two batches, and as many as the server admits."""
    description = client.text(describe=True).stats or {}
    two_batches = 2 * description["max_num_seqs"]["ar"]
    return sorted({min(two_batches, description["capacity"]), description["capacity"]})


def _count(options: Options, number: int) -> int:
    return options.prompts if number else min(WARM_UP_PROMPTS, options.prompts)


def prompts_of_round(options: Options, number: int) -> Iterator[str]:
    """Yields a round's prompts. Their lengths differ, and so tell whether the results are in order."""
    rng = random.Random(number)
    for _ in range(_count(options, number)):
        yield random_prompt(rng, rng.randint(1, 2 * options.tokens))


def parameters_of_round(options: Options) -> dict[str, Any]:
    """The salt keeps a runner from finding an earlier runner's prompts in the prefix cache."""
    return {**text_parameters(options.tokens), "cache_salt": str(random.random())}


def _with_map(client: Client, options: Options, number: int) -> Answers:
    answers = Answers(_count(options, number))
    results = client.map("text", prompts_of_round(options, number), **parameters_of_round(options))
    for index, result in enumerate(results):
        answers.add(index, result)
    return answers


async def _with_async_map(url: str, options: Options, number: int) -> Answers:
    answers = Answers(_count(options, number))
    index = 0
    async with AsyncClient(url) as client:
        async for result in client.map("text", prompts_of_round(options, number), **parameters_of_round(options)):
            answers.add(index, result)
            index += 1
    return answers


def _with_callers(url: str, callers: int, options: Options, number: int) -> Answers:
    answers = Answers(_count(options, number))
    prompts = enumerate(prompts_of_round(options, number))
    parameters = parameters_of_round(options)

    async def call(client: AsyncClient) -> None:
        for index, prompt in prompts:
            answers.add(index, await client.text(prompt, **parameters))

    async def call_all() -> None:
        async with AsyncClient(url) as client:
            await asyncio.gather(*(call(client) for _ in range(callers)))

    asyncio.run(call_all())
    return answers


def _compare(ours: list[Answers], theirs: list[Answers]) -> str:
    for our_round, their_round in zip(ours, theirs, strict=True):
        if our_round.input_tokens != their_round.input_tokens or 0 in our_round.input_tokens:
            raise Disagreement("a result is missing or out of order")
    our_growth = max(each.growth_bytes for each in ours) / 1e6
    their_growth = max(each.growth_bytes for each in theirs) / 1e6
    return f"none lost; the client's memory grew by {our_growth:.1f} MB, and the peer's by {their_growth:.1f} MB"
