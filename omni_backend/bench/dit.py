"""FLUX, Qwen-Image and Z-Image with dummy weights, through the real server and beside diffusers, which has the same."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch

from omni_backend.bench import published_dit
from omni_backend.bench.contest import OURS, Cost, Figure, Runner, Timed, contest
from omni_backend.bench.machine import placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import profiled_server
from omni_backend.bench.serving import PEER, serving, serving_peer
from omni_backend.bench.work import (
    compare_images,
    generate_images,
    image_loads,
    image_parameters,
    prompts,
    round_parameters,
)
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part
from omni_client import Client

PROMPT_WORDS = 40
NEGATIVE = "rain on the old house by a tree"  # with the stand-in tokenizer, a space would leave no token
CPU_HEADS = 2


@dataclass(frozen=True)
class Model:
    label: str
    write: Callable[[Path, int], Path]
    parameters: dict[str, Any]
    text_tokens: tuple[int, ...]  # of each row, about
    whole_steps: int = 0  # the GPU's figure is of a whole image of so many, and else of one step


MODELS = {
    "flux": Model("FLUX.1-dev", published_dit.flux, {}, (512,)),
    "qwen-image": Model(
        "Qwen-Image, guided", published_dit.qwen_image, {"negative_prompt": NEGATIVE}, (PROMPT_WORDS, 5)
    ),
    "z-image": Model("Z-Image-Turbo", published_dit.z_image, {"guidance_scale": 0}, (64,), whole_steps=9),
}


def on_cpu(part: str, options: Options) -> Iterator[Figure]:
    """Runs a part of the image suite: a model of two heads, for many clients and for one."""
    model = MODELS[part]

    def diffusers_round(stock: Any, lengths: list[int], number: int) -> list[Any]:
        parameters = round_parameters(options, number) | model.parameters
        return [_call(stock, text, number, **parameters)[0] for text in prompts(number, lengths)]

    with tempfile.TemporaryDirectory() as scratch:
        folder = model.write(Path(scratch), CPU_HEADS)
        stock = None if "diffusers" in options.skip else _stock(folder, options)
        with (
            serving("image", folder, options, "load_format=dummy") as ours,
            serving_peer("image", folder, options, "load_format=dummy") as peer,
        ):
            for clients, lengths, description in image_loads(options).values():
                arguments = (lengths, clients, options)
                runners: dict[str, Runner] = {
                    OURS: partial(generate_images, ours.client, *arguments, **model.parameters)
                }
                if stock:
                    runners["diffusers"] = partial(diffusers_round, stock, lengths)
                if peer:
                    runners[PEER] = partial(generate_images, peer, *arguments, **model.parameters)
                yield contest(
                    suite="image",
                    work=f"{model.label}, {options.size}x{options.size}, {description}",
                    unit="images/s",
                    amount=len(lengths),
                    runners=runners,
                    compare=partial(compare_images, options),
                    rounds=options.rounds,
                )


def on_gpu(part: str, folder: Path, options: Options) -> Figure:
    """Two copies of the weights do not fit, so diffusers has all its rounds first.

    A step's time is that from the end of the first step to the end of the last but one.
    """
    model, side = MODELS[part], 64 if options.small else 1024
    steps = model.whole_steps or (4 if options.small else 10)
    size = image_parameters(side, steps) | model.parameters

    def timed(ends: list[float], images: list[Any]) -> Timed:
        return Timed(ends[-1] - ends[0] if model.whole_steps else ends[steps - 1] - ends[1], images)

    def ours(client: Client, number: int) -> Timed:
        started, prompt = time.perf_counter(), prompts(number, [PROMPT_WORDS])[0]
        events = [(time.perf_counter(), event) for event in client.stream("image", prompt, seed=number, **size)]
        return timed([started, *(at for at, _ in events)], events[-1][1].images)

    def theirs(stock: Any, number: int) -> Timed:
        ends = [now(options)]

        def stepped(*arguments: Any) -> dict[str, Any]:
            ends.append(now(options))
            return {}

        images = _call(stock, prompts(number, [PROMPT_WORDS])[0], number, callback_on_step_end=stepped, **size)
        return timed([*ends, now(options)], images)

    stock, rounds = _stock(model.write(folder, int(options.small)), options), range(options.rounds + 1)
    step_flops = _step_cost(stock.transformer, (side // 16) ** 2, model.text_tokens)
    runners: dict[str, Callable[[int], Timed]] = {"diffusers": [theirs(stock, number) for number in rounds].__getitem__}
    if not options.small:  # which would take a CPU minutes
        stock.transformer.compile_repeated_blocks()
        runners["diffusers, compiled"] = [theirs(stock, number) for number in rounds].__getitem__
    del stock
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    work = f"{model.label}, {side}x{side}, " + (f"{steps} steps" if model.whole_steps else "a step")
    unit, amount = ("s", 1) if model.whole_steps else ("ms", steps - 2)
    cost = Cost(step_flops * (model.whole_steps or 1))
    with profiled_server("image", folder, options, "load_format=dummy", "cpu_offload=false") as server:
        return server.contest(work, unit, amount, ours, cost, runners, partial(compare_images, options))


def now(options: Options) -> float:
    if options.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _stock(folder: Path, options: Options) -> Any:
    checkpoint = Checkpoint(folder, dummy=True)
    names = [name for name in checkpoint.read_json("model_index.json") if not name.startswith("_")]
    parts = {name: load_part(checkpoint, name, placement_of(options)) for name in names}
    stock = getattr(diffusers, checkpoint.architecture)(**parts)
    stock.set_progress_bar_config(disable=True)
    return stock


def _call(stock: Any, prompt: str, seed: int, **options: Any) -> list[Any]:
    return stock(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).images


def _step_cost(transformer: Any, image_tokens: int, text_tokens: tuple[int, ...]) -> float:
    """The blocks' arithmetic. Each of these models has twelve times its width squared for a token in a block."""
    queries = [each for name, each in transformer.named_modules() if name.endswith("to_q") and "context" not in name]
    width, seqs = queries[0].in_features, [image_tokens + text for text in text_tokens]
    return len(queries) * sum(tokens * width * (24 * width + 4 * tokens) for tokens in seqs)
