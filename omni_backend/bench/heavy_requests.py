"""Makes the requests that the interference suite sends beside a stream. Each strains another part of the server."""

import asyncio
import base64
import io
import json
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
from PIL import Image

from omni_backend.config.settings import DEFAULT_MODEL

Json = dict[str, Any]

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
END_OF_TURN = 2  # the default model's token
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Case:
    work: str
    bodies: Callable[[], list[Json]]  # for /v1/chat/completions, all sent at once
    model: str = DEFAULT_MODEL


def _chat(content: object, **fields: object) -> Json:
    """Returns a request that nothing in the prefix cache can shorten."""
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 4, "cache_salt": secrets.token_hex(8), **fields}


def _many_parts() -> list[Json]:
    return [_chat([{"type": "text", "text": "word " * 98}] * 60_000)]


def _patterns(count: int) -> Json:
    """Returns a schema that no other request has, and whose compiling takes cubic time."""
    prefix = secrets.token_hex(4)
    return {"type": "object", "patternProperties": {f"^{prefix}{number}_[a-z]+$": {} for number in range(count)}}


def _large_schemas() -> list[Json]:
    return [_chat("Hi", structured_outputs={"json": _patterns(1500)}, timeout=2) for _ in range(4)]


def _slow_schemas() -> list[Json]:
    schemas = [{"anyOf": [_patterns(64) for _ in range(50)]} for _ in range(4)]
    return [_chat("Hi", structured_outputs={"json": schema}, timeout=2) for schema in schemas]


def _wide_image() -> list[Json]:
    file = io.BytesIO()
    Image.new("RGB", (320, 80), "red").save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [_chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}])]


def _long_prompt() -> list[Json]:
    return [_chat(" word" * 3900)]


def _many_tools() -> list[Json]:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    functions = [{"name": f"tool_{number}", "parameters": parameters} for number in range(128)]
    tools = [{"type": "function", "function": function} for function in functions]
    return [_chat("Hi", tools=tools, tool_choice="required")]


def _ambiguous_grammar() -> list[Json]:
    grammar = "start: e\ne: e e | /[a-z ]/"
    never_ending = {END_OF_TURN: -100}
    return [_chat("Hi", structured_outputs={"grammar": grammar}, n=4, max_tokens=40, seed=0, logit_bias=never_ending)]


def _burst() -> list[Json]:
    return [_chat("Hi", max_tokens=1, cache_salt="") for _ in range(1500)]


CASES = {
    "parts": Case("one message of 60,000 parts, 31 MB", _many_parts),
    "schemas": Case("four schemas of 1,500 patternProperties", _large_schemas),
    "compiling": Case("four schemas that compile until their timeout", _slow_schemas),
    "image": Case("a 320x80 image to SmolVLM", _wide_image, VISION_MODEL),
    "prompt": Case("a prompt of 3,900 tokens", _long_prompt),
    "tools": Case("128 tools", _many_tools),
    "grammar": Case("an ambiguous grammar, with n=4", _ambiguous_grammar),
    "burst": Case("1,500 clients at once", _burst),
}


def send(url: str, case: str) -> Counter[str]:
    """Sends a case's requests, each on a connection of its own. Returns how many got each status or error."""
    bodies = [json.dumps(body).encode() for body in CASES[case].bodies()]
    return asyncio.run(_send_all(f"{url}/v1/chat/completions", bodies))


async def _send_all(url: str, bodies: list[bytes]) -> Counter[str]:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session:
        return Counter(await asyncio.gather(*(_outcome(session, url, body) for body in bodies)))


async def _outcome(session: aiohttp.ClientSession, url: str, body: bytes) -> str:
    try:
        async with session.post(url, data=io.BytesIO(body), headers={"Content-Type": "application/json"}) as response:
            await response.read()
            return str(response.status)
    except TimeoutError:
        return "no answer"
    except aiohttp.ClientError:
        return "connection lost"
