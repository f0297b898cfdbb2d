"""Cosmos3 Omni. The reference is diffusers' pipeline."""

import functools
import io
import json
import re
import shutil

import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file, save_file

from omni_backend.bench.cosmos3 import StockCosmos3, save_random_cosmos3
from omni_backend.models.cosmos3.model import ADAPTABLE
from tests.support.families import Answer, Case


def _case(prompt, seed, height, width, steps, **more):
    return Case(prompt, {"seed": seed, "height": height, "width": width, "num_inference_steps": steps, **more})


CASES = {
    "plain": _case("a cat on a wall.", 1, 64, 96, 4),
    "half patches": _case("", 2, 48, 80, 3, guidance_scale=2.5),
    "unguided": _case("a red house by the old tree " * 9, 3, 64, 32, 2, guidance_scale=1, negative_prompt="dark"),
    "negative": _case("a dog", 4, 32, 64, 3, negative_prompt="blurred, dark... " * 5),
    "shifted": _case("a bird", 5, 32, 32, 5, flow_shift=3.0, guidance_scale=3),
}
VIDEOS = {
    "plain": _case("a cat walks.", 1, 32, 64, 3, num_frames=9),
    "slow": _case("", 2, 48, 16, 3, num_frames=13, fps=10, negative_prompt="still...", flow_shift=3.0),
    "one frame": _case("a dog", 3, 32, 32, 2, num_frames=1, guidance_scale=1),
}


def save(folder, **settings):
    save_random_cosmos3(folder, width=64, layers=2, heads=4, **settings)


def save_adapter(folder, adapter, merged):
    """Saves a random adapter, and a copy of the checkpoint with the adapter merged in."""
    halves = {}
    generator = torch.Generator().manual_seed(0)
    for path in shutil.copytree(folder, merged).glob("transformer/*.safetensors"):
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        for name, weight in weights.items():
            layer = name.removesuffix(".weight")
            if re.fullmatch(ADAPTABLE, layer):
                up, down = (torch.randn(size, 2, generator=generator) / 6 for size in weight.shape)
                halves[f"base_model.model.{layer}.lora_A.weight"] = down.T
                halves[f"base_model.model.{layer}.lora_B.weight"] = up
                weight += up @ down.T
        save_file(weights, path, {"format": "pt"})
    save_file({name: half.contiguous() for name, half in halves.items()}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    return merged


@functools.cache
def stock(folder):
    return StockCosmos3(folder)


def frames_of(apng):
    return Answer([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(io.BytesIO(apng)))])


def expected_video(folder, case):
    return Answer(stock(folder).videos(case.prompt, **case.params)[0])


def expected(folder, name):
    return Answer(stock(folder)(CASES[name].prompt, **CASES[name].params))
