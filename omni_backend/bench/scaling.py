"""Measures the cost of ten times the prompt length, image area or clients, and the cost of an idle server."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import psutil

from omni_backend.bench import work
from omni_backend.bench.contest import OURS, Figure, Runner, Timed, contest, no_remark
from omni_backend.bench.options import Options
from omni_backend.bench.serving import Serving, from_clients, serving
from omni_backend.bench.work import generate_images
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint

IDLE_SECONDS = 5
IDLE_GOAL = 0.02  # the fraction of a core that an idle server may use
CLOCK_TICK_SECONDS = 0.01  # the resolution of a process's CPU time
IMAGE_PROMPT_TOKENS = 20


class Workload(NamedTuple):
    run_round: Callable[[Serving, int], object]
    flops: float  # the floating-point operations in one round


def run(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(DEFAULT_MODEL).folder
    text = partial(_text_workload, folder, options)
    if "prompt" in options.parts:
        clients = ceil(options.clients / 4)
        large = text(clients, 10 * options.tokens)
        usual = text(clients, options.tokens)
        yield _figure(f"{clients} prompts of {10 * options.tokens} tokens", "text", folder, large, usual, options)
    if "area" in options.parts:
        size = 16 * ceil(int(options.size * 10**0.5) / 16)
        with work.omnigen(options) as model:
            large = _image_workload(model, replace(options, size=size))
            usual = _image_workload(model, options)
            yield _figure(f"a {size}x{size} image", "image", model, large, usual, options)
    if "concurrency" in options.parts:
        large = text(10 * options.clients, options.tokens)
        usual = text(options.clients, options.tokens)
        yield _figure(f"{10 * options.clients} text clients", "text", folder, large, usual, options)
    if "idle" in options.parts:
        with serving("image", folder, options) as ours:
            ours.client.image("a red circle")
            runners: dict[str, Runner] = {OURS: partial(_idle, ours), "2% of a core": lambda _: Timed(IDLE_GOAL)}
            yield contest("scaling", "idle; CPU time a second", "ms", 1, runners, no_remark, options.rounds)


def _text_workload(folder: Path, options: Options, clients: int, prompt_tokens: int) -> Workload:
    def run_round(ours: Serving, number: int) -> object:
        texts = work.prompts(number, [prompt_tokens] * clients)
        return from_clients(clients, partial(ours.client.text, **work.text_parameters(options.tokens)), texts)

    cost = work.token_cost(folder, clients, prompt_tokens, options.tokens, options)
    return Workload(run_round, clients * options.tokens * cost.flops)


def _image_workload(folder: Path, options: Options) -> Workload:
    def run_round(ours: Serving, number: int) -> object:
        return generate_images(ours.client, [IMAGE_PROMPT_TOKENS], 1, options, number)

    return Workload(run_round, work.image_cost(folder, [IMAGE_PROMPT_TOKENS], options.size, options.steps).flops)


def _figure(name: str, kind: str, model: Path, large: Workload, usual: Workload, options: Options) -> Figure:
    """Compares two workloads' FLOPs per second. A ratio of 1 says that the time grew as the arithmetic did."""

    def timed(ours: Serving, workload: Workload, idle_megabytes: int, number: int) -> Timed:
        started = time.perf_counter()
        workload.run_round(ours, number)
        seconds_per_gflop = (time.perf_counter() - started) / workload.flops * 1e9
        return Timed(seconds_per_gflop, _peak_megabytes(ours) - idle_megabytes)

    def compare(ours: list[int], theirs: list[int]) -> str:
        growth = large.flops / usual.flops
        return f"{growth:.1f} times the arithmetic; peak memory +{ours[-1]} MB, against +{theirs[-1]}"

    no_cache = "enable_prefix_caching=false"  # cached pages would blur the memory figures
    with serving(kind, model, options, no_cache) as one, serving(kind, model, options, no_cache) as other:
        for pid in (*one.server.pids(), *other.server.pids()):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak that loading has reached
        runners = {
            OURS: partial(timed, one, large, _resident_megabytes(one)),
            "a tenth of it": partial(timed, other, usual, _resident_megabytes(other)),
        }
        return contest("scaling", name, "GFLOP/s", 1, runners, compare, options.rounds)


def _resident_megabytes(ours: Serving) -> int:
    return sum(psutil.Process(pid).memory_info().rss for pid in ours.server.pids()) >> 20


def _peak_megabytes(ours: Serving) -> int:
    """Reads /proc, because psutil does not report a process's peak memory on Linux."""
    kilobytes = 0
    for pid in ours.server.pids():
        _, _, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
        kilobytes += int(rest.split()[0])
    return kilobytes >> 10


def _cpu_seconds(ours: Serving) -> float:
    times = [psutil.Process(pid).cpu_times() for pid in ours.server.pids()]
    return sum(each.user + each.system for each in times)


def _idle(ours: Serving, number: int) -> Timed:
    before = _cpu_seconds(ours)
    time.sleep(IDLE_SECONDS)
    spent = max(_cpu_seconds(ours) - before, CLOCK_TICK_SECONDS)
    return Timed(spent / IDLE_SECONDS)
