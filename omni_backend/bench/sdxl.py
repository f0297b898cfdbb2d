"""Measures the diffusers backend on a small SDXL, for clients that ask for different numbers of steps.

diffusers cannot batch such requests, so it runs them one after the other.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from omni_backend.bench import published_dit
from omni_backend.bench.contest import OURS, Cost, Figure, Runner, contest
from omni_backend.bench.dit import PROMPT_WORDS, call_stock, stock_pipeline, unet_step_flops
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, from_clients, serving, serving_peer
from omni_backend.bench.work import WARM_UP_STEPS, compare_images, counted, image_parameters, prompts
from omni_client import Client

HEADS = 1  # a fifth of the published UNet's width, at its published depth
STEPS_SPREAD = (0.2, 1.8)  # the fewest steps and the most, as multiples of --steps


def mixed_steps(options: Options) -> Figure:
    factors = np.linspace(*STEPS_SPREAD, options.clients)
    step_counts = [max(round(factor * options.steps), 1) for factor in factors]

    def requests(number: int) -> list[dict[str, Any]]:
        texts = prompts(number, [PROMPT_WORDS] * options.clients)
        return [
            {"prompt": text, "seed": number, **image_parameters(options.size, steps if number else WARM_UP_STEPS)}
            for text, steps in zip(texts, step_counts, strict=False)
        ]

    def server_round(client: Client, number: int) -> list[Any]:
        return from_clients(options.clients, lambda request: client.image(**request).images[0], requests(number))

    def diffusers_round(stock: Any, number: int) -> list[Any]:
        return [call_stock(stock, **request)[0] for request in requests(number)]

    with tempfile.TemporaryDirectory() as scratch:
        folder = published_dit.sdxl(Path(scratch), HEADS)
        cost = Cost(unet_step_flops(folder, options.size) * float(np.mean(step_counts)))
        stock = None if "diffusers" in options.skip else stock_pipeline(folder, options)
        with (
            serving("image", folder, options, "load_format=dummy") as ours,
            serving_peer("image", folder, options, "load_format=dummy") as peer,
        ):
            runners: dict[str, Runner] = {OURS: partial(server_round, ours.client)}
            if stock:
                runners["diffusers"] = partial(diffusers_round, stock)
            if peer:
                runners[PEER] = partial(server_round, peer)
            clients = f"{counted(options.clients, 'client')} of {step_counts[0]} to {step_counts[-1]} steps"
            return contest(
                suite="image",
                work=f"SDXL, {options.size}x{options.size}, {clients}",
                unit="images/s",
                amount=options.clients,
                runners=runners,
                compare=partial(compare_images, options),
                rounds=options.rounds,
                costs=dict.fromkeys(runners, cost),
            )
