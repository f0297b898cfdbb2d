"""The gpu suite's parts that write and speak. No peer runs beside them."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from omni_backend.bench import published
from omni_backend.bench.contest import Cost, Disagreement, Figure, Timed
from omni_backend.bench.machine import placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import profiled_server
from omni_backend.bench.serving import from_clients
from omni_backend.bench.work import prompts
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

SETTINGS = ("load_format=dummy", "max_model_len=4096", "max_num_seqs=64", "request_timeout=240")
VOICE_WORDS = 20
PROFILED_TOKENS = 64


def dense(folder: Path, options: Options) -> Iterator[Figure]:
    loads = [(1, 8, 8), (2, 8, 8)] if options.small else [(1, 128, 128), (64, 960, 256)]
    yield from _decoding("Qwen3-8B", published.qwen3_8b(folder, options.small), loads, options)


def experts(folder: Path, options: Options) -> Iterator[Figure]:
    loads = [(2, 8, 8)] if options.small else [(10, 2048, 1024)]
    yield from _decoding("Qwen3-30B-A3B", published.qwen3_30b(folder, options.small), loads, options)


def _decoding(name: str, folder: Path, loads: list[tuple[int, int, int]], options: Options) -> Iterator[Figure]:
    """Each load is its clients, and their tokens in and out.

    A token's time is the difference between a round and one of only its first tokens, for each further token.
    """

    def timed(clients: int, given: int, wanted: int, client: Client, number: int) -> Timed:
        def seconds(tokens: int) -> float:
            ask = partial(client.text, max_tokens=tokens, ignore_eos=True, cache_salt=f"{number} {tokens}")
            started = time.perf_counter()
            from_clients(clients, ask, prompts(number + 1, [given] * clients))
            return time.perf_counter() - started

        return Timed(max(seconds(wanted) - seconds(1), 1e-6))

    def only_decodes(unprofiled: Client, clients: int, given: int, wanted: int, client: Client, number: int) -> None:
        """The round to profile. Its prompts are put into the prefix cache first, by requests that are not profiled."""
        asked = prompts(number + 1, [given] * clients)
        from_clients(clients, partial(unprofiled.text, max_tokens=1), asked)
        from_clients(clients, partial(client.text, max_tokens=min(wanted, PROFILED_TOKENS), ignore_eos=True), asked)

    config = Checkpoint(folder).read_json("config.json")
    with profiled_server("text", folder, options, *SETTINGS) as server:
        for clients, given, wanted in loads:
            work = f"{name}, {clients} client{'s' * (clients > 1)}, {given} in and {wanted} out, a token"
            cost = _step_cost(config, clients, given + wanted // 2, options)
            ours = partial(timed, clients, given, wanted)
            profiled = partial(only_decodes, server.client, clients, given, wanted)
            yield server.contest(work, "ms", wanted - 1, ours, cost, profiled=profiled)


def _step_cost(config: dict[str, Any], clients: int, keys: int, options: Options) -> Cost:
    """The bytes that it must read, if the tokens choose their experts at random."""
    width, heads = config["hidden_size"], config["num_attention_heads"] + config["num_key_value_heads"]
    inner = config["intermediate_size"]
    if count := config.get("num_experts"):
        inner = config["moe_intermediate_size"] * count * (1 - (1 - config["num_experts_per_tok"] / count) ** clients)
    layer = (
        2 * config["head_dim"] * (width * heads + clients * keys * config["num_key_value_heads"]) + 3 * width * inner
    )
    values = config["num_hidden_layers"] * layer + config["vocab_size"] * width
    return Cost(bytes=values * placement_of(options).dtype.itemsize)


def voice(folder: Path, options: Options) -> Iterator[Figure]:
    def first_audio(client: Client, prompt: str) -> float:
        started = time.perf_counter()
        sizes: dict[str, Any] = {"max_tokens": 32, "ignore_eos": True, "max_audio_tokens": 8 if options.small else 50}
        heard = [time.perf_counter() for event in client.stream("speech", prompt, **sizes) if event.sample_rate]
        if not heard:
            raise Disagreement("an answer had no audio")
        return heard[0] - started

    def timed(callers: int, client: Client, number: int) -> Timed:
        asked = prompts(number + 1, [VOICE_WORDS] * callers)
        return Timed(statistics.mean(from_clients(callers, partial(first_audio, client), asked)))

    with profiled_server("speech", published.qwen3_omni(folder, options.small), options, *SETTINGS) as server:
        for callers in (1, 2 if options.small else 16):
            work = f"Qwen3-Omni, {callers} caller{'s' * (callers > 1)}, the mean time to the first audio"
            yield server.contest(work, "ms", 1, partial(timed, callers))
