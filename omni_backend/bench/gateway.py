"""Compares OpenAI's routes with gRPC to the same server, on the requests of the image and text suites."""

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
# Both sides send the same prompts to one server. A new salt in each round keeps its prefix cache from helping either.
_salts = map(str, count())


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
    chunks = [body]
    if stream:
        chunks = [line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: {")]
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


def _round(send: Callable[..., Any], clients: int, lengths: list[int], number: int, **parameters: Any) -> list[Any]:
    send_prompt = partial(send, seed=number, cache_salt=next(_salts), **parameters)
    return from_clients(clients, send_prompt, work.prompts(number, lengths))


def _image(options: Options) -> Iterator[Figure]:
    with work.omnigen(options) as folder, serving("image", folder, options, gateway=True) as ours:

        def over_http(prompt: str, **parameters: Any) -> Image.Image:
            answer = json.loads(_post(ours, "images/generations", model="image", prompt=prompt, **parameters))
            return Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))

        def over_grpc(prompt: str, **parameters: Any) -> Image.Image:
            return ours.client.image(prompt, **parameters).images[0]

        parameters = work.image_parameters(options.size, options.steps)
        for clients, lengths, _ in work.image_loads(options).values():
            runners = {
                OURS: partial(_round, over_http, clients, lengths, **parameters),
                PEER: partial(_round, over_grpc, clients, lengths, **parameters),
            }
            yield contest(
                suite="gateway",
                work=f"image, {clients} at once",
                unit="images/s",
                amount=len(lengths),
                runners=runners,
                compare=partial(work.compare_images, options),
                rounds=options.rounds,
            )


def _text(options: Options) -> Iterator[Figure]:
    with serving("text", DEFAULT_MODEL, options, gateway=True) as ours:

        def over_grpc(prompt: str, stream: bool, **parameters: Any) -> str:
            if stream:
                return "".join(event.text for event in ours.client.stream("text", prompt, **parameters))
            return ours.client.text(prompt, **parameters).text

        for stream in (False, True):
            parameters = work.text_parameters(options.tokens) | {"stream": stream}
            suffix = ", streamed" if stream else ""
            for clients in (options.clients, 1):
                lengths = [options.tokens] * clients
                runners = {
                    OURS: partial(_round, partial(complete, ours), clients, lengths, **parameters),
                    PEER: partial(_round, over_grpc, clients, lengths, **parameters),
                }
                yield contest(
                    suite="gateway",
                    work=f"text, {clients} at once{suffix}",
                    unit="tokens/s",
                    amount=clients * options.tokens,
                    runners=runners,
                    compare=partial(work.compare_texts, options),
                    rounds=options.rounds,
                )


def run(options: Options) -> Iterator[Figure]:
    parts = {"image": _image, "text": _text}
    for part in options.parts:
        yield from parts[part](options)
