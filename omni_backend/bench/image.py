"""The image suite: OmniGen through the real server, beside diffusers on the same checkpoint."""

import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from omni_backend.bench.contest import OURS, Disagreement, Figure, contest
from omni_backend.bench.options import Options, serving
from omni_backend.bench.reference import StockOmniGen, enable_torchvision, save_random_omnigen
from omni_backend.errors import StartError
from omni_backend.models.checkpoint import Checkpoint

# Each is one token.
WORDS = ("a", "red", "cat", "dog", "on", "the", "old", "blue", "house", "by", "green", "tree", "in", "light", "rain")
MAX_PIXEL_ERROR = 2


def prompts(number: int, lengths: list[int]) -> list[str]:
    """New ones in each round, so that the prefix cache helps only as it would in service."""
    rng = random.Random(f"{number} {lengths}")
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths[: None if number else 2]]


def run(options: Options) -> Iterator[Figure]:
    has_peer = enable_torchvision()
    with tempfile.TemporaryDirectory() as scratch:
        if options.model:
            folder = Checkpoint.locate(options.model).folder
        elif has_peer:
            save_random_omnigen(folder := Path(scratch), width=512, layers=8, heads=8)
        else:
            raise StartError(
                "diffusers needs torchvision to build the benchmark's checkpoint; install it, or give --model"
            )
        stock = StockOmniGen(folder, options.dtype) if has_peer else None
        with serving("image", str(folder), options) as client:
            mixed = np.linspace(20, 500, options.clients).astype(int).tolist()
            yield _contest(
                f"{options.clients} clients, prompts of 20 to 500 tokens", mixed, True, client, stock, options
            )
            yield _contest("one client, a prompt of 20 tokens", [20] * 2, False, client, stock, options)


def _contest(
    work: str, lengths: list[int], together: bool, client: Any, stock: StockOmniGen | None, options: Options
) -> Figure:
    size: dict[str, Any] = {"height": options.size, "width": options.size, "num_inference_steps": options.steps}

    def ours(number: int) -> list[Any]:
        with ThreadPoolExecutor(len(lengths) if together else 1) as pool:
            return list(
                pool.map(lambda text: client.image(text, seed=number, **size).images[0], prompts(number, lengths))
            )

    def theirs(number: int) -> list[Any]:
        assert stock is not None
        return [stock(text, number, **size)[0] for text in prompts(number, lengths)]

    def compare(ours: list[Any], theirs: list[Any]) -> str:
        error = max(np.abs(np.asarray(a, int) - np.asarray(b, int)).max() for a, b in zip(ours, theirs, strict=True))
        if options.dtype == "float32" and error > MAX_PIXEL_ERROR:
            raise Disagreement(f"{work}: a pixel differs by {error} of 255")
        return f"largest pixel error {error:3} of 255"

    runners = {OURS: ours, "diffusers": theirs if stock else None}
    return contest(
        "image", f"{options.size}x{options.size}, {work}", "pictures/s", len(lengths), runners, compare, options.rounds
    )
