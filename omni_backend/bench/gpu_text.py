"""Measures text generation for the gpu suite. No peer runs beside it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omni_backend.bench import published
from omni_backend.bench.contest import Cost, Figure, Timed
from omni_backend.bench.machine import placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import profiled_server
from omni_backend.bench.serving import from_clients
from omni_backend.bench.work import counted, prompts
from omni_backend.kv.states import STATE_ITEM_BYTES
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

SETTINGS = ("load_format=dummy", "max_model_len=4096", "max_num_seqs=64", "request_timeout=240")
PROFILED_TOKENS = 64


class Load(NamedTuple):
    clients: int
    input_tokens: int
    output_tokens: int

    def prompts(self, number: int) -> list[str]:
        return prompts(number + 1, [self.input_tokens] * self.clients)  # so that even the warm-up has all clients


def _one_client_and_many(options: Options) -> list[Load]:
    return [Load(1, 8, 8), Load(2, 8, 8)] if options.small else [Load(1, 128, 128), Load(64, 960, 256)]


def dense(folder: Path, options: Options) -> Iterator[Figure]:
    yield from _decoding("Qwen3-8B", published.qwen3_8b(folder, options.small), _one_client_and_many(options), options)


def transformers(folder: Path, options: Options) -> Iterator[Figure]:
    """Does the work of `dense` on the transformers backend, so that the two can be compared."""
    options = replace(options, settings=("model_impl=transformers", *options.settings))
    folder = published.qwen3_8b(folder, options.small)
    yield from _decoding("Qwen3-8B on the transformers backend", folder, _one_client_and_many(options), options)


def awq(folder: Path, options: Options) -> Iterator[Figure]:
    loads = [Load(1, 8, 8), Load(2, 8, 8)] if options.small else [Load(1, 128, 128), Load(16, 128, 128)]
    yield from _decoding("Qwen3-8B in AWQ", published.qwen3_8b_awq(folder, options.small), loads, options)


def experts(folder: Path, options: Options) -> Iterator[Figure]:
    loads = [Load(2, 8, 8)] if options.small else [Load(10, 2048, 1024)]
    yield from _decoding("Qwen3-30B-A3B", published.qwen3_30b(folder, options.small), loads, options)


def recurrent(folder: Path, options: Options) -> Iterator[Figure]:
    folder = published.qwen3_5_9b(folder, options.small)
    yield from _decoding("Qwen3.5-9B", folder, _one_client_and_many(options), options, _recurrent_step_cost)


def _decoding(
    name: str, folder: Path, loads: list[Load], options: Options, step_cost: Callable[..., Cost] | None = None
) -> Iterator[Figure]:
    step_cost = step_cost or _step_cost
    config = Checkpoint(folder).read_json("config.json")
    with profiled_server("text", folder, options, *SETTINGS) as server:
        for load in loads:
            sizes = f"{load.input_tokens} in and {load.output_tokens} out"
            yield server.contest(
                work=f"{name}, {counted(load.clients, 'client')}, {sizes}, a token",
                unit="ms",
                amount=load.output_tokens - 1,
                ours=partial(_time_decoding, load),
                cost=step_cost(config, load, options),
                profiled=partial(_only_decode, server.client, load),
            )


def _time_decoding(load: Load, client: Client, number: int) -> Timed:
    """Times a round without its prefill, by subtracting a round that generates only each first token."""

    def seconds(max_tokens: int) -> float:
        send = partial(client.text, max_tokens=max_tokens, ignore_eos=True, cache_salt=f"{number} {max_tokens}")
        started = time.perf_counter()
        from_clients(load.clients, send, load.prompts(number))
        return time.perf_counter() - started

    return Timed(max(seconds(load.output_tokens) - seconds(1), 1e-6))


def _only_decode(unprofiled: Client, load: Load, client: Client, number: int) -> None:
    """Runs the round to profile. Unprofiled requests first put its prompts into the prefix cache."""
    texts = load.prompts(number)
    from_clients(load.clients, partial(unprofiled.text, max_tokens=1), texts)
    max_tokens = min(load.output_tokens, PROFILED_TOKENS)
    from_clients(load.clients, partial(client.text, max_tokens=max_tokens, ignore_eos=True), texts)


def _step_cost(config: dict[str, Any], load: Load, options: Options) -> Cost:
    """Returns the bytes that a decode step must read, if the tokens choose their experts at random."""
    width = config["hidden_size"]
    kv_heads = config["num_key_value_heads"]
    intermediate = config["intermediate_size"]
    if config.get("num_experts"):
        unused_share = (1 - config["num_experts_per_tok"] / config["num_experts"]) ** load.clients
        intermediate = config["moe_intermediate_size"] * config["num_experts"] * (1 - unused_share)
    attention_weights = 2 * config["head_dim"] * width * (config["num_attention_heads"] + kv_heads)
    mlp_weights = 3 * width * intermediate
    mean_length = load.input_tokens + load.output_tokens // 2
    kv_values = 2 * config["head_dim"] * kv_heads * load.clients * mean_length
    itemsize = placement_of(options).dtype.itemsize
    weight_bytes = itemsize
    if quantization := config.get("quantization_config"):  # each group also has a float16 scale and a zero point
        weight_bytes = quantization["bits"] / 8 + 2.5 / quantization["group_size"]
    layer_bytes = (attention_weights + mlp_weights) * weight_bytes + kv_values * itemsize
    return Cost(bytes=config["num_hidden_layers"] * layer_bytes + config["vocab_size"] * width * itemsize)


def _recurrent_step_cost(config: dict[str, Any], load: Load, options: Options) -> Cost:
    """Returns the bytes that a decode step of Qwen3.5 must move. It reads each sequence's state, and writes it."""
    width = config["hidden_size"]
    recurrent_layers = config["layer_types"].count("linear_attention")
    attention_layers = config["num_hidden_layers"] - recurrent_layers

    q_size = config["num_attention_heads"] * config["head_dim"]
    kv_size = config["num_key_value_heads"] * config["head_dim"]
    attention_weights = width * (3 * q_size + 2 * kv_size)  # the gate and the output are as wide as the queries
    kv_values = 2 * kv_size * load.clients * (load.input_tokens + load.output_tokens // 2)

    key_size = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    value_size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    recurrent_weights = width * (2 * key_size + 3 * value_size)
    conv_values = (config["linear_conv_kernel_dim"] - 1) * (2 * key_size + value_size)
    state_values = recurrent_layers * (config["linear_key_head_dim"] * value_size + conv_values)

    values = config["vocab_size"] * width + config["num_hidden_layers"] * 3 * width * config["intermediate_size"]
    values += attention_layers * (attention_weights + kv_values) + recurrent_layers * recurrent_weights
    state_bytes = 2 * load.clients * state_values * STATE_ITEM_BYTES
    return Cost(bytes=values * placement_of(options).dtype.itemsize + state_bytes)


PARTS = {
    "dense": dense,
    "transformers": transformers,
    "awq": awq,
    "experts": experts,
    "recurrent": recurrent,
}
