"""The gateway suite: the image and text suites' work through OpenAI's routes, beside gRPC to the same server."""

import base64
import http.client
import io
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

from PIL import Image

from omni_backend.bench import work
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import Serving, from_clients, serving
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import StartError

PEER = "gRPC"
_salts = map(str, count())  # both sides send the same prompts to one server, whose cache must help neither


def _post(ours: Serving, route: str, **body: Any) -> bytes:
    addresses = ours.server.addresses
    with closing(http.client.HTTPConnection(addresses.host, addresses.openai, timeout=600)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise StartError(f"a request failed: {response.read().decode()}")
        return response.read()


def complete(ours: Serving, prompt: str, stream: bool, **parameters: Any) -> str:
    body = _post(ours, "completions", model="text", prompt=prompt, stream=stream, **parameters)
    parts = [line[6:] for line in body.splitlines() if line.startswith(b"data: {")] if stream else [body]
    return "".join(json.loads(part)["choices"][0]["text"] for part in parts)


def _round(ask: Callable[..., Any], clients: int, lengths: list[int], number: int, **parameters: Any) -> list[Any]:
    asking = partial(ask, seed=number, cache_salt=next(_salts), **parameters)
    return from_clients(clients, asking, work.prompts(number, lengths))


def _image(options: Options) -> Iterator[Figure]:
    with work.omnigen(options) as folder, serving("image", folder, options, gateway=True) as ours:

        def through(prompt: str, **parameters: Any) -> Image.Image:
            answer = json.loads(_post(ours, "images/generations", model="image", prompt=prompt, **parameters))
            return Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))

        def direct(prompt: str, **parameters: Any) -> Image.Image:
            return ours.client.image(prompt, **parameters).images[0]

        size, compare = work.image_parameters(options.size, options.steps), partial(work.compare_images, options)
        for clients, lengths, _ in work.image_loads(options).values():
            runners = {
                name: partial(_round, ask, clients, lengths, **size) for name, ask in ((OURS, through), (PEER, direct))
            }
            yield contest(
                "gateway", f"image, {clients} at once", "images/s", len(lengths), runners, compare, options.rounds
            )


def _text(options: Options) -> Iterator[Figure]:
    with serving("text", DEFAULT_MODEL, options, gateway=True) as ours:
        through = partial(complete, ours)

        def direct(prompt: str, stream: bool, **parameters: Any) -> str:
            if stream:
                return "".join(event.text for event in ours.client.stream("text", prompt, **parameters))
            return ours.client.text(prompt, **parameters).text

        compare, tokens = partial(work.compare_texts, options), options.tokens
        for stream in (False, True):
            for clients in (options.clients, 1):
                runners = {
                    name: partial(
                        _round, ask, clients, [tokens] * clients, stream=stream, **work.text_parameters(tokens)
                    )
                    for name, ask in ((OURS, through), (PEER, direct))
                }
                name = f"text, {clients} at once{', streamed' * stream}"
                yield contest("gateway", name, "tokens/s", clients * tokens, runners, compare, options.rounds)


def run(options: Options) -> Iterator[Figure]:
    for part in options.parts:
        yield from (_image if part == "image" else _text)(options)
