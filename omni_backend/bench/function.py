"""Measures what a function stage adds to a request, by serving one pipeline with and without a further function."""

import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from omni_backend.bench.contest import OURS, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.config.settings import PipelineConfig
from omni_backend.launch.server import Addresses
from omni_backend.launch.supervisor import Supervisor
from omni_backend.models.registry import open_pipeline
from omni_client import Client

PEER = "without the function"
TEXT = "The quick brown fox jumps over the lazy dog. " * 5
TEXT_REQUESTS = 200  # in a round
IMAGES = {"small": (64, 100), "large": (1024, 5)}  # the side, and the requests in a round


def same_text(text: str) -> str:
    return text


def same_image(image: Image.Image) -> Image.Image:
    return image


def run(options: Options) -> Iterator[Figure]:
    if "text" in options.parts:
        yield from _text(options)
    if options.parts != ("text",):
        yield from _images(options)


def _text(options: Options) -> Iterator[Figure]:
    addresses = Addresses.unused()
    with Supervisor(_pipelines("same_text", options), addresses), Client(addresses.url("grpc")) as client:
        yield _contest("text", lambda model: client.text(TEXT, model=model).text, TEXT_REQUESTS, options)


def _images(options: Options) -> Iterator[Figure]:
    addresses = Addresses.unused()
    with Supervisor(_pipelines("same_image", options), addresses), Client(addresses.url("grpc")) as client:

        def send(file: bytes, model: str) -> bytes:
            return client.image("", images=[file], model=model).image_files[0]

        for part, (side, requests) in IMAGES.items():
            if part in options.parts:
                yield _contest(f"a {side}x{side} image", partial(send, _picture(side)), requests, options)


def _pipelines(function: str, options: Options) -> list[PipelineConfig]:
    """Returns the pipelines `one` and `two`, which pass a request through that many identity functions."""
    pipelines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, stages in (("one", ["first"]), ("two", ["first", "second"])):
            path = Path(folder, f"{name}.yaml")
            settings = {stage: {"function": f"{__name__}.{function}"} for stage in stages}
            path.write_text(yaml.safe_dump({"name": name, "stages": settings}))
            pipelines.append(open_pipeline(str(path), None, options.settings))
    return pipelines


def _picture(side: int) -> bytes:
    """Returns a PNG of smooth shapes with some grain, which compresses about as well as a photo."""
    generator = np.random.default_rng(0)
    shapes = Image.fromarray(generator.integers(8, 248, (8, 8, 3), np.uint8)).resize((side, side))
    grainy = np.asarray(shapes) + generator.normal(0, 2, (side, side, 3))
    file = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "png")
    return file.getvalue()


def _contest(work: str, send: Callable[[str], Any], requests: int, options: Options) -> Figure:
    def median_request(model: str, number: int) -> Timed:
        seconds = []
        for _ in range(requests):
            started = time.perf_counter()
            output = send(model)
            seconds.append(time.perf_counter() - started)
        return Timed(statistics.median(seconds), output)

    runners = {OURS: partial(median_request, "two"), PEER: partial(median_request, "one")}
    figure = contest("function", work, "ms", 1, runners, _compare, options.rounds)
    with_function, without = (1000 / (figure.rates[name] or float("nan")) for name in (OURS, PEER))
    figure.remarks[PEER] = f"the stage adds {with_function - without:.2f} ms"
    return figure


def _compare(ours: list[Any], theirs: list[Any]) -> str:
    if ours != theirs:
        raise Disagreement("the identity function has changed the output")
    return ""
