"""Measures the latency of mixed image requests that arrive at random, with and without `step_execution`."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, product
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from omni_backend.bench.contest import OURS, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import compare_images, image_parameters, omnigen, prompts
from omni_backend.errors import StartError
from omni_client import Client

LOADS = (0.3, 0.5, 0.7, 0.9)  # as shares of the server's capacity
PEER = "step_execution: false"
PROMPT_TOKENS = 20
WARM_UP_REQUESTS = 4


class ImageKind(NamedTuple):
    size: int
    steps: int


def run(options: Options) -> Iterator[Figure]:
    if options.plot and not (find_spec("matplotlib") and Path(options.plot).parent.is_dir()):
        raise StartError("--plot: needs matplotlib, and a folder that exists")
    with omnigen(options) as folder:
        figures = list(latencies("load", folder, LOADS, options))
    if options.plot:
        _plot(figures, options.plot)
    yield from figures


def _mix(options: Options) -> list[ImageKind]:
    """Returns a round's images: equally many of 0.5, 1 and 2 times the size, with 0.5, 1 and 1.5 times the steps."""
    half_size = max(options.size // 32, 1) * 16
    sizes = [half_size, options.size, 2 * options.size]
    step_counts = [ceil(options.steps / 2), options.steps, ceil(1.5 * options.steps)]
    kinds = [ImageKind(size, steps) for size, steps in product(sizes, step_counts)]
    return kinds * ceil(options.clients / 4)


def _round(client: Client, kinds: list[ImageKind], seconds: float, number: int) -> Timed:
    """Sends the requests at random moments within `seconds`, and returns their mean latency."""
    rng = random.Random(number)
    texts = prompts(rng.randrange(1, 1 << 30) + int(seconds * 1000), [PROMPT_TOKENS] * len(kinds))
    gaps = [rng.expovariate(1) for _ in kinds]
    delays = [moment / sum(gaps) * seconds for moment in accumulate(gaps)]
    requests = list(zip(rng.sample(kinds, len(kinds)), texts, delays, strict=True))
    if number == 0:
        requests = [(kind, text, 0.0) for kind, text, _ in requests[:WARM_UP_REQUESTS]]
    started = time.perf_counter()

    def send(request: tuple[ImageKind, str, float]) -> tuple[float, Any]:
        kind, text, delay = request
        due = started + delay
        time.sleep(max(due - time.perf_counter(), 0))
        image = client.image(text, seed=number, **image_parameters(kind.size, kind.steps)).images[0]
        return time.perf_counter() - due, image

    waits, images = zip(*from_clients(len(kinds), send, requests), strict=True)
    return Timed(statistics.mean(waits), images)


def latencies(suite: str, folder: Path, loads: Sequence[float], options: Options) -> Iterator[Figure]:
    kinds = _mix(options)
    with serving("image", folder, options) as ours, serving("image", folder, options, "step_execution=false") as peer:
        # A round whose requests all arrive at once gives the capacity.
        _round(ours.client, kinds, seconds=0, number=0)
        started = time.perf_counter()
        _round(ours.client, kinds, seconds=0, number=options.rounds + 1)
        busy_seconds = time.perf_counter() - started
        capacity = len(kinds) / busy_seconds
        for load in loads:
            runners = {
                OURS: partial(_round, ours.client, kinds, busy_seconds / load),
                PEER: partial(_round, peer.client, kinds, busy_seconds / load),
            }
            yield contest(
                suite=suite,
                work=f"{len(kinds)} mixed images at {load:.0%} of {capacity:.2f} a second; mean latency",
                unit="s",
                amount=1,
                runners=runners,
                compare=partial(compare_images, options),
                rounds=options.rounds,
            )


def _plot(figures: Sequence[Figure], path: str) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(6, 3.5), layout="constrained")
    axes = canvas.subplots()
    loads = [100 * load for load in LOADS]
    for name, label in ((OURS, "default"), (PEER, PEER)):
        axes.plot(loads, [1 / (figure.rates[name] or 1) for figure in figures], marker="o", label=label)
        longest = [1 / min(figure.spread[name]) for figure in figures]
        shortest = [1 / max(figure.spread[name]) for figure in figures]
        axes.fill_between(loads, shortest, longest, alpha=0.15)
    axes.set(xlabel="Load, in % of capacity", ylabel="Mean latency, in seconds", ylim=(0, None), xticks=loads)
    axes.legend(loc="upper left")
    canvas.savefig(path)
