"""Measures Triton's overhead, by sending the same requests through Triton and to engines in this process."""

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
        parameters = work.image_parameters(options.size, options.steps)

        def local_round(lengths: list[int], clients: int, number: int) -> list[Any]:
            def generate(prompt: str) -> Image.Image:
                response = local.submit(prompt, seed=number, **parameters).last()
                return Image.open(io.BytesIO(base64.b64decode(response["image_output"][0])))

            return from_clients(clients, generate, work.prompts(number, lengths))

        for clients, lengths, _ in work.image_loads(options).values():
            runners = {
                OURS: partial(generate_images, ours.client, lengths, clients, options),
                PEER: partial(local_round, lengths, clients),
            }
            yield contest(
                suite="overhead",
                work=f"image, {clients} at once",
                unit="images/s",
                amount=len(lengths),
                runners=runners,
                compare=partial(work.compare_images, options),
                rounds=options.rounds,
                costs=dict.fromkeys(runners, work.image_cost(folder, lengths, options.size, options.steps)),
            )


def _text(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(DEFAULT_MODEL).folder
    tokens = options.tokens
    with serving("text", folder, options) as ours, LocalPipeline(pipeline_for("text", folder, options)) as local:

        def local_round(clients: int, number: int) -> list[str]:
            texts = work.prompts(number, [tokens] * clients)
            pending = [local.submit(text, **work.text_parameters(tokens)) for text in texts]
            return [responses.last()["text_output"][0].decode() for responses in pending]

        for clients in (options.clients, 1):
            runners = {
                OURS: partial(generate_texts, ours.client, clients, options),
                PEER: partial(local_round, clients),
            }
            yield contest(
                suite="overhead",
                work=f"text, {clients} at once",
                unit="tokens/s",
                amount=clients * tokens,
                runners=runners,
                compare=partial(work.compare_texts, options),
                rounds=options.rounds,
                costs=dict.fromkeys(runners, work.token_cost(folder, clients, tokens, tokens, options)),
            )
