"""Compares the real server with diffusers on OmniGen, Cosmos3, FLUX, Qwen-Image and SDXL."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from omni_backend.bench import dit, load, sdxl
from omni_backend.bench.contest import OURS, Figure, Runner, contest
from omni_backend.bench.cosmos3 import StockCosmos3, cosmos3_cost, save_random_cosmos3
from omni_backend.bench.options import Options
from omni_backend.bench.reference import StockOmniGen, enable_torchvision
from omni_backend.bench.serving import PEER, serving, serving_peer
from omni_backend.bench.work import (
    compare_images,
    generate_images,
    image_cost,
    image_loads,
    omnigen,
    prompts,
    round_parameters,
)
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint

LOAD_PARTS = ("throughput", "latency")
MIXED_LOAD = 0.7  # the arrival rate, as a fraction of the server's capacity


def run(options: Options) -> Iterator[Figure]:
    """Runs the chosen parts. The part cosmos3 is throughput and latency on a Cosmos3 checkpoint."""
    parts = set(options.parts) - dit.MODELS.keys()
    if options.model and not parts:
        raise StartError(f"--model: has no effect on the part {options.parts[0]}")
    if options.model and "cosmos3" in parts:
        if _is_cosmos3(Checkpoint.locate(options.model).folder):
            parts |= set(LOAD_PARTS)
        elif len(parts) == 1:
            raise StartError("--model: the part cosmos3 needs a Cosmos3 checkpoint")
    if parts - {"cosmos3"}:
        load_parts = [part for part in LOAD_PARTS if part in parts]
        with omnigen(options) as folder:
            if load_parts:
                yield from _beside_peers(load_parts, folder, options)
            if "mixed" in parts:
                yield from load.latencies("image", folder, [MIXED_LOAD], options)
    if options.model:  # the remaining parts have checkpoints of their own
        return
    if "cosmos3" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            save_random_cosmos3(Path(scratch), width=512, layers=8, heads=8)
            yield from _beside_peers(LOAD_PARTS, Path(scratch), options)
    for part in options.parts:
        if part == "sdxl":
            yield sdxl.mixed_steps(options)
        elif part in dit.MODELS:
            yield from dit.on_cpu(part, options)


def _is_cosmos3(folder: Path) -> bool:
    return Checkpoint(folder).architecture.startswith("Cosmos3")


def _diffusers_round(stock: Any, lengths: list[int], options: Options, number: int) -> list[Any]:
    parameters = round_parameters(options, number)
    return [stock(text, number, **parameters)[0] for text in prompts(number, lengths)]


def _beside_peers(parts: Sequence[str], folder: Path, options: Options) -> Iterator[Figure]:
    cosmos3 = _is_cosmos3(folder)
    label = "Cosmos3, " if cosmos3 else ""
    cost = cosmos3_cost if cosmos3 else image_cost
    with_diffusers = "diffusers" not in options.skip
    stock = None
    if with_diffusers and (cosmos3 or enable_torchvision()):
        stock_class = StockCosmos3 if cosmos3 else StockOmniGen
        stock = stock_class(folder, options.dtype, options.device)

    with ExitStack() as stack:
        ours = stack.enter_context(serving("image", folder, options)).client
        other_servers = {}
        if not cosmos3 and "enforce_eager" not in options.skip:
            # This server has diffusers' kernels, so it shows what the design gains without ours.
            eager = stack.enter_context(serving("image", folder, options, "enforce_eager=true"))
            other_servers["enforce_eager"] = eager.client
        peer = stack.enter_context(serving_peer("image", folder, options))
        if peer:
            other_servers[PEER] = peer

        for part in parts:
            clients, lengths, description = image_loads(options)[part]
            runners: dict[str, Runner | None] = {OURS: partial(generate_images, ours, lengths, clients, options)}
            if with_diffusers:
                runners["diffusers"] = partial(_diffusers_round, stock, lengths, options) if stock else None
            for name, client in other_servers.items():
                runners[name] = partial(generate_images, client, lengths, clients, options)
            costs = {
                name: cost(folder, lengths, options.size, options.steps, prompt_once=name != "diffusers")
                for name in runners
            }
            yield contest(
                suite="image",
                work=f"{label}{options.size}x{options.size}, {description}",
                unit="images/s",
                amount=len(lengths),
                runners=runners,
                compare=partial(compare_images, options),
                rounds=options.rounds,
                costs=costs,
            )
