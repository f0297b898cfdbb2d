"""Makes the requests that the suites share, works out what they cost, and compares their outputs."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omni_backend.bench.contest import Cost, Disagreement
from omni_backend.bench.machine import block_weights, flops
from omni_backend.bench.options import Options
from omni_backend.bench.reference import enable_torchvision, save_random_omnigen
from omni_backend.bench.serving import from_clients
from omni_backend.errors import StartError
from omni_backend.kv.layout import ITEM_BYTES
from omni_backend.layers.config import ModelConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.plan.prompts import random_prompt
from omni_client import Client

MAX_PIXEL_ERROR = 2
WARM_UP_STEPS = 2
WARM_UP_PROMPTS = 2
# The lengths of OmniGen's template and negative prompt, in SmolLM2's vocabulary.
TEMPLATE_TOKENS = 17
NEGATIVE_TOKENS = 98


def prompts(number: int, lengths: Sequence[int]) -> list[str]:
    """Returns a round's prompts. Each round has new ones, so the prefix cache helps only as it would in service."""
    rng = random.Random(f"{number} {lengths}")
    if number == 0:
        lengths = lengths[:WARM_UP_PROMPTS]
    return [random_prompt(rng, length) for length in lengths]


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


class ImageLoad(NamedTuple):
    clients: int
    lengths: list[int]  # the length of each prompt in a round
    description: str


def image_loads(options: Options) -> dict[str, ImageLoad]:
    """Returns the work of the parts throughput and latency."""
    alone = "1 client, 20 tokens"
    together = f"{options.clients} clients, prompts of 20 to 500 tokens" if options.clients > 1 else alone
    lengths = np.linspace(20, 500, options.clients).astype(int).tolist()
    return {"throughput": ImageLoad(options.clients, lengths, together), "latency": ImageLoad(1, [20, 20], alone)}


def image_parameters(size: int, steps: int) -> dict[str, Any]:
    return {"height": size, "width": size, "num_inference_steps": steps}


def round_parameters(options: Options, number: int) -> dict[str, Any]:
    """Returns the image parameters of a round. Round 0 only warms up, so it has few steps."""
    return image_parameters(options.size, options.steps if number else WARM_UP_STEPS)


def generate_images(
    client: Client, lengths: list[int], clients: int, options: Options, number: int, **more: Any
) -> list[Any]:
    """Runs one round, which generates an image for each prompt length."""
    parameters = round_parameters(options, number) | more

    def generate(prompt: str) -> Any:
        return client.image(prompt, seed=number, **parameters).images[0]

    return from_clients(clients, generate, prompts(number, lengths))


def text_parameters(tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


@contextmanager
def omnigen(options: Options) -> Iterator[Path]:
    """Yields the folder of `--model`, or else of a small random OmniGen."""
    can_build = enable_torchvision()
    if options.model:
        yield Checkpoint.locate(options.model).folder
        return
    if not can_build:
        raise StartError("diffusers needs torchvision to build the benchmark's checkpoint; install it, or give --model")
    with tempfile.TemporaryDirectory() as scratch:
        save_random_omnigen(Path(scratch), width=512, layers=8, heads=8)
        yield Path(scratch)


def shape_of(config: dict[str, Any]) -> ModelConfig:
    return ModelConfig(
        num_layers=config.get("num_layers") or config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
    )


def image_cost(folder: Path, lengths: Sequence[int], size: int, steps: int, prompt_once: bool = True) -> Cost:
    """Returns OmniGen's arithmetic for the mean image, without its VAE's.

    With `prompt_once` the prompt is computed once, as we do. Otherwise it is computed in every step, as diffusers does.
    """
    shape = shape_of(Checkpoint(folder).read_json("transformer/config.json"))
    image_tokens = 1 + size**2 // 256  # with the time token
    total = 0.0
    for length in lengths:
        prompt = length + TEMPLATE_TOKENS
        if prompt_once:
            total += flops(shape, prompt, prompt / 2)
            total += steps * sum(flops(shape, image_tokens, image_tokens + text) for text in (prompt, NEGATIVE_TOKENS))
        else:  # both sequences are padded to the longer one
            padded = max(prompt, NEGATIVE_TOKENS) + image_tokens
            total += 2 * steps * flops(shape, padded, padded)
    return Cost(total / len(lengths))


def token_cost(folder: Path, clients: int, prompt: int, generated: int, options: Options, ours: bool = True) -> Cost:
    """Returns the cost of one generated token, with its share of the prompt."""
    config = Checkpoint(folder).read_json("config.json")
    shape = shape_of(config)
    head_weights = config["vocab_size"] * config["hidden_size"]
    mean_length = prompt + generated / 2
    arithmetic = flops(shape, prompt, prompt / 2) / generated + flops(shape, 1, mean_length) + 2 * head_weights
    weight_bytes = (block_weights(shape) + head_weights) * _bytes_per_weight(config, options, ours)
    kv_bytes = mean_length * 2 * shape.num_layers * shape.kv_heads * shape.head_dim * ITEM_BYTES[options.dtype]
    return Cost(flops=arithmetic, bytes=weight_bytes / clients + kv_bytes)


def _bytes_per_weight(config: dict[str, Any], options: Options, ours: bool) -> float:
    settings = " ".join(options.settings)
    if "quantization=int4" in settings:
        return 0.5
    if "quantization" in settings:
        return 1
    has_cpu_kernels = ours and options.device == "cpu" and "enforce_eager" not in settings
    if has_cpu_kernels and config.get("dtype", config.get("torch_dtype")) == "bfloat16":
        return 2  # those kernels keep a checkpoint's bfloat16 weights as they are
    return ITEM_BYTES[options.dtype]


def pixel_errors(ours: list[list[Any]], theirs: list[list[Any]]) -> list[Any]:
    pairs = zip(chain(*ours), chain(*theirs), strict=True)
    return [np.abs(np.asarray(one, int) - np.asarray(other, int)) for one, other in pairs]


def compare_images(options: Options, ours: list[list[Any]], theirs: list[list[Any]]) -> str:
    error = max(each.max() for each in pixel_errors(ours, theirs))
    if options.exact and error > MAX_PIXEL_ERROR:
        raise Disagreement(f"a pixel differs by {error} of 255")
    return f"largest pixel error {error} of 255"


def _same_texts(ours: list[list[str]], theirs: list[list[str]]) -> list[bool]:
    return [one == other for one, other in zip(chain(*ours), chain(*theirs), strict=True)]


def count_same_texts(ours: list[list[str]], theirs: list[list[str]]) -> str:
    same = _same_texts(ours, theirs)
    return f"{sum(same)} of {len(same)} texts the same"


def compare_texts(options: Options, ours: list[list[str]], theirs: list[list[str]]) -> str:
    """Raises if too many texts differ.

    A few may differ: after one near tie all that follows is different, and llama.cpp keeps its KV in float16.
    """
    same = _same_texts(ours, theirs)
    may_differ = max(len(same) // 4, 1) if len(same) > 1 else 0
    if options.exact and same.count(False) > may_differ:
        raise Disagreement(f"only {sum(same)} of {len(same)} texts are the same")
    return count_same_texts(ours, theirs)
