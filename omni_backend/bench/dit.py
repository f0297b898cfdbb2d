"""Measures FLUX, Qwen-Image, Z-Image and SDXL through the real server, beside diffusers with the same dummy weights."""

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
from torch.utils.flop_counter import FlopCounterMode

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
CLIP_TOKENS = 77


@dataclass(frozen=True)
class Model:
    label: str
    write_configs: Callable[[Path, int], Path]
    parameters: dict[str, Any]
    text_tokens: tuple[int, ...]  # the approximate length of each sequence's text
    image_steps: int = 0  # if set, the GPU's figure is for a whole image of this many steps, and not for one step


MODELS = {
    "flux": Model("FLUX.1-dev", published_dit.flux, parameters={}, text_tokens=(512,)),
    "qwen-image": Model(
        "Qwen-Image, guided",
        published_dit.qwen_image,
        parameters={"negative_prompt": NEGATIVE},
        text_tokens=(PROMPT_WORDS, 5),
    ),
    "z-image": Model(
        "Z-Image-Turbo", published_dit.z_image, parameters={"guidance_scale": 0}, text_tokens=(64,), image_steps=9
    ),
    "sdxl": Model("SDXL on the diffusers backend, guided", published_dit.sdxl, parameters={}, text_tokens=()),
}


def on_cpu(part: str, options: Options) -> Iterator[Figure]:
    """Runs a part of the image suite: a model of two heads, for many clients and for one."""
    model = MODELS[part]

    def diffusers_round(stock: Any, lengths: list[int], number: int) -> list[Any]:
        parameters = round_parameters(options, number) | model.parameters
        return [call_stock(stock, text, number, **parameters)[0] for text in prompts(number, lengths)]

    with tempfile.TemporaryDirectory() as scratch:
        folder = model.write_configs(Path(scratch), CPU_HEADS)
        stock = None if "diffusers" in options.skip else stock_pipeline(folder, options)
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
    """Runs a part of the gpu suite. Two copies of the weights do not fit, so diffusers has all of its rounds first.

    A step's time is measured from the end of the first step to the end of the last but one.
    """
    model = MODELS[part]
    side = 64 if options.small else 1024
    steps = model.image_steps or (4 if options.small else 10)
    parameters = image_parameters(side, steps) | model.parameters

    def timed(moments: list[float], images: list[Any]) -> Timed:
        """`moments` are the request's start, the end of each step, and the request's end."""
        if model.image_steps:
            return Timed(moments[-1] - moments[0], images)
        return Timed(moments[steps - 1] - moments[1], images)

    def ours(client: Client, number: int) -> Timed:
        moments = [time.perf_counter()]
        for event in client.stream("image", round_prompt(number), seed=number, **parameters):
            moments.append(time.perf_counter())
            last = event
        return timed(moments, last.images)

    def theirs(stock: Any, number: int) -> Timed:
        moments = [now(options)]
        on_step_end = partial(record_step_end, moments, options)
        images = call_stock(stock, round_prompt(number), number, callback_on_step_end=on_step_end, **parameters)
        moments.append(now(options))
        return timed(moments, images)

    def run_now(stock: Any) -> Runner:
        """Runs all of diffusers' rounds, and returns a runner that only repeats their results."""
        results = [theirs(stock, number) for number in range(options.rounds + 1)]
        return lambda number: results[number]

    heads = 1 if options.small else 0  # 0 gives the published size
    stock = stock_pipeline(model.write_configs(folder, heads), options)
    if hasattr(stock, "unet"):
        denoiser = stock.unet
        step_flops = unet_step_flops(folder, side)
    else:
        denoiser = stock.transformer
        step_flops = _step_flops(denoiser, (side // 16) ** 2, model.text_tokens)
    peers = {"diffusers": run_now(stock)}
    if not options.small:  # compiling would take minutes on a CPU
        denoiser.compile_repeated_blocks()
        peers["diffusers, compiled"] = run_now(stock)
    del stock, denoiser
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()

    label = f"{model.label}, {side}x{side}"
    with profiled_server("image", folder, options, "load_format=dummy", "cpu_offload=false") as server:
        measure = partial(server.contest, ours=ours, peers=peers, compare=partial(compare_images, options))
        if model.image_steps:
            return measure(work=f"{label}, {steps} steps", unit="s", amount=1, cost=Cost(step_flops * steps))
        return measure(work=f"{label}, a step", unit="ms", amount=steps - 2, cost=Cost(step_flops))


def round_prompt(number: int) -> str:
    return prompts(number, [PROMPT_WORDS])[0]


def record_step_end(moments: list[float], options: Options, *arguments: Any) -> dict[str, Any]:
    """Serves as diffusers' `callback_on_step_end`."""
    moments.append(now(options))
    return {}


def now(options: Options) -> float:
    """Returns the time once the device has finished its queued work."""
    if options.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def stock_pipeline(folder: Path, options: Options) -> Any:
    checkpoint = Checkpoint(folder, dummy=True)
    names = [name for name in checkpoint.read_json("model_index.json") if not name.startswith("_")]
    parts = {name: load_part(checkpoint, name, placement_of(options)) for name in names}
    stock = getattr(diffusers, checkpoint.architecture)(**parts)
    stock.set_progress_bar_config(disable=True)
    return stock


def call_stock(stock: Any, prompt: str, seed: int, **options: Any) -> list[Any]:
    return stock(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options).images


def _step_flops(transformer: Any, image_tokens: int, text_tokens: tuple[int, ...]) -> float:
    """Returns the blocks' arithmetic in one step. In these models, a block applies 12 * width² weights to a token."""
    query_layers = []
    for name, module in transformer.named_modules():
        if name.endswith("to_q") and "context" not in name:
            query_layers.append(module)
    width = query_layers[0].in_features
    seq_lengths = [image_tokens + text for text in text_tokens]
    return len(query_layers) * sum(tokens * width * (24 * width + 4 * tokens) for tokens in seq_lengths)


def unet_step_flops(folder: Path, side: int) -> float:
    """Returns the arithmetic of SDXL's UNet in one guided step, as torch counts it."""
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        unet: Any = diffusers.UNet2DConditionModel.from_config(Checkpoint(folder).read_json("unet/config.json"))
        config = unet.config
        pooled_size = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        unet(
            torch.empty(2, config.in_channels, side // 8, side // 8),
            timestep=torch.empty(2),
            encoder_hidden_states=torch.empty(2, CLIP_TOKENS, config.cross_attention_dim),
            added_cond_kwargs={"text_embeds": torch.empty(2, pooled_size), "time_ids": torch.empty(2, 6)},
        )
    return float(counter.get_total_flops())
