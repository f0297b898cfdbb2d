"""Times us and our peers in turn, and reports medians."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

OURS = "omni"
MAX_KERNEL_NAME = 120  # characters; a C++ template's name can have thousands
TIME_UNITS = {"s": 1, "ms": 1e3}  # a figure in one of these units is shown as a time, and not as a rate

Runner = Callable[[int], Any]  # does one round's work, given the round's number
Compare = Callable[[list[Any], list[Any]], str]  # gives a remark on our outputs and a peer's, or raises Disagreement


@dataclass(frozen=True)
class Cost:
    """Gives the least arithmetic and memory traffic that one unit of work needs."""

    flops: float = 0.0
    bytes: float = 0.0  # read from memory


@dataclass(frozen=True)
class Machine:
    """Describes the best rates that were measured on this machine."""

    name: str
    flops: float  # operations per second, in the fastest available matrix product
    bytes: float  # bytes read from memory per second

    def __str__(self) -> str:
        return f"{self.name}, {self.flops / 1e9:.0f} GFLOP/s, {self.bytes / 1e9:.0f} GB/s"

    def limit(self, cost: Cost) -> tuple[float, str]:
        """Returns the most units of work that the machine could do in a second, and which resource bounds that."""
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
    seconds: float  # the total over all calls of the kernel
    share: float  # the kernel's fraction of the time of all kernels


@dataclass
class Figure:
    """Holds the results of one piece of work, for us and for each peer."""

    suite: str
    work: str
    unit: str
    rates: dict[str, float | None]  # the medians, with None for a peer that is not installed
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)  # the lowest rate and the highest
    remarks: dict[str, str] = field(default_factory=dict)  # for each peer, such as how the outputs agree
    costs: dict[str, Cost] = field(default_factory=dict)
    kernels: list[KernelTime] = field(default_factory=list)  # our slowest kernels, if the suite profiles

    def ratio(self, peer: str) -> float | None:
        """Returns our rate divided by a peer's. Above 1, we are the quicker."""
        ours = self.rates[OURS]
        theirs = self.rates[peer]
        return ours / theirs if ours and theirs else None


@dataclass(frozen=True)
class Timed:
    """Lets a runner report its own time, if only a part of its call counts."""

    seconds: float
    output: Any = None


class Disagreement(Exception):
    """Stops a benchmark whose outputs are wrong or differ from a peer's, since its speed would mean nothing."""


def no_remark(ours: list[Any], theirs: list[Any]) -> str:
    return ""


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
    return Figure(suite, work, unit, rates=medians, spread=spread, remarks=remarks, costs=dict(costs or {}))


def table(figures: Sequence[Figure], machine: Machine) -> str:
    """Returns a Markdown table with a row for each figure and peer."""
    lines = ["| Suite | Work | Ours | Limit | Peer | Theirs | Ratio | Remarks |", "|---" * 8 + "|"]
    for figure in figures:
        cost = figure.costs.get(OURS)
        limit = _shown(machine.limit(cost)[0], figure.unit) if cost else ""
        ours = f"| {figure.suite} | {figure.work} | {_rate_cell(figure, OURS, machine)} | {limit}"
        peers = [name for name in figure.rates if name != OURS]
        if not peers:
            lines.append(f"{ours} | none |  |  | {figure.remarks.get(OURS, '')} |")
        for peer in peers:
            theirs = _rate_cell(figure, peer, machine)
            ratio = f"{figure.ratio(peer):.2f}" if figure.ratio(peer) else ""
            lines.append(f"{ours} | {peer} | {theirs} | {ratio} | {figure.remarks.get(peer, '')} |")
    return "\n".join(lines)


def _rate_cell(figure: Figure, name: str, machine: Machine) -> str:
    rate = figure.rates[name]
    if rate is None:
        return "missing"
    return _shown(rate, figure.unit) + machine.share(figure.costs.get(name), rate)


def kernel_table(figure: Figure) -> str:
    lines = [f"The slowest kernels of: {figure.work}", "", "| Kernel | Calls | ms | Share |", "|---" * 4 + "|"]
    for kernel in figure.kernels:
        name = kernel.name[:MAX_KERNEL_NAME]
        lines.append(f"| `{name}` | {kernel.calls} | {1000 * kernel.seconds:.2f} | {kernel.share:.0%} |")
    return "\n".join(lines)


def _shown(rate: float, unit: str) -> str:
    value = TIME_UNITS[unit] / rate if unit in TIME_UNITS else rate
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"
