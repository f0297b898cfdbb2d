"""The overhead suite: the image and text suites' work through Triton, beside the same engines in this process."""

import base64
import io
from collections.abc import Iterator
from functools import partial
from typing import Any

from PIL import Image

from omni_backend.bench import work
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import from_clients, pipeline_for, serving
from omni_backend.bench.text import generate_texts
from omni_backend.bench.work import generate_images
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.local_pipeline import LocalPipeline

PEER = "without Triton"


def run(options: Options) -> Iterator[Figure]:
    if "image" in options.parts:
        yield from _image(options)
    if "text" in options.parts:
        yield from _text(options)


def _image(options: Options) -> Iterator[Figure]:
    with (
        work.omnigen(options) as folder,
        serving("image", folder, options) as ours,
        LocalPipeline(pipeline_for("image", folder, options)) as local,
    ):

        def direct(lengths: list[int], clients: int, number: int) -> list[Any]:
            def ask(text: str) -> Image.Image:
                response = local.submit(text, seed=number, **work.image_parameters(options.size, options.steps)).last()
                return Image.open(io.BytesIO(base64.b64decode(response["image_output"][0])))

            return from_clients(clients, ask, work.prompts(number, lengths))

        for clients, lengths, _ in work.image_loads(options).values():
            runners = {
                OURS: partial(generate_images, ours.client, lengths, clients, options),
                PEER: partial(direct, lengths, clients),
            }
            costs = dict.fromkeys(runners, work.image_cost(folder, lengths, options.size, options.steps))
            name, compare = f"image, {clients} at once", partial(work.compare_images, options)
            yield contest("overhead", name, "images/s", len(lengths), runners, compare, options.rounds, costs)


def _text(options: Options) -> Iterator[Figure]:
    folder, tokens = Checkpoint.locate(DEFAULT_MODEL).folder, options.tokens
    with serving("text", folder, options) as ours, LocalPipeline(pipeline_for("text", folder, options)) as local:

        def direct(clients: int, number: int) -> list[str]:
            asked = [
                local.submit(text, **work.text_parameters(tokens)) for text in work.prompts(number, [tokens] * clients)
            ]
            return [responses.last()["text_output"][0].decode() for responses in asked]

        for clients in (options.clients, 1):
            runners = {OURS: partial(generate_texts, ours.client, clients, options), PEER: partial(direct, clients)}
            costs = dict.fromkeys(runners, work.token_cost(folder, clients, tokens, tokens, options))
            name, compare = f"text, {clients} at once", partial(work.compare_texts, options)
            yield contest("overhead", name, "tokens/s", clients * tokens, runners, compare, options.rounds, costs)
