"""The scaling suite: ten times the prompt, the image or the clients, beside the usual; and an idle server."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from omni_backend.bench import work
from omni_backend.bench.contest import OURS, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import Serving, from_clients, serving
from omni_backend.bench.work import generate_images
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint

IDLE_SECONDS = 5
IDLE_GOAL = 0.02  # of a core
CLOCK_TICK_SECONDS = 0.01  # the resolution of a process's CPU time
RequestSpec = tuple[Callable[[Serving, int], object], float]  # and its arithmetic


def run(options: Options) -> Iterator[Figure]:
    folder, tokens, clients = Checkpoint.locate(DEFAULT_MODEL).folder, options.tokens, options.clients

    def text(clients: int, length: int) -> RequestSpec:
        def write(ours: Serving, number: int) -> object:
            texts = work.prompts(number, [length] * clients)
            return from_clients(clients, partial(ours.client.text, **work.text_parameters(tokens)), texts)

        return write, clients * tokens * work.token_cost(folder, clients, length, tokens, options).flops

    def image(model: Path, size: int) -> RequestSpec:
        cost = work.image_cost(model, [20], size, options.steps).flops
        return lambda ours, number: generate_images(ours.client, [20], 1, replace(options, size=size), number), cost

    if "prompt" in options.parts:
        few = -(-clients // 4)
        name = f"{few} prompts of {10 * tokens} tokens"
        yield _contest(name, "text", folder, text(few, 10 * tokens), text(few, tokens), options)
    if "area" in options.parts:
        with work.omnigen(options) as model:
            size = -(-int(options.size * 10**0.5) // 16) * 16
            yield _contest(
                f"a {size}x{size} image", "image", model, image(model, size), image(model, options.size), options
            )
    if "concurrency" in options.parts:
        yield _contest(
            f"{10 * clients} text clients", "text", folder, text(10 * clients, tokens), text(clients, tokens), options
        )
    if "idle" in options.parts:
        with serving("image", folder, options) as ours:
            ours.client.image("a red circle")
            runners: dict[str, Callable[[int], Timed]] = {
                OURS: partial(_idle, ours),
                "2% of a core": lambda _: Timed(IDLE_GOAL),
            }
            yield contest("scaling", "idle; CPU time a second", "ms", 1, runners, lambda *_: "", options.rounds)


def _contest(name: str, kind: str, model: Path, large: RequestSpec, usual: RequestSpec, options: Options) -> Figure:
    """A ratio of 1 says that the time grew as the arithmetic did. Cached pages would blur the memory."""

    def timed(ours: Serving, job: RequestSpec, rest: int, number: int) -> Timed:
        started = time.perf_counter()
        job[0](ours, number)
        return Timed((time.perf_counter() - started) / job[1] * 1e9, _peak_megabytes(ours) - rest)

    def compare(ours: list[int], theirs: list[int]) -> str:
        return f"{large[1] / usual[1]:.1f} times the arithmetic; peak memory +{ours[-1]} MB, against +{theirs[-1]}"

    with (
        serving(kind, model, options, "enable_prefix_caching=false") as one,
        serving(kind, model, options, "enable_prefix_caching=false") as other,
    ):
        for pid in (*one.server.pids(), *other.server.pids()):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of loading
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
