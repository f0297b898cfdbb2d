"""Compares greedy decoding in the real server with llama.cpp and transformers.

It also measures what a LoRA adapter costs, and what the transformers backend costs beside our own model.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni_backend.bench.adapter import save_random_adapter
from omni_backend.bench.contest import OURS, Figure, Runner, contest
from omni_backend.bench.llama import llama_cpp
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, from_clients, serving, serving_peer
from omni_backend.bench.work import compare_texts, count_same_texts, counted, prompts, text_parameters, token_cost
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

ADAPTER_NAME = "bench"
ADAPTER_RANK = 16
LLAMA_F16 = "llama.cpp, f16"
Generate = Callable[[list[list[int]]], list[list[int]]]  # from the prompts' tokens to the generated ones


def generate_texts(client: Client, clients: int, options: Options, number: int, **more: Any) -> list[str]:
    """Runs one round, in which each client sends one request."""
    parameters = text_parameters(options.tokens) | more
    texts = prompts(number, [options.tokens] * clients)
    return from_clients(clients, lambda text: client.text(text, **parameters).text, texts)


def run(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(options.model or DEFAULT_MODEL).folder
    client_counts = {"throughput": options.clients, "latency": 1}
    loads = [client_counts[part] for part in options.parts if part in client_counts]
    with serving("text", folder, options) as ours:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, options.dtype))
        model.to(options.device)
        model.generation_config.eos_token_id = None
        if loads:
            with serving_peer("text", folder, options) as peer:
                for clients in loads:
                    yield _beside_peers(ours.client, peer, model, folder, clients, options)
        if "adapter" in options.parts:
            yield from _with_adapter(ours.client, model, folder, options)
        if "backend" in options.parts:
            yield from _with_transformers_backend(ours.client, folder, options)


def _describe(clients: int, options: Options) -> str:
    return f"{options.tokens} tokens in and out, {counted(clients, 'client')}"


def _beside_peers(
    ours: Client, peer: Client | None, model: Any, folder: Path, clients: int, options: Options
) -> Figure:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)

    def library_round(generate: Generate, number: int) -> list[str]:
        batch = tokenizer(prompts(number, [options.tokens] * clients)).input_ids
        return tokenizer.batch_decode(generate(batch), skip_special_tokens=True)

    runners: dict[str, Runner | None] = {OURS: partial(generate_texts, ours, clients, options)}
    if peer:
        runners[PEER] = partial(generate_texts, peer, clients, options)
    with ExitStack() as stack:
        if "llama.cpp" not in options.skip:
            for name, dtype in (("llama.cpp", model.dtype), (LLAMA_F16, torch.float16)):
                llama = stack.enter_context(llama_cpp(model, dtype, clients, options))
                runners[name] = partial(library_round, llama) if llama else None
        if "transformers" not in options.skip:
            runners["transformers"] = partial(library_round, partial(_transformers_generate, model, options))

        cost = partial(token_cost, folder, clients, options.tokens, options.tokens, options)
        costs = {OURS: cost()}
        if not options.settings:
            costs |= dict.fromkeys(("llama.cpp", "transformers"), cost(ours=False))
        return contest(
            suite="text",
            work=_describe(clients, options),
            unit="tokens/s",
            amount=clients * options.tokens,
            runners=runners,
            compare=partial(compare_texts, options),
            rounds=options.rounds,
            costs={name: cost for name, cost in costs.items() if name in runners},
            compare_by_peer={LLAMA_F16: count_same_texts},  # f16 rounds differently, so its texts may differ
        )


def _transformers_generate(model: Any, options: Options, batch: list[list[int]]) -> list[list[int]]:
    inputs = torch.tensor(batch, device=options.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=options.tokens,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,
    )
    return output[:, inputs.shape[1] :].tolist()


def _with_adapter(plain: Client, model: Any, folder: Path, options: Options) -> Iterator[Figure]:
    """Compares requests that use an adapter with those to `plain`, whose server has no adapter at all."""

    def run_round(client: Client, clients: int, number: int, **more: Any) -> list[str]:
        # The other parts have left their rounds' prompts in the prefix cache of `plain`, so these rounds take new ones.
        return generate_texts(client, clients, options, options.rounds + 1 + number, **more)

    with tempfile.TemporaryDirectory() as adapter:
        save_random_adapter(model, Path(adapter), ADAPTER_RANK)
        with serving("text", folder, options, f"lora_modules.{ADAPTER_NAME}={adapter}") as adapted:
            for clients in (options.clients, 1):
                runners = {
                    OURS: partial(run_round, adapted.client, clients, lora=ADAPTER_NAME),
                    "no adapter": partial(run_round, plain, clients),
                }
                yield contest(
                    suite="text",
                    work=f"{_describe(clients, options)}, an adapter of rank {ADAPTER_RANK}",
                    unit="tokens/s",
                    amount=clients * options.tokens,
                    runners=runners,
                    compare=count_same_texts,
                    rounds=options.rounds,
                )


def _with_transformers_backend(native: Client, folder: Path, options: Options) -> Iterator[Figure]:
    """Compares the checkpoint in the transformers backend with `native`, whose server runs our own model of it."""

    def run_round(client: Client, clients: int, number: int) -> list[str]:
        # Only `native` has other parts' prompts in its prefix cache. With a salt, neither server finds any.
        return generate_texts(client, clients, options, number, cache_salt=f"backend-{clients}-{number}")

    with serving("text", folder, options, "model_impl=transformers") as backend:
        for clients in (options.clients, 1):
            runners = {
                OURS: partial(run_round, backend.client, clients),
                "our own model": partial(run_round, native, clients),
            }
            yield contest(
                suite="text",
                work=f"{_describe(clients, options)}, model_impl=transformers",
                unit="tokens/s",
                amount=clients * options.tokens,
                runners=runners,
                compare=partial(compare_texts, options),
                rounds=options.rounds,
            )
