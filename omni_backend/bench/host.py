"""The host suite: what our own code costs for each token, with a model that costs almost nothing."""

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
from omni_backend.bench.contest import OURS, Disagreement, Figure, contest
from omni_backend.bench.gateway import complete
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, Serving, from_clients, read_samples, serving, serving_peer
from omni_backend.bench.work import prompts
from omni_backend.metrics import BATCH_SIZE
from omni_backend.models.stand_in import ARCHITECTURE
from omni_client import Client

PROMPT_WORDS, VOCABULARY = 16, 320
SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9, "ignore_eos": True}
STEP_SECONDS, BUSY_CLIENTS = 0.01, 128


def tiny_model(folder: Path, window: int | None = None) -> Path:
    """One layer of width 64. Each of its tokens is a word."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    sizes["num_key_value_heads"] = 4
    config = AutoConfig.for_model(
        "mistral", sliding_window=window, vocab_size=VOCABULARY, max_position_embeddings=1 << 15, **sizes
    )
    config.save_pretrained(folder)
    save_file(AutoModelForCausalLM.from_config(config).state_dict(), folder / "model.safetensors")
    published.write_tokenizer(folder, vocabulary=VOCABULARY)
    return folder


def _whole(client: Client, tokens: int, prompt: str) -> str:
    return client.text(prompt, max_tokens=tokens, **SAMPLING).text


def _streamed(client: Client, tokens: int, prompt: str) -> str:
    return "".join(event.text for event in client.stream("text", prompt, max_tokens=tokens, **SAMPLING))


def _round(ask: Callable[[int, str], str], clients: int, tokens: int, number: int) -> int:
    """How many words came."""
    texts = from_clients(clients, partial(ask, tokens), prompts(number, [PROMPT_WORDS] * clients))
    words = sum(len(text.split()) for text in texts)
    if not 0.9 * len(texts) * tokens <= words <= len(texts) * tokens:  # a few of the tokens are special, and have none
        raise Disagreement(f"{len(texts)} answers of {tokens} tokens had {words} words")
    return words


def _rates(folder: Path, options: Options) -> Iterator[Figure]:
    settings, clients, tokens = [f"max_num_seqs={options.clients}"], options.clients, options.tokens
    with (
        serving("text", folder, options, *settings, gateway="gateway" in options.parts) as ours,
        serving_peer("text", folder, options, *settings) as peer,
    ):

        def through_the_gateway(tokens: int, prompt: str) -> str:
            return complete(ours, prompt, max_tokens=tokens, stream=True, **SAMPLING)

        def beside_the_peer(ask: Callable[[Client, int, str], str]) -> dict[str, Callable[[int, str], str]]:
            return {OURS: partial(ask, ours.client)} | ({PEER: partial(ask, peer)} if peer else {})

        parts: dict[str, tuple[str, dict[str, Callable[[int, str], str]]]] = {
            "whole": ("not streamed", beside_the_peer(_whole)),
            "streamed": ("streamed", beside_the_peer(_streamed)),
            "gateway": (
                "streamed through the gateway",
                {OURS: through_the_gateway, "gRPC": partial(_streamed, ours.client)},
            ),
        }
        for how, asks in (parts[part] for part in options.parts if part in parts):
            runners = {name: partial(_round, ask, clients, tokens) for name, ask in asks.items()}
            work = f"{clients} clients, {tokens} tokens with top_p, {how}"
            yield contest("host", work, "tokens/s", clients * tokens, runners, lambda *_: "", options.rounds)


def _busy_share(ours: Serving, ask: Callable[[int, str], str], clients: int, tokens: int, number: int) -> float:
    """Over a whole round, by the steps that the stage has counted. Its ramps up and down are in it."""

    def steps() -> float:
        time.sleep(0.3)  # the metrics lag
        url = f"{ours.server.addresses.url('metrics')}/metrics"
        return sum(sample.value for sample in read_samples(url, f"{BATCH_SIZE.name}_count"))

    before, started = steps(), time.perf_counter()
    _round(ask, clients, tokens, number)
    seconds = time.perf_counter() - started
    return (steps() - before) * STEP_SECONDS / seconds


def _busy(folder: Path, options: Options) -> Iterator[Figure]:
    tiny_model(folder / "model", window=1)  # reading the pages is the device's work
    published.write_configs(folder, {"config.json": {"model_type": ARCHITECTURE, "step_seconds": STEP_SECONDS}})
    clients, tokens = min(options.clients, BUSY_CLIENTS), 4 * options.tokens
    with serving("text", folder, options, f"max_num_seqs={clients}", "cpu_threads=1") as ours:
        for how, ask in (("not streamed", _whole), ("streamed", _streamed)):
            rounds = range(options.rounds + 1)
            shares = [100 * _busy_share(ours, partial(ask, ours.client), clients, tokens, each) for each in rounds][1:]
            work = (
                f"a stand-in device with steps of {1000 * STEP_SECONDS:g} ms, {clients} clients, {tokens} tokens, {how}"
            )
            yield Figure("host", work, "% busy", {OURS: statistics.median(shares)}, {OURS: (min(shares), max(shares))})


def run(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        if set(options.parts) - {"busy"}:
            yield from _rates(tiny_model(Path(name, "plain")), options)
        if "busy" in options.parts:
            yield from _busy(Path(name), options)
