"""Compares `omni batch` with callers that keep a fixed number of the same requests in flight at the same gateway."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from omni_backend.bench.contest import OURS, Disagreement, Figure, Runner, contest
from omni_backend.bench.host import tiny_model
from omni_backend.bench.map import callers_for, parameters_of_round, prompts_of_round
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.errors import StartError

ROUTE = "/v1/completions"
PromptTokens = list[int]  # each response's number of prompt tokens, which shows whether it answers its own request


def run(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or tiny_model(Path(folder))
        with serving("text", model, options, gateway=True) as ours:
            url = ours.server.addresses.url("openai")
            runners: dict[str, Runner] = {OURS: partial(_with_batch, url, options)}
            for callers in callers_for(ours.client):
                runners[f"{callers} aiohttp callers"] = partial(_with_callers, url, callers, options)
            yield contest(
                suite="batch",
                work=f"{options.prompts} prompts, {options.tokens} tokens out, {options.model or 'a tiny model'}",
                unit="requests/s",
                amount=options.prompts,
                runners=runners,
                compare=_compare,
                rounds=options.rounds,
            )


def _bodies(options: Options, number: int) -> list[dict[str, Any]]:
    parameters = parameters_of_round(options)
    return [{"prompt": prompt, **parameters} for prompt in prompts_of_round(options, number)]


def _with_batch(url: str, options: Options, number: int) -> PromptTokens:
    """Runs the command as a user does. Its start, and writing and reading the files, count towards its time."""
    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder, "requests.jsonl")
        results = Path(folder, "results.jsonl")
        with requests.open("w") as file:
            for index, body in enumerate(_bodies(options, number)):
                print(json.dumps({"custom_id": str(index), "method": "POST", "url": ROUTE, "body": body}), file=file)
        command = [sys.executable, "-P", "-m", "omni_backend.launch", "batch", str(requests), "-o", str(results)]
        done = subprocess.run([*command, "--url", url], capture_output=True, text=True)
        if done.returncode:
            raise StartError(f"omni batch failed: {done.stderr.splitlines()[-1]}")
        with results.open() as file:
            return [_prompt_tokens(json.loads(line)["response"]["body"]) for line in file]


def _with_callers(url: str, callers: int, options: Options, number: int) -> PromptTokens:
    bodies = _bodies(options, number)
    prompt_tokens = [0] * len(bodies)
    unsent = enumerate(bodies)

    async def call(session: aiohttp.ClientSession) -> None:
        for index, body in unsent:
            async with session.post(url + ROUTE, json=body) as response:
                prompt_tokens[index] = _prompt_tokens(await response.json())

    async def call_all() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(call(session) for _ in range(callers)))

    asyncio.run(call_all())
    return prompt_tokens


def _prompt_tokens(body: dict[str, Any]) -> int:
    if "error" in body:
        raise StartError(f"a request failed: {body['error']['message']}")
    return body["usage"]["prompt_tokens"]


def _compare(ours: list[PromptTokens], theirs: list[PromptTokens]) -> str:
    if ours != theirs:
        raise Disagreement("a result is missing or out of order")
    return "none lost, and all in order"
