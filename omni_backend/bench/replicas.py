"""Measures the gains from a second replica and from routing by cache, and checks `omni plan`'s predictions."""

import os
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from omni_backend.bench.contest import OURS, Compare, Figure, contest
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
    shape_of,
    text_parameters,
)
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.kv.layout import Layout
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.plan.measure import measure
from omni_backend.plan.prompts import random_prompt
from omni_backend.plan.search import Planner
from omni_client import Client

ONE_REPLICA = "one replica"
ROUND_ROBIN = "round robin"
ONE_THREAD = "cpu_threads=1"
IMAGE_PROMPT_TOKENS = 20
TEXT_CLIENT_FACTOR = 4  # text has this many times --clients, since it takes a batch of texts to fill a core

# For `--part routing`. The shared prompts fill 1.5 or 2 pools, so they fit in two replicas and not in one.
SHARED_PROMPT_COUNTS = (12, 16)
PROMPTS_PER_POOL = 8
REQUESTS_PER_PROMPT = 3
ROUTING_CLIENTS = 4
BLOCK_SIZE = 16


@dataclass(frozen=True)
class Workload:
    description: str
    kind: str  # the kind of pipeline
    stage: str  # the one that gets a second replica
    folder: Path
    clients: int
    prompt_tokens: int
    parameters: dict[str, Any]
    unit: str
    units_per_request: int
    run_round: Callable[..., Any]  # takes the keyword arguments `client` and `number`
    compare: Compare


def run(options: Options) -> Iterator[Figure]:
    text_folder = Checkpoint.locate(DEFAULT_MODEL).folder
    if {"scaling", "plan"} & set(options.parts):
        with omnigen(options) as image_folder:
            yield from _two_replicas(_image_workload(image_folder, options), options)
        yield from _two_replicas(_text_workload(text_folder, options), options)
    if "routing" in options.parts:
        for count in SHARED_PROMPT_COUNTS:
            yield _routing(text_folder, count, options)


def _image_workload(folder: Path, options: Options) -> Workload:
    clients = options.clients
    return Workload(
        description=f"{options.size}x{options.size} in {options.steps} steps, {clients} clients",
        kind="image",
        stage="diffusion",
        folder=folder,
        clients=clients,
        prompt_tokens=IMAGE_PROMPT_TOKENS,
        parameters=image_parameters(options.size, options.steps),
        unit="images/s",
        units_per_request=1,
        run_round=partial(generate_images, lengths=[IMAGE_PROMPT_TOKENS] * clients, clients=clients, options=options),
        compare=partial(compare_images, options),
    )


def _text_workload(folder: Path, options: Options) -> Workload:
    clients = TEXT_CLIENT_FACTOR * options.clients
    return Workload(
        description=f"{options.tokens} tokens in and out, {clients} clients",
        kind="text",
        stage="ar",
        folder=folder,
        clients=clients,
        prompt_tokens=options.tokens,
        parameters=text_parameters(options.tokens),
        unit="tokens/s",
        units_per_request=options.tokens,
        run_round=partial(generate_texts, clients=clients, options=options),
        compare=partial(compare_texts, options),
    )


def _two_replicas(workload: Workload, options: Options) -> Iterator[Figure]:
    """Sends the same requests to two replicas and to one. The planner's prediction is compared with those rounds."""
    kind = workload.kind
    settings = {OURS: (ONE_THREAD, f"stages.{workload.stage}.num_replicas=2"), ONE_REPLICA: (ONE_THREAD,)}
    with (
        serving(kind, workload.folder, options, *settings[OURS]) as two,
        serving(kind, workload.folder, options, *settings[ONE_REPLICA]) as one,
    ):
        _pin_to_cores(two, f"{kind}_{workload.stage}")
        _pin_to_cores(one, f"{kind}_{workload.stage}")
        figure = contest(
            suite="replicas",
            work=f"{workload.description}, two replicas",
            unit=workload.unit,
            amount=workload.clients * workload.units_per_request,
            runners={
                OURS: lambda number: workload.run_round(client=two.client, number=number),
                ONE_REPLICA: lambda number: workload.run_round(client=one.client, number=number),
            },
            compare=workload.compare,
            rounds=options.rounds,
        )
    if "scaling" in options.parts:
        yield figure
    if "plan" not in options.parts:
        return
    max_batch = f"max_num_seqs={workload.clients}"  # no larger batch is needed, and timing one would take long
    timed_pipeline = pipeline_for(kind, workload.folder, options, ONE_THREAD, max_batch)
    times = measure(timed_pipeline, workload.prompt_tokens, workload.parameters)
    for name, label in ((ONE_REPLICA, ONE_REPLICA), (OURS, "two replicas")):
        planner = Planner(pipeline_for(kind, workload.folder, options, *settings[name]), times)
        predicted = planner.with_clients(workload.clients).rate * workload.units_per_request
        measured = figure.rates[name]
        assert measured is not None
        yield Figure(
            suite="replicas",
            work=f"{workload.description}, {label}",
            unit=workload.unit,
            rates={OURS: measured, "omni plan": predicted},
            spread={OURS: figure.spread[name]},
            remarks={"omni plan": f"the prediction is off by {predicted / measured - 1:+.0%}"},
        )


def _pin_to_cores(served: Serving, model: str) -> None:
    """Gives each replica of a stage's model one core. With `cpu_threads` alone, its VAE would use another."""
    cores = sorted(os.sched_getaffinity(0))
    with served.server.run.open_instances() as instances:
        stubs = [psutil.Process(each.process.pid) for each in instances if each.model.startswith(model)]
    for index, stub in enumerate(stubs):
        core = cores[index % len(cores)]
        for process in (stub, *stub.children(recursive=True)):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {core})


def _routing_settings(folder: Path, prompt_tokens: int, options: Options) -> list[str]:
    """Returns the settings of two replicas, each of whose pools holds PROMPTS_PER_POOL prompts."""
    shape = shape_of(Checkpoint(folder).read_json("config.json"))
    layout = Layout(tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, BLOCK_SIZE, options.dtype)
    pages = PROMPTS_PER_POOL * (prompt_tokens // BLOCK_SIZE + 1)
    return [
        f"kv_cache_memory_bytes={pages * layout.page_bytes}",
        f"max_model_len={prompt_tokens + BLOCK_SIZE}",
        f"block_size={BLOCK_SIZE}",
        ONE_THREAD,
        "num_replicas=2",
    ]


def _routing(folder: Path, count: int, options: Options) -> Figure:
    """Counts prefix cache hits. A request is one of `count` shared prompts, at random, and a few words of its own."""
    prompt_tokens = 4 * options.tokens
    shared = prompts(1, [prompt_tokens] * count)
    hits: dict[str, list[int]] = {OURS: [], ROUND_ROBIN: []}

    def run_round(name: str, client: Client, number: int) -> list[str]:
        rng = random.Random(number)
        chosen = rng.choices(shared, k=REQUESTS_PER_PROMPT * count) if number else shared  # round 0 fills the pools
        texts = [f"{prompt} {random_prompt(rng, 4)}" for prompt in chosen]
        results = from_clients(ROUTING_CLIENTS, partial(client.text, **text_parameters(2)), texts)
        if number:
            hits[name].append(sum(result.stats["stages"]["ar"]["cached_tokens"] for result in results))
        return [result.text for result in results]

    work = f"{count} shared prompts of {prompt_tokens} tokens, pools for {PROMPTS_PER_POOL}, {ROUTING_CLIENTS} clients"
    settings = _routing_settings(folder, prompt_tokens, options)
    with (
        serving("text", folder, options, *settings, "routing=cache") as ours,
        serving("text", folder, options, *settings, "routing=round_robin") as theirs,
    ):
        timed = contest(
            suite="replicas",
            work=work,
            unit="requests/s",
            amount=REQUESTS_PER_PROMPT * count,
            runners={
                OURS: partial(run_round, OURS, ours.client),
                ROUND_ROBIN: partial(run_round, ROUND_ROBIN, theirs.client),
            },
            compare=partial(compare_texts, options),
            rounds=options.rounds,
        )
    remark = f"{timed.remarks[ROUND_ROBIN]}; {timed.ratio(ROUND_ROBIN):.2f} times the requests a second"
    return Figure(
        suite="replicas",
        work=work,
        unit="hit tokens",
        rates={name: statistics.median(each) for name, each in hits.items()},
        spread={name: (min(each), max(each)) for name, each in hits.items()},
        remarks={ROUND_ROBIN: remark},
    )
