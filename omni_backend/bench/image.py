"""The image suite: OmniGen, Cosmos3, FLUX and Qwen-Image through the real server, beside diffusers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from omni_backend.bench import dit, load
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.cosmos3 import StockCosmos3, cosmos3_cost, save_random_cosmos3
from omni_backend.bench.options import Options
from omni_backend.bench.reference import StockOmniGen, enable_torchvision
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import compare_images, image_cost, image_lengths, image_parameters, omnigen, prompts
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

BESIDE = ("throughput", "latency")


def run(options: Options) -> Iterator[Figure]:
    """The part cosmos3 is the first two on a Cosmos3 checkpoint."""
    parts = set(options.parts) - dit.MODELS.keys()
    if options.model and not parts:
        raise StartError(f"--model: has no effect on the part {options.parts[0]}")
    if options.model and "cosmos3" in parts:
        if _is_cosmos3(Checkpoint.locate(options.model).folder):
            parts |= set(BESIDE)
        elif len(parts) == 1:
            raise StartError("--model: the part cosmos3 needs a Cosmos3 checkpoint")
    if parts - {"cosmos3"}:
        with omnigen(options) as folder:
            if beside := [part for part in BESIDE if part in parts]:
                yield from _beside_diffusers(beside, folder, options)
            if "mixed" in parts:
                yield from load.latencies("image", folder, [0.7], options)
    if "cosmos3" in parts and not options.model:
        with tempfile.TemporaryDirectory() as scratch:
            save_random_cosmos3(Path(scratch), width=512, layers=8, heads=8)
            yield from _beside_diffusers(BESIDE, Path(scratch), options)
    for part in () if options.model else options.parts:
        if part in dit.MODELS:
            yield from dit.on_cpu(part, options)


def _is_cosmos3(folder: Path) -> bool:
    return Checkpoint(folder).architecture.startswith("Cosmos3")


def _size(options: Options, number: int) -> dict[str, Any]:
    return image_parameters(options.size, options.steps if number else 2)


def draw(client: Client, lengths: list[int], clients: int, options: Options, number: int, **more: Any) -> list[Any]:
    size = _size(options, number) | more
    return from_clients(
        clients, lambda text: client.image(text, seed=number, **size).images[0], prompts(number, lengths)
    )


def _beside_diffusers(parts: Sequence[str], folder: Path, options: Options) -> Iterator[Figure]:
    cosmos3 = _is_cosmos3(folder)
    label, peer, cost = ("Cosmos3, ", StockCosmos3, cosmos3_cost) if cosmos3 else ("", StockOmniGen, image_cost)
    stock = peer(folder, options.dtype, options.device) if cosmos3 or enable_torchvision() else None

    def theirs(lengths: list[int], number: int) -> list[Any]:
        assert stock is not None
        return [stock(text, number, **_size(options, number))[0] for text in prompts(number, lengths)]

    with ExitStack() as servers:
        ours = servers.enter_context(serving("image", folder, options)).client
        # It has diffusers' kernels, so it shows what the design gains without ours.
        eager = None if cosmos3 else servers.enter_context(serving("image", folder, options, "enforce_eager=true"))
        for part in parts:
            lengths = image_lengths(options)[part]
            clients = len(lengths) if part == "throughput" else 1
            work = f"{clients} clients, prompts of 20 to 500 tokens" if clients > 1 else "1 client, 20 tokens"
            runners = {
                OURS: partial(draw, ours, lengths, clients, options),
                "diffusers": partial(theirs, lengths) if stock else None,
            }
            if eager:
                runners["enforce_eager"] = partial(draw, eager.client, lengths, clients, options)
            costs = {name: cost(folder, lengths, options.size, options.steps, name != "diffusers") for name in runners}
            work, compare = f"{label}{options.size}x{options.size}, {work}", partial(compare_images, options)
            yield contest("image", work, "images/s", len(lengths), runners, compare, options.rounds, costs)
