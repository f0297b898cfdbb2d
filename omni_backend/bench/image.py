"""The image suite: OmniGen through the real server, beside diffusers on the same checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from omni_backend.bench import load
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.options import Options
from omni_backend.bench.reference import StockOmniGen, enable_torchvision
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import compare_pictures, drawing, image_lengths, omnigen, picture_cost, prompts
from omni_client import Client


def run(options: Options) -> Iterator[Figure]:
    with omnigen(options) as folder:
        if parts := [part for part in options.parts if part != "mixed"]:
            yield from _beside_diffusers(parts, folder, options)
        if "mixed" in options.parts:
            yield from load.latencies("image", folder, [0.7], options)


def _size(options: Options, number: int) -> dict[str, Any]:
    return drawing(options.size, options.steps if number else 2)


def draw(client: Client, lengths: list[int], clients: int, options: Options, number: int, **more: Any) -> list[Any]:
    size = _size(options, number) | more
    return from_clients(
        clients, lambda text: client.image(text, seed=number, **size).images[0], prompts(number, lengths)
    )


def _beside_diffusers(parts: list[str], folder: Path, options: Options) -> Iterator[Figure]:
    stock = StockOmniGen(folder, options.dtype, options.device) if enable_torchvision() else None

    def theirs(lengths: list[int], number: int) -> list[Any]:
        assert stock is not None
        return [stock(text, number, **_size(options, number))[0] for text in prompts(number, lengths)]

    with ExitStack() as servers:
        ours = servers.enter_context(serving("image", folder, options)).client
        # It has diffusers' kernels, so it shows what the design gains without ours.
        eager = servers.enter_context(serving("image", folder, options, "enforce_eager=true")).client
        for part in parts:
            lengths = image_lengths(options)[part]
            clients = len(lengths) if part == "throughput" else 1
            work = f"{clients} clients, prompts of 20 to 500 tokens" if clients > 1 else "1 client, 20 tokens"
            runners = {
                OURS: partial(draw, ours, lengths, clients, options),
                "diffusers": partial(theirs, lengths) if stock else None,
                "enforce_eager": partial(draw, eager, lengths, clients, options),
            }
            costs = {
                name: picture_cost(folder, lengths, options.size, options.steps, name != "diffusers")
                for name in runners
            }
            work, compare = f"{options.size}x{options.size}, {work}", partial(compare_pictures, options)
            yield contest("image", work, "pictures/s", len(lengths), runners, compare, options.rounds, costs)
