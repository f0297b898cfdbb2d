"""Times us and our peers in turn, and reports medians."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

OURS = "omni"
MAX_KERNEL_NAME = 120  # characters; a C++ template's name can have thousands
TIME_UNITS = {"s": 1, "ms": 1e3}  # a figure in these is shown as a time, and not as a rate

Runner = Callable[[int], Any]  # does one round's work, given the round's number
Compare = Callable[[list[Any], list[Any]], str]  # gives a remark on our outputs and a peer's, or raises Disagreement


@dataclass(frozen=True)
class Cost:
    """What one unit of work cannot do without."""

    flops: float = 0.0
    bytes: float = 0.0  # read from memory


@dataclass(frozen=True)
class Machine:
    name: str
    flops: float  # a second, in the quickest matrix product at hand
    bytes: float

    def __str__(self) -> str:
        return f"{self.name}, {self.flops / 1e9:.0f} GFLOP/s, {self.bytes / 1e9:.0f} GB/s"

    def limit(self, cost: Cost) -> tuple[float, str]:
        """Returns the most units of work that it could do in a second, and what bounds that."""
        seconds, bound = max((cost.flops / self.flops, "matrix"), (cost.bytes / self.bytes, "memory"))
        return 1 / seconds, bound

    def share(self, cost: Cost | None, rate: float) -> str:
        if cost is None:
            return ""
        limit, bound = self.limit(cost)
        return f" ({rate / limit:.0%} of {bound})"


@dataclass(frozen=True)
class KernelTime:
    name: str
    calls: int
    seconds: float  # in all of its calls
    share: float  # of all kernels' time


@dataclass
class Figure:
    suite: str
    work: str
    unit: str
    rates: dict[str, float | None]  # None for a peer that is not installed
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)  # for each peer, such as how the outputs agree
    costs: dict[str, Cost] = field(default_factory=dict)
    kernels: list[KernelTime] = field(default_factory=list)  # our slowest, where a suite profiles them

    def ratio(self, peer: str) -> float | None:
        """Above 1, we are the quicker."""
        ours = self.rates[OURS]
        theirs = self.rates[peer]
        return ours / theirs if ours and theirs else None


@dataclass(frozen=True)
class Timed:
    """From a runner whose time is not that of its whole call."""

    seconds: float
    output: Any = None


class Disagreement(Exception):
    """A speed means nothing if the outputs differ."""


def contest(
    suite: str,
    work: str,
    unit: str,
    amount: float,
    runners: Mapping[str, Runner | None],
    compare: Compare,
    rounds: int,
    costs: Mapping[str, Cost] | None = None,
    compare_by_peer: Mapping[str, Compare] | None = None,
) -> Figure:
    """Times the runners in turn. Each does `amount` of work in a round. Round 0 warms up, and may do less.

    A runner that is None is reported as missing. `compare` gets our outputs and a peer's, one for each round so far.
    `compare_by_peer` replaces it for the peers that it names.
    """
    present = {name: run for name, run in runners.items() if run}
    comparisons = {name: compare for name in present if name != OURS}
    for name, own_compare in (compare_by_peer or {}).items():
        if name in present:
            comparisons[name] = own_compare
    rates: dict[str, list[float]] = {name: [] for name in present}
    outputs: dict[str, list[Any]] = {name: [] for name in present}
    remarks = {}
    for number in range(rounds + 1):
        order = list(present)
        if number % 2 == 0:  # so that no runner always follows the same one
            order.reverse()
        for name in order:
            started = time.perf_counter()
            output = present[name](number)
            timed = output if isinstance(output, Timed) else Timed(time.perf_counter() - started, output)
            if number:
                rates[name].append(amount / timed.seconds)
                outputs[name].append(timed.output)
                print(f"{work}, round {number}: {name} {_shown(rates[name][-1], unit)}", file=sys.stderr)
        if number:
            remarks = {name: check(outputs[OURS], outputs[name]) for name, check in comparisons.items()}
    medians = {name: statistics.median(rates[name]) if name in rates else None for name in runners}
    spread = {name: (min(values), max(values)) for name, values in rates.items()}
    return Figure(suite, work, unit, medians, spread, remarks, dict(costs or {}))


def table(figures: Sequence[Figure], machine: Machine) -> str:
    lines = ["| Suite | Work | Ours | Limit | Peer | Theirs | Ratio | Remarks |", "|---" * 8 + "|"]
    for figure in figures:
        cells = {
            name: _shown(rate, figure.unit) + machine.share(figure.costs.get(name), rate)
            if rate is not None
            else "missing"
            for name, rate in figure.rates.items()
        }
        cost = figure.costs.get(OURS)
        ours = (figure.suite, figure.work, cells[OURS], _shown(machine.limit(cost)[0], figure.unit) if cost else "")
        if len(cells) == 1:
            lines.append(f"| {' | '.join(ours)} | none |  |  | {figure.remarks.get(OURS, '')} |")
        for peer in [name for name in cells if name != OURS]:
            ratio = f"{figure.ratio(peer):.2f}" if figure.ratio(peer) else ""
            row = (*ours, peer, cells[peer], ratio, figure.remarks.get(peer, ""))
            lines.append(f"| {' | '.join(row)} |")
    return "\n".join(lines)


def kernel_table(figure: Figure) -> str:
    lines = [f"The slowest kernels of: {figure.work}", "", "| Kernel | Calls | ms | Share |", "|---" * 4 + "|"]
    for kernel in figure.kernels:
        name = kernel.name[:MAX_KERNEL_NAME]
        lines.append(f"| `{name}` | {kernel.calls} | {1000 * kernel.seconds:.2f} | {kernel.share:.0%} |")
    return "\n".join(lines)


def _shown(rate: float, unit: str) -> str:
    value = TIME_UNITS[unit] / rate if unit in TIME_UNITS else rate
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"
