"""The text suite: greedy text through the real server, beside llama.cpp and transformers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.llama import llama_cpp
from omni_backend.bench.options import Options
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import compare_texts, prompts, text_parameters, token_cost
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

Generate = Callable[[list[list[int]]], list[list[int]]]


def write(client: Client, clients: int, options: Options, number: int) -> list[str]:
    texts = prompts(number, [options.tokens] * clients)
    return from_clients(clients, lambda text: client.text(text, **text_parameters(options.tokens)).text, texts)


def run(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(options.model or DEFAULT_MODEL).folder
    with serving("text", folder, options) as ours:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, options.dtype)).to(
            options.device
        )
        model.generation_config.eos_token_id = None

        def stock(batch: list[list[int]]) -> list[list[int]]:
            inputs = torch.tensor(batch, device=options.device)
            mask, more = torch.ones_like(inputs), {"do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
            output = model.generate(inputs, attention_mask=mask, max_new_tokens=options.tokens, **more)
            return output[:, inputs.shape[1] :].tolist()

        def theirs(generate: Generate, clients: int, number: int) -> list[str]:
            batch = tokenizer(prompts(number, [options.tokens] * clients)).input_ids
            return tokenizer.batch_decode(generate(batch), skip_special_tokens=True)

        for part in options.parts:
            clients = options.clients if part == "throughput" else 1
            with ExitStack() as stack:
                llama = stack.enter_context(llama_cpp(model, clients, options))
                runners = {
                    OURS: partial(write, ours.client, clients, options),
                    "llama.cpp": partial(theirs, llama, clients) if llama else None,
                    "transformers": partial(theirs, stock, clients),
                }
                work = f"{options.tokens} tokens in and out, {clients} client{'s' * (clients > 1)}"
                cost = partial(token_cost, folder, clients, options.tokens, options.tokens, options)
                costs = {name: cost(ours=name == OURS) for name in (runners if not options.settings else [OURS])}
                amount, compare = clients * options.tokens, partial(compare_texts, options)
                yield contest("text", work, "tokens/s", amount, runners, compare, options.rounds, costs)
