"""Compares greedy decoding under `quantization: int4` in the real server with llama.cpp's Q4_0."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni_backend.bench.contest import OURS, Figure, contest, no_remark
from omni_backend.bench.llama import llama_cpp
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.bench.text import generate_texts
from omni_backend.bench.work import counted, prompts, token_cost
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

LLAMA_Q4_0 = "llama.cpp, Q4_0"


def run(options: Options) -> Iterator[Figure]:
    options = replace(options, settings=("quantization=int4", *options.settings))
    folder = Checkpoint.locate(options.model or DEFAULT_MODEL).folder
    client_counts = {"throughput": options.clients, "latency": 1}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    with serving("text", folder, options) as ours:
        for part in options.parts:
            yield _beside_llama_cpp(ours.client, model, folder, client_counts[part], options)


def _beside_llama_cpp(ours: Client, model: Any, folder: Path, clients: int, options: Options) -> Figure:
    """The two round differently, so their texts are not compared. The suite `quality` measures what we lose."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    with llama_cpp(model, torch.float16, clients, options, in_q4_0=True) as generate:

        def theirs(number: int) -> list[str]:
            assert generate is not None
            batch = tokenizer(prompts(number, [options.tokens] * clients)).input_ids
            return tokenizer.batch_decode(generate(batch), skip_special_tokens=True)

        our_round = partial(generate_texts, ours, clients, options)
        cost = token_cost(folder, clients, options.tokens, options.tokens, options)
        return contest(
            suite="int4",
            work=f"{options.tokens} tokens in and out, {counted(clients, 'client')}",
            unit="tokens/s",
            amount=clients * options.tokens,
            runners={OURS: our_round, LLAMA_Q4_0: theirs if generate else None},
            compare=no_remark,
            rounds=options.rounds,
            costs={OURS: cost, LLAMA_Q4_0: cost},
        )
