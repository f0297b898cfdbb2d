"""The replicas suite: what a second replica gains, what routing by cache gains, and whether `omni plan` is right."""

import os
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import Serving, from_clients, pipeline_for, serving
from omni_backend.bench.text import generate_texts
from omni_backend.bench.work import (
    compare_images,
    compare_texts,
    generate_images,
    image_parameters,
    omnigen,
    prompts,
    text_parameters,
)
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.kv.layout import Layout
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.plan.measure import measure
from omni_backend.plan.prompts import random_prompt
from omni_backend.plan.search import Planner
from omni_client import Client

ONE, ONE_THREAD = "one replica", "cpu_threads=1"
IMAGE_PROMPT = 20  # tokens
WRITERS = 4  # text clients for each of --clients, since it takes a batch of texts to fill a core
# The shared prompts take one and a half pools, or two. So they fit in two replicas and not in one.
SHARED_PROMPTS, POOL_PROMPTS, ASKED, ROUTING_CLIENTS, BLOCK_SIZE = (12, 16), 8, 3, 4, 16


def run(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(DEFAULT_MODEL).folder
    if {"scaling", "plan"} & set(options.parts):
        with omnigen(options) as images:
            yield from _doubled("image", images, options)
        yield from _doubled("text", folder, options)
    if "routing" in options.parts:
        yield from (_routing(folder, count, options) for count in SHARED_PROMPTS)


def _doubled(kind: str, folder: Path, options: Options) -> Iterator[Figure]:
    """Both servers get the same requests from as many clients. The plan is compared with those very rounds."""
    ask: Callable[..., Any]
    compare: Callable[..., str]
    given: tuple[Any, ...]
    if kind == "image":
        stage, clients, length, each = "diffusion", options.clients, IMAGE_PROMPT, 1
        parameters, unit, compare = image_parameters(options.size, options.steps), "images/s", compare_images
        work = f"{options.size}x{options.size} in {options.steps} steps, {clients} clients"
        ask, given = generate_images, ([length] * clients, clients, options)
    else:
        stage, clients, length, each = "ar", WRITERS * options.clients, options.tokens, options.tokens
        parameters, unit, compare = text_parameters(options.tokens), "tokens/s", compare_texts
        work = f"{options.tokens} tokens in and out, {clients} clients"
        ask, given = generate_texts, (clients, options)
    settings = {OURS: (ONE_THREAD, f"stages.{stage}.num_replicas=2"), ONE: (ONE_THREAD,)}
    with serving(kind, folder, options, *settings[OURS]) as two, serving(kind, folder, options, *settings[ONE]) as one:
        _pin(two, f"{kind}_{stage}")
        _pin(one, f"{kind}_{stage}")
        runners = {OURS: partial(ask, two.client, *given), ONE: partial(ask, one.client, *given)}
        label, agree = f"{work}, two replicas", partial(compare, options)
        figure = contest("replicas", label, unit, clients * each, runners, agree, options.rounds)
    if "scaling" in options.parts:
        yield figure
    if "plan" in options.parts:
        batches = f"max_num_seqs={clients}"  # no larger one is needed, and timing it would take long
        times = measure(pipeline_for(kind, folder, options, ONE_THREAD, batches), length, parameters)
        for name, label in ((ONE, ONE), (OURS, "two replicas")):
            planner = Planner(pipeline_for(kind, folder, options, *settings[name]), times)
            predicted, measured = planner.with_clients(clients).rate * each, figure.rates[name]
            assert measured is not None
            rates: dict[str, float | None] = {OURS: measured, "omni plan": predicted}
            remarks = {"omni plan": f"the prediction is off by {predicted / measured - 1:+.0%}"}
            yield Figure("replicas", f"{work}, {label}", unit, rates, {OURS: figure.spread[name]}, remarks)


def _pin(served: Serving, model: str) -> None:
    """Gives each replica one core. `cpu_threads` alone would leave its VAE another."""
    cores = sorted(os.sched_getaffinity(0))
    with served.server.run.lives() as lives:
        stubs = [psutil.Process(life.resident.pid) for life in lives if life.model.startswith(model)]
    for index, stub in enumerate(stubs):
        for thread in (thread for process in (stub, *stub.children(recursive=True)) for thread in process.threads()):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {cores[index % len(cores)]})


def _routing(folder: Path, count: int, options: Options) -> Figure:
    """Each request is one of the shared prompts, at random, and a few words of its own. Round 0 fills the pools."""
    config, length = Checkpoint(folder).read_json("config.json"), 4 * options.tokens
    heads, channels = config["num_key_value_heads"], config["hidden_size"] // config["num_attention_heads"]
    layout = Layout(tuple(range(config["num_hidden_layers"])), heads, channels, BLOCK_SIZE, options.dtype)
    pages = POOL_PROMPTS * (length // BLOCK_SIZE + 1)
    pool = (f"kv_cache_memory_bytes={pages * layout.page_bytes}", f"max_model_len={length + BLOCK_SIZE}")
    settings = (*pool, f"block_size={BLOCK_SIZE}", ONE_THREAD, "num_replicas=2")
    shared, hits = prompts(1, [length] * count), dict[str, list[int]]()

    def ask(name: str, client: Client, number: int) -> list[str]:
        rng = random.Random(number)
        chosen = rng.choices(shared, k=ASKED * len(shared)) if number else shared
        texts = [f"{prompt} {random_prompt(rng, 4)}" for prompt in chosen]
        results = from_clients(ROUTING_CLIENTS, lambda text: client.text(text, **text_parameters(2)), texts)
        if number:
            hits.setdefault(name, []).append(sum(result.stats["stages"]["ar"]["cached_tokens"] for result in results))
        return [result.text for result in results]

    with (
        serving("text", folder, options, *settings, "routing=cache") as ours,
        serving("text", folder, options, *settings, "routing=round_robin") as theirs,
    ):
        runners = {name: partial(ask, name, each.client) for name, each in ((OURS, ours), ("round robin", theirs))}
        work = f"{count} shared prompts of {length} tokens, pools for {POOL_PROMPTS}, {ROUTING_CLIENTS} clients"
        amount, compare = ASKED * count, partial(compare_texts, options)
        timed = contest("replicas", work, "requests/s", amount, runners, compare, options.rounds)
    remark = f"{timed.remarks['round robin']}; {timed.ratio('round robin'):.2f} times the requests a second"
    medians: dict[str, float | None] = {name: statistics.median(hits[name]) for name in runners}
    spread: dict[str, tuple[float, float]] = {name: (min(each), max(each)) for name, each in hits.items()}
    return Figure("replicas", work, "hit tokens", medians, spread, {"round robin": remark})
