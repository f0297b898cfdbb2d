"""The gpu suite: the published models' sizes with dummy weights, through the real server and beside diffusers.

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

from omni_backend.bench import dit, gpu_text, published
from omni_backend.bench.contest import Cost, Disagreement, Figure, Timed
from omni_backend.bench.dit import now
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

PROMPT_WORDS = 40
# Small pools, since the peer lies on the same GPU.
SETTINGS = ("load_format=dummy", "kv_cache_memory_bytes=2GiB", "max_model_len=1024", "request_timeout=240")
HANDOFF_BYTES, HANDOFFS = 400e6, 9


def run(options: Options) -> Iterator[Figure]:
    parts: dict[str, Callable[[Path, Options], Figure]]
    parts = {"omnigen": _omnigen, "bagel": _bagel, "cosmos3": _cosmos3, "handoff": _handoff}
    parts |= {part: partial(dit.on_gpu, part) for part in dit.MODELS}
    writing = {"dense": gpu_text.dense, "experts": gpu_text.experts, "voice": gpu_text.voice}
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            if part in parts:
                yield parts[part](Path(folder), options)
            else:
                yield from writing[part](Path(folder), options)
        torch.compiler.reset()
        torch.cuda.empty_cache()


def _prompt(number: int) -> str:
    return prompts(number, [PROMPT_WORDS])[0]


def _omnigen(folder: Path, options: Options) -> Figure:
    """A step's time is that from the end of the first step to the end of the last but one."""
    side, steps = (64, 5) if options.small else (1024, 10)
    size = image_parameters(side, steps)

    def ours(client: Client, number: int) -> Timed:
        events = [
            (time.perf_counter(), event) for event in client.stream("image", _prompt(number), seed=number, **size)
        ]
        ends = [at for at, event in events if event.progress]
        return Timed(ends[steps - 2] - ends[0], events[-1][1].images)

    def theirs(pipeline: Any, number: int) -> Timed:
        ends = []

        def stepped(*arguments: Any) -> dict[str, Any]:
            ends.append(now(options))
            return {}

        generator = torch.Generator().manual_seed(number)
        images = pipeline(_prompt(number), generator=generator, callback_on_step_end=stepped, **size).images
        return Timed(ends[steps - 2] - ends[0], images)

    shape, tokens = shape_of(_config(published.omnigen(folder, options.small), "transformer/")), 1 + (side // 16) ** 2
    work = f"OmniGen, {side}x{side}, a guided step"
    peers = _diffusers(folder, "OmniGenPipeline", options) if enable_torchvision() else None
    cost = Cost(2 * flops(shape, tokens, tokens + PROMPT_WORDS))
    return _beside_diffusers(folder, work, "ms", steps - 2, cost, ours, theirs, peers, options)


def _cosmos3(folder: Path, options: Options) -> Figure:
    height, width, steps = (64, 96, 3) if options.small else (480, 832, 35)
    size = {"height": height, "width": width, "num_inference_steps": steps}

    def theirs(pipeline: Any, number: int) -> list[Any]:
        return [
            pipeline(_prompt(number), num_frames=1, generator=torch.Generator().manual_seed(number), **size).video[0]
        ]

    shape, tokens = shape_of(_config(published.cosmos3(folder, options.small), "transformer/")), height * width // 32**2
    work, cost = (
        f"Cosmos3-Nano, {width}x{height}, {steps} steps",
        Cost(2 * steps * flops(shape, tokens, tokens + PROMPT_WORDS)),
    )
    peers = _diffusers(folder, "Cosmos3OmniPipeline", options)
    return _beside_diffusers(folder, work, "s", 1, cost, partial(_generate, size), theirs, peers, options)


def _bagel(folder: Path, options: Options) -> Figure:
    """No package runs it, so it has no peer here."""
    from omni_backend.models.bagel.guidance import UNGUIDED, sigmas

    side, steps = (64, 3) if options.small else (512, 20)
    shape, tokens = shape_of(_config(published.bagel(folder, options.small), "llm_")), 2 + (side // 16) ** 2
    seqs = steps + int((sigmas(ImageParams(num_inference_steps=steps)) > UNGUIDED).sum())
    size = image_parameters(side, steps)
    work, cost = f"BAGEL, {side}x{side}, {steps} steps", Cost(seqs * flops(shape, tokens, tokens + PROMPT_WORDS))
    with profiled_server("image", folder, options, *SETTINGS) as server:
        return server.contest(work, "s", 1, partial(_generate, size), cost)


def _handoff(folder: Path, options: Options) -> Figure:
    """The producer has the prompt cached and the consumer has no cache, so all of its pages move each time."""
    shape, placement = shape_of(_config(published.qwen3_8b(folder, options.small), "")), placement_of(options)
    page = Layout(tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, BLOCK_SIZE, options.dtype).page_bytes
    pages = 32 if options.small else round(HANDOFF_BYTES / page)
    prompt, memory = (
        prompts(1, [pages * BLOCK_SIZE])[0],
        torch.ones(2, pages * page, dtype=torch.uint8, device=placement.device),
    )

    def ours(client: Client) -> float:
        stats = client.text(prompt, max_tokens=1, temperature=0).stats
        assert stats is not None
        if stats["stages"]["decode"]["cached_tokens"]:
            raise Disagreement("not all pages were read")
        return float(stats["stages"]["decode"]["transfer_ms"] / 1000)

    def copying() -> float:
        started = now(options)
        memory[0].copy_(memory[1])
        return now(options) - started

    def typical(once: Callable[[], float]) -> Timed:
        return Timed(statistics.median(once() for _ in range(HANDOFFS)))

    settings = *SETTINGS, "max_model_len=4096", "stages.decode.enable_prefix_caching=false"
    work = f"a handoff of {pages * page / 1e6:.0f} MB within the device"
    cost = Cost(bytes=2 * pages * page)  # read, and written
    peers = {"a copy in one process": lambda number: typical(copying)}
    with profiled_server("text-split", folder, options, *settings) as server:
        return server.contest(work, "ms", 1, lambda client, number: typical(partial(ours, client)), cost, peers)


def _generate(size: dict[str, Any], client: Client, number: int) -> list[Any]:
    return client.image(_prompt(number), seed=number, **size).images


def _beside_diffusers(
    folder: Path,
    work: str,
    unit: str,
    amount: int,
    cost: Cost,
    ours: Callable[[Client, int], Any],
    theirs: Callable[[Any, int], Any],
    peers: tuple[Any, Any] | None,
    options: Options,
) -> Figure:
    names = enumerate(("diffusers", "diffusers, compiled"))
    runners = {name: partial(theirs, peers[index]) if peers else None for index, name in names}
    with profiled_server("image", folder, options, *SETTINGS) as server:
        return server.contest(work, unit, amount, ours, cost, runners, partial(compare_images, options))


def _diffusers(folder: Path, name: str, options: Options) -> tuple[Any, Any]:
    """The pipeline as it is, and with its blocks compiled. They share their weights."""
    import diffusers
    from transformers import AutoTokenizer

    if name == "OmniGenPipeline":
        classes = (
            diffusers.OmniGenTransformer2DModel,
            diffusers.AutoencoderKL,
            diffusers.FlowMatchEulerDiscreteScheduler,
        )
        parts: dict[str, Any] = {"tokenizer": AutoTokenizer.from_pretrained(folder / "tokenizer")}
    else:
        classes = diffusers.Cosmos3OmniTransformer, diffusers.AutoencoderKLWan, diffusers.UniPCMultistepScheduler
        parts = {
            "text_tokenizer": AutoTokenizer.from_pretrained(folder / "text_tokenizer"),
            "enable_safety_checker": False,
        }
    placement = placement_of(options)
    plain, parts["vae"] = (
        _module(classes[0], folder, "transformer/", placement),
        _module(classes[1], folder, "vae/", placement),
    )
    parts["scheduler"] = classes[2].from_config(_config(folder, "scheduler/scheduler_"))
    compiled = copy.copy(plain)
    blocks: list[Any] = [torch.compile(block) for block in plain.layers]
    compiled._modules = plain._modules | {"layers": torch.nn.ModuleList(blocks)}
    first, second = (getattr(diffusers, name)(transformer=each, **parts) for each in (plain, compiled))
    for pipeline in (first, second):
        pipeline.set_progress_bar_config(disable=True)
    return first, second


def _module(cls: Any, folder: Path, prefix: str, placement: Placement) -> Any:
    module = DummyWeights(placement.device, placement.dtype).module(lambda: cls.from_config(_config(folder, prefix)))
    placed(module, placement.device, placement.dtype)
    for name in cls._keep_in_fp32_modules or ():  # as from_pretrained does
        module.get_submodule(name).float()
    return module


def _config(folder: Path, prefix: str) -> dict[str, Any]:
    return Checkpoint(folder).read_json(f"{prefix}config.json")
