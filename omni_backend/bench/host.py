"""Measures the time that our own code takes for each token, with a model that takes almost none."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from omni_backend.bench import published
from omni_backend.bench.contest import OURS, Disagreement, Figure, contest, no_remark
from omni_backend.bench.gateway import complete
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, Serving, from_clients, read_counter, serving, serving_peer
from omni_backend.bench.work import prompts
from omni_backend.metrics import BATCH_SIZE
from omni_backend.models.stand_in import ARCHITECTURE
from omni_client import Client

PROMPT_WORDS = 16
VOCABULARY = 320
SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9, "ignore_eos": True}
STEP_SECONDS = 0.01  # the time of one step on the simulated device
BUSY_CLIENTS = 128
DESCRIPTIONS = {"whole": "not streamed", "streamed": "streamed", "gateway": "streamed through the gateway"}

Send = Callable[[int, str], str]  # sends one request, given its max_tokens and prompt, and returns the text


def tiny_model(folder: Path, window: int | None = None) -> Path:
    """Saves a model with one layer of width 64. Each of its tokens is a word."""
    config = AutoConfig.for_model(
        "mistral",
        num_hidden_layers=1,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=4,
        sliding_window=window,
        vocab_size=VOCABULARY,
        max_position_embeddings=1 << 15,
    )
    config.save_pretrained(folder)
    save_file(AutoModelForCausalLM.from_config(config).state_dict(), folder / "model.safetensors")
    published.write_tokenizer(folder, vocabulary=VOCABULARY)
    return folder


def _unstreamed(client: Client, tokens: int, prompt: str) -> str:
    return client.text(prompt, max_tokens=tokens, **SAMPLING).text


def _streamed(client: Client, tokens: int, prompt: str) -> str:
    return "".join(event.text for event in client.stream("text", prompt, max_tokens=tokens, **SAMPLING))


def _through_gateway(ours: Serving, tokens: int, prompt: str) -> str:
    return complete(ours, prompt, max_tokens=tokens, stream=True, **SAMPLING)


GRPC_PARTS = {"whole": _unstreamed, "streamed": _streamed}


def _round(send: Send, clients: int, tokens: int, number: int) -> int:
    """Runs one round, and returns how many words were generated."""
    texts = from_clients(clients, partial(send, tokens), prompts(number, [PROMPT_WORDS] * clients))
    words = sum(len(text.split()) for text in texts)
    expected = len(texts) * tokens
    if not 0.9 * expected <= words <= expected:  # a few of the tokens are special ones, which have no text
        raise Disagreement(f"{len(texts)} answers of {tokens} tokens had {words} words")
    return words


def _rates(folder: Path, options: Options) -> Iterator[Figure]:
    setting = f"max_num_seqs={options.clients}"
    with (
        serving("text", folder, options, setting, gateway="gateway" in options.parts) as ours,
        serving_peer("text", folder, options, setting) as peer,
    ):
        for part in options.parts:
            senders: dict[str, Send] = {}
            if part == "gateway":
                senders[OURS] = partial(_through_gateway, ours)
                senders["gRPC"] = partial(_streamed, ours.client)
            elif part in GRPC_PARTS:
                senders[OURS] = partial(GRPC_PARTS[part], ours.client)
                if peer:
                    senders[PEER] = partial(GRPC_PARTS[part], peer)
            else:
                continue
            yield contest(
                suite="host",
                work=f"{options.clients} clients, {options.tokens} tokens with top_p, {DESCRIPTIONS[part]}",
                unit="tokens/s",
                amount=options.clients * options.tokens,
                runners={
                    name: partial(_round, send, options.clients, options.tokens) for name, send in senders.items()
                },
                compare=no_remark,
                rounds=options.rounds,
            )


def _steps_so_far(ours: Serving) -> float:
    return read_counter(ours, f"{BATCH_SIZE.name}_count")


def _busy_percent(ours: Serving, send: Send, clients: int, tokens: int, number: int) -> float:
    """Returns for how much of one round the stand-in device was busy. The round's ramps up and down are included."""
    steps_before = _steps_so_far(ours)
    started = time.perf_counter()
    _round(send, clients, tokens, number)
    seconds = time.perf_counter() - started
    steps = _steps_so_far(ours) - steps_before
    return 100 * steps * STEP_SECONDS / seconds


def _busy(folder: Path, options: Options) -> Iterator[Figure]:
    tiny_model(folder / "model", window=1)  # reading the pages would be the device's work, and not the host's
    published.write_configs(folder, {"config.json": {"model_type": ARCHITECTURE, "step_seconds": STEP_SECONDS}})
    clients = min(options.clients, BUSY_CLIENTS)
    tokens = 4 * options.tokens
    device = f"a stand-in device with steps of {1000 * STEP_SECONDS:g} ms"
    with serving("text", folder, options, f"max_num_seqs={clients}", "cpu_threads=1") as ours:
        for part, send in GRPC_PARTS.items():
            measure = partial(_busy_percent, ours, partial(send, ours.client), clients, tokens)
            measure(0)  # warms up
            percents = [measure(number) for number in range(1, options.rounds + 1)]
            yield Figure(
                suite="host",
                work=f"{device}, {clients} clients, {tokens} tokens, {DESCRIPTIONS[part]}",
                unit="% busy",
                rates={OURS: statistics.median(percents)},
                spread={OURS: (min(percents), max(percents))},
            )


def run(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        if set(options.parts) - {"busy"}:
            yield from _rates(tiny_model(Path(name, "plain")), options)
        if "busy" in options.parts:
            yield from _busy(Path(name), options)
