"""The load suite: the latency of mixed images that arrive at random, beside step_execution: false."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from omni_backend.bench.contest import OURS, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import compare_images, image_parameters, omnigen, prompts
from omni_backend.errors import StartError
from omni_client import Client

LOADS = (0.3, 0.5, 0.7, 0.9)
PEER = "step_execution: false"


def run(options: Options) -> Iterator[Figure]:
    if options.plot and not (find_spec("matplotlib") and Path(options.plot).parent.is_dir()):
        raise StartError("--plot: needs matplotlib, and a folder that exists")
    with omnigen(options) as folder:
        figures = list(latencies("load", folder, LOADS, options))
    if options.plot:
        _plot(figures, options.plot)
    yield from figures


def latencies(suite: str, folder: Path, loads: Sequence[float], options: Options) -> Iterator[Figure]:
    """Half, once and twice the size; half, once and one and a half times the steps; equally many of each."""
    sizes = [max(options.size // 32, 1) * 16, options.size, 2 * options.size]
    kinds = [*product(sizes, [-(-options.steps * halves // 2) for halves in (1, 2, 3)])] * -(-options.clients // 4)

    def play(client: Client, seconds: float, number: int) -> Timed:
        """The requests arrive at random over `seconds`."""
        rng = random.Random(number)
        texts = prompts(rng.randrange(1, 1 << 30) + int(seconds * 1000), [20] * len(kinds))
        gaps = [rng.expovariate(1) for _ in kinds]
        requests = list(zip(rng.sample(kinds, len(kinds)), texts, accumulate(gaps), strict=True))
        start = time.perf_counter()

        def ask(request: tuple[tuple[int, int], str, float]) -> tuple[float, Any]:
            kind, text, moment = request
            due = start + moment / sum(gaps) * seconds * bool(number)
            time.sleep(max(due - time.perf_counter(), 0))
            image = client.image(text, seed=number, **image_parameters(*kind)).images[0]
            return time.perf_counter() - due, image

        waits, images = zip(*from_clients(len(kinds), ask, requests[: None if number else 4]), strict=True)
        return Timed(statistics.mean(waits), images)

    with serving("image", folder, options) as ours, serving("image", folder, options, "step_execution=false") as whole:
        play(ours.client, 0, 0)
        started = time.perf_counter()
        play(ours.client, 0, options.rounds + 1)
        busy = time.perf_counter() - started
        for load in loads:
            work = f"{len(kinds)} mixed images at {load:.0%} of {len(kinds) / busy:.2f} a second; mean latency"
            runners = {OURS: partial(play, ours.client, busy / load), PEER: partial(play, whole.client, busy / load)}
            yield contest(suite, work, "s", 1, runners, partial(compare_images, options), options.rounds)


def _plot(figures: Sequence[Figure], path: str) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(6, 3.5), layout="constrained")
    axes, loads = canvas.subplots(), [100 * load for load in LOADS]
    for name, label in ((OURS, "default"), (PEER, PEER)):
        axes.plot(loads, [1 / (figure.rates[name] or 1) for figure in figures], marker="o", label=label)
        longest, shortest = ([1 / figure.spread[name][end] for figure in figures] for end in (0, 1))
        axes.fill_between(loads, shortest, longest, alpha=0.15)
    axes.set(xlabel="Load, in % of capacity", ylabel="Mean latency, in seconds", ylim=(0, None), xticks=loads)
    axes.legend(loc="upper left")
    canvas.savefig(path)
