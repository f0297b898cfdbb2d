"""Gives each call of a pipeline its own state of torch's global random generators.

Some pipelines draw from those, and not from the generator that they are given. ERNIE-Image's prompt enhancer does, and
so does a scheduler with `stochastic_sampling`. Their output would follow the other requests, and not the seed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# The request's seed is XORed with this. With the same seed, the global generator would repeat the initial noise.
SEED_MASK = 0x9E3779B9


class GlobalGenerators:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._devices = [torch.device("cpu"), device] if device.type == "cuda" else [device]
        self._states = [torch.Generator(each).manual_seed(seed ^ SEED_MASK).get_state() for each in self._devices]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Has the global generators go on from where this call has left them, and then puts their states back."""
        previous = self._exchange(self._states)
        try:
            yield
        finally:
            self._states = self._exchange(previous)

    def _exchange(self, states: list[Tensor]) -> list[Tensor]:
        """Sets the generators' states, and returns those that they had."""
        previous = list(map(_state_of, self._devices))
        for device, state in zip(self._devices, states, strict=True):
            _set_state(device, state)
        return previous


def _state_of(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
