"""Compares the real server with diffusers on a GPU, at the published models' sizes and with dummy weights.

diffusers gets the same weights, and runs both as it is and with its blocks compiled.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from omni_backend.bench import dit, gpu_speech, gpu_text, published
from omni_backend.bench.contest import Cost, Disagreement, Figure, Runner, Timed
from omni_backend.bench.dit import PROMPT_WORDS, now, record_step_end, round_prompt
from omni_backend.bench.machine import flops, placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import profiled_server
from omni_backend.bench.reference import enable_torchvision
from omni_backend.bench.work import compare_images, image_parameters, prompts, shape_of
from omni_backend.config.params import ImageParams
from omni_backend.config.settings import BLOCK_SIZE
from omni_backend.kv.layout import Layout
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import DummyWeights, placed
from omni_backend.ops.device import Placement
from omni_client import Client

# The pools are small, since the peer's weights are on the same GPU.
SETTINGS = ("load_format=dummy", "kv_cache_memory_bytes=2GiB", "max_model_len=1024", "request_timeout=240")
HANDOFF_BYTES = 400e6
HANDOFFS_PER_ROUND = 9
DIFFUSERS_PEERS = ("diffusers", "diffusers, compiled")


def run(options: Options) -> Iterator[Figure]:
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from _run_part(part, Path(folder), options)
        torch.compiler.reset()
        torch.cuda.empty_cache()


def _run_part(part: str, folder: Path, options: Options) -> Iterator[Figure]:
    own_parts = {"omnigen": _omnigen, "bagel": _bagel, "cosmos3": _cosmos3, "handoff": _handoff}
    if part in own_parts:
        yield own_parts[part](folder, options)
    elif part in dit.MODELS:
        yield dit.on_gpu(part, folder, options)
    else:
        yield from (gpu_text.PARTS | gpu_speech.PARTS)[part](folder, options)


def _omnigen(folder: Path, options: Options) -> Figure:
    """Measures a step's time, from the end of the first step to the end of the last but one."""
    side = 64 if options.small else 1024
    steps = 5 if options.small else 10
    parameters = image_parameters(side, steps)

    def ours(client: Client, number: int) -> Timed:
        step_ends = []
        for event in client.stream("image", round_prompt(number), seed=number, **parameters):
            if event.progress:
                step_ends.append(time.perf_counter())
            last = event
        return Timed(step_ends[steps - 2] - step_ends[0], last.images)

    def theirs(pipeline: Any, number: int) -> Timed:
        step_ends: list[float] = []
        output = pipeline(
            round_prompt(number),
            generator=torch.Generator().manual_seed(number),
            callback_on_step_end=partial(record_step_end, step_ends, options),
            **parameters,
        )
        return Timed(step_ends[steps - 2] - step_ends[0], output.images)

    published.omnigen(folder, options.small)
    shape = shape_of(_config(folder, "transformer/"))
    tokens = 1 + (side // 16) ** 2
    peers: dict[str, Runner | None] = dict.fromkeys(DIFFUSERS_PEERS)
    if enable_torchvision():
        peers |= _diffusers_peers(folder, "OmniGenPipeline", theirs, options)
    with profiled_server("image", folder, options, *SETTINGS) as server:
        return server.contest(
            work=f"OmniGen, {side}x{side}, a guided step",
            unit="ms",
            amount=steps - 2,
            ours=ours,
            cost=Cost(2 * flops(shape, tokens, tokens + PROMPT_WORDS)),
            peers=peers,
            compare=partial(compare_images, options),
        )


def _cosmos3(folder: Path, options: Options) -> Figure:
    height = 64 if options.small else 480
    width = 96 if options.small else 832
    steps = 3 if options.small else 35
    parameters = {"height": height, "width": width, "num_inference_steps": steps}

    def theirs(pipeline: Any, number: int) -> list[Any]:
        generator = torch.Generator().manual_seed(number)
        return [pipeline(round_prompt(number), num_frames=1, generator=generator, **parameters).video[0]]

    published.cosmos3(folder, options.small)
    shape = shape_of(_config(folder, "transformer/"))
    tokens = height * width // 32**2
    peers = _diffusers_peers(folder, "Cosmos3OmniPipeline", theirs, options)
    with profiled_server("image", folder, options, *SETTINGS) as server:
        return server.contest(
            work=f"Cosmos3-Nano, {width}x{height}, {steps} steps",
            unit="s",
            amount=1,
            ours=partial(_generate, parameters),
            cost=Cost(2 * steps * flops(shape, tokens, tokens + PROMPT_WORDS)),
            peers=peers,
            compare=partial(compare_images, options),
        )


def _bagel(folder: Path, options: Options) -> Figure:
    """Measures BAGEL alone, since no package runs it."""
    from omni_backend.models.bagel.guidance import UNGUIDED, sigmas

    side = 64 if options.small else 512
    steps = 3 if options.small else 20
    published.bagel(folder, options.small)
    shape = shape_of(_config(folder, "llm_"))
    tokens = 2 + (side // 16) ** 2
    guided_steps = int((sigmas(ImageParams(num_inference_steps=steps)) > UNGUIDED).sum())  # each has a second sequence
    with profiled_server("image", folder, options, *SETTINGS) as server:
        return server.contest(
            work=f"BAGEL, {side}x{side}, {steps} steps",
            unit="s",
            amount=1,
            ours=partial(_generate, image_parameters(side, steps)),
            cost=Cost((steps + guided_steps) * flops(shape, tokens, tokens + PROMPT_WORDS)),
        )


def _handoff(folder: Path, options: Options) -> Figure:
    """Measures a KV handoff. The producer has the prompt cached and the consumer has no cache, so all pages move."""
    published.qwen3_8b(folder, options.small)
    shape = shape_of(_config(folder, ""))
    layout = Layout(tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, BLOCK_SIZE, options.dtype)
    pages = 32 if options.small else round(HANDOFF_BYTES / layout.page_bytes)
    size = pages * layout.page_bytes
    prompt = prompts(1, [pages * BLOCK_SIZE])[0]
    memory = torch.ones(2, size, dtype=torch.uint8, device=placement_of(options).device)

    def handoff_seconds(client: Client) -> float:
        stats = client.text(prompt, max_tokens=1, temperature=0).stats
        assert stats is not None
        if stats["stages"]["decode"]["cached_tokens"]:
            raise Disagreement("not all pages were read")
        return float(stats["stages"]["decode"]["transfer_ms"] / 1000)

    def copy_seconds() -> float:
        started = now(options)
        memory[0].copy_(memory[1])
        return now(options) - started

    def median_of(measure: Callable[[], float]) -> Timed:
        return Timed(statistics.median(measure() for _ in range(HANDOFFS_PER_ROUND)))

    settings = (*SETTINGS, "max_model_len=4096", "stages.decode.enable_prefix_caching=false")
    with profiled_server("text-split", folder, options, *settings) as server:
        return server.contest(
            work=f"a handoff of {size / 1e6:.0f} MB within the device",
            unit="ms",
            amount=1,
            ours=lambda client, number: median_of(partial(handoff_seconds, client)),
            cost=Cost(bytes=2 * size),  # each byte is read and written
            peers={"a copy in one process": lambda number: median_of(copy_seconds)},
        )


def _generate(parameters: dict[str, Any], client: Client, number: int) -> list[Any]:
    return client.image(round_prompt(number), seed=number, **parameters).images


def _diffusers_peers(
    folder: Path, class_name: str, run_round: Callable[[Any, int], Any], options: Options
) -> dict[str, Runner]:
    """Returns runners for diffusers' pipeline as it is, and with its blocks compiled. They share their weights."""
    import diffusers
    from transformers import AutoTokenizer

    parts: dict[str, Any] = {}
    if class_name == "OmniGenPipeline":
        transformer_class = diffusers.OmniGenTransformer2DModel
        vae_class = diffusers.AutoencoderKL
        scheduler_class = diffusers.FlowMatchEulerDiscreteScheduler
        parts["tokenizer"] = AutoTokenizer.from_pretrained(folder / "tokenizer")
    else:
        transformer_class = diffusers.Cosmos3OmniTransformer
        vae_class = diffusers.AutoencoderKLWan
        scheduler_class = diffusers.UniPCMultistepScheduler
        parts["text_tokenizer"] = AutoTokenizer.from_pretrained(folder / "text_tokenizer")
        parts["enable_safety_checker"] = False
    placement = placement_of(options)
    plain = _dummy_module(transformer_class, _config(folder, "transformer/"), placement)
    parts["vae"] = _dummy_module(vae_class, _config(folder, "vae/"), placement)
    parts["scheduler"] = scheduler_class.from_config(_config(folder, "scheduler/scheduler_"))
    compiled = copy.copy(plain)
    blocks: list[Any] = [torch.compile(block) for block in plain.layers]
    compiled._modules = plain._modules | {"layers": torch.nn.ModuleList(blocks)}

    peers: dict[str, Runner] = {}
    for name, transformer in zip(DIFFUSERS_PEERS, (plain, compiled), strict=True):
        pipeline = getattr(diffusers, class_name)(transformer=transformer, **parts)
        pipeline.set_progress_bar_config(disable=True)
        peers[name] = partial(run_round, pipeline)
    return peers


def _dummy_module(cls: Any, config: dict[str, Any], placement: Placement) -> Any:
    module = DummyWeights(placement.device, placement.dtype).module(lambda: cls.from_config(config))
    placed(module, placement.device, placement.dtype)
    for name in cls._keep_in_fp32_modules or ():  # as from_pretrained does
        module.get_submodule(name).float()
    return module


def _config(folder: Path, prefix: str) -> dict[str, Any]:
    return Checkpoint(folder).read_json(f"{prefix}config.json")
