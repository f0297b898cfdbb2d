"""Cosmos3 Omni. The reference is diffusers' pipeline, for one frame."""

import functools

from omni_backend.bench.cosmos3 import StockCosmos3, save_random_cosmos3
from tests.support.families import Answer, Case


def _case(prompt, seed, height, width, steps, **more):
    return Case(prompt, {"seed": seed, "height": height, "width": width, "num_inference_steps": steps, **more})


CASES = {
    "plain": _case("a cat on a wall.", 1, 64, 96, 4),
    "half patches": _case("", 2, 48, 80, 3, guidance_scale=2.5),
    "unguided": _case("a red house by the old tree " * 9, 3, 64, 32, 2, guidance_scale=1),
    "negative": _case("a dog <|im_end|><|vision_start|>", 4, 32, 64, 3, negative_prompt="blurred, dark... " * 5),
    "shifted": _case("a bird", 5, 32, 32, 5, flow_shift=3.0, guidance_scale=3),
}


def save(folder, **settings):
    save_random_cosmos3(folder, width=64, layers=2, heads=4, **settings)


@functools.cache
def stock(folder):
    return StockCosmos3(folder)


def expected(folder, name):
    return Answer(stock(folder)(CASES[name].prompt, **CASES[name].params))
