"""Times us and our peers in turn, and reports medians."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS = "omni"


@dataclass(frozen=True)
class Figure:
    suite: str
    work: str
    unit: str
    rates: dict[str, float | None]  # None for a peer that is not installed
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)
    agreement: str = ""

    def ratio(self, peer: str) -> float | None:
        ours, theirs = self.rates[OURS], self.rates[peer]
        return ours / theirs if ours and theirs else None


class Disagreement(Exception):
    """A speed means nothing if the outputs differ."""


def contest(
    suite: str,
    work: str,
    unit: str,
    amount: float,
    runners: Mapping[str, Callable[[int], Any] | None],
    compare: Callable[[Any, Any], str],
    rounds: int,
) -> Figure:
    """Each runner does `amount` of work for a round's number. Round 0 warms up, and may do less."""
    rates: dict[str, list[float]] = {name: [] for name, run in runners.items() if run}
    agreement = set()
    for number in range(rounds + 1):
        outputs = {}
        for name in list(rates)[:: 1 if number % 2 else -1]:
            run = runners[name]
            assert run is not None
            started = time.perf_counter()
            outputs[name] = run(number)
            if number:
                rates[name].append(amount / (time.perf_counter() - started))
                print(f"{work}, round {number}: {name} {rates[name][-1]:.4g} {unit}", file=sys.stderr)
        if number:
            agreement |= {compare(outputs[OURS], output) for name, output in outputs.items() if name != OURS}
    medians = {name: statistics.median(rates[name]) if name in rates else None for name in runners}
    spread = {name: (min(values), max(values)) for name, values in rates.items()}
    return Figure(suite, work, unit, medians, spread, max(agreement, default=""))
