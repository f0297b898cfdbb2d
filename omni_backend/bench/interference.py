"""Measures the longest gap in an ordinary stream while the server also serves a heavy request."""

import asyncio
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing import get_context

import aiohttp

from omni_backend.bench.contest import OURS, Figure
from omni_backend.bench.heavy_requests import CASES, send
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, serving_command
from omni_backend.host.network import allow_many_connections

QUIET_SECONDS = 2.0  # the stream runs alone for this long, before the heavy request and after it
STREAM = {"prompt": "Once upon a time", "max_tokens": 7000, "ignore_eos": True, "stream": True}


@dataclass(frozen=True)
class Round:
    usual_gap: float  # the median while the stream is alone
    mean_gap: float  # beside the heavy request
    longest_gap: float
    outcomes: Counter[str]


def run(options: Options) -> Iterator[Figure]:
    allow_many_connections()
    programs = {OURS: [sys.executable, "-m", "omni_backend.launch"]}
    if options.peer:
        programs[PEER] = [options.peer]
    # The heavy requests come from another process, so that sending them does not delay reading the stream.
    with ProcessPoolExecutor(1, get_context("spawn")) as sender:
        for case in options.parts:
            rounds = {name: _rounds(program, case, sender, options) for name, program in programs.items()}
            yield _figure(case, rounds)


def _rounds(program: Sequence[str], case: str, sender: Executor, options: Options) -> list[Round]:
    """Runs all rounds on one server. Servers do not alternate, since one that is still busy would slow the other."""
    with serving_command(program, "text", CASES[case].model, options, gateway=True) as addresses:
        sender.submit(int).result()  # starts the sender's process before anything is timed
        return [asyncio.run(_round(addresses.url("openai"), case, sender)) for _ in range(options.rounds)]


async def _round(url: str, case: str, sender: Executor) -> Round:
    arrivals: list[float] = []
    reading = asyncio.create_task(_read_stream(url, arrivals))
    await asyncio.sleep(QUIET_SECONDS)
    before = list(arrivals)
    outcomes = await asyncio.wrap_future(sender.submit(send, url, case))
    during = [*before[-1:], *arrivals[len(before) :], time.monotonic()]
    await asyncio.sleep(QUIET_SECONDS)
    reading.cancel()
    await asyncio.wait([reading])
    # A stream that has been cut off has one long gap, until now.
    since_start = [*before[-1:], *arrivals[len(before) :], time.monotonic()]
    return Round(
        usual_gap=statistics.median(_gaps(before)),
        mean_gap=statistics.mean(_gaps(during)),
        longest_gap=max(_gaps(since_start)),
        outcomes=outcomes,
    )


async def _read_stream(url: str, arrivals: list[float]) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        with suppress(aiohttp.ClientError):
            async with session.post(f"{url}/v1/completions", json=STREAM) as response:
                async for line in response.content:
                    if line.startswith(b"data:"):
                        arrivals.append(time.monotonic())


def _gaps(times: Sequence[float]) -> list[float]:
    """Returns the gaps between arrivals. A stream that never got two tokens has one gap, of all of the quiet time."""
    return [later - earlier for earlier, later in pairwise(times)] or [QUIET_SECONDS]


def _figure(case: str, rounds: dict[str, list[Round]]) -> Figure:
    figure = Figure("interference", f"the longest gap beside {CASES[case].work}", "ms", rates={})
    for name, own in rounds.items():
        longest = [each.longest_gap for each in own]
        figure.rates[name] = 1 / statistics.median(longest)
        figure.spread[name] = (1 / max(longest), 1 / min(longest))
        usual = statistics.median(each.usual_gap for each in own)
        mean = statistics.median(each.mean_gap for each in own)
        outcomes = sum((each.outcomes for each in own), Counter[str]())
        answers = ", ".join(f"{count} x {outcome}" for outcome, count in sorted(outcomes.items()))
        figure.remarks[name] = f"{1000 * usual:.0f} ms alone, {1000 * mean:.0f} ms on average beside it; {answers}"
        print(f"{figure.work}: {name} {1000 * max(longest):.0f} ms at most; {figure.remarks[name]}", file=sys.stderr)
    return figure
