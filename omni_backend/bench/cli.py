"""`omni bench`."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from omni_backend.bench.contest import OURS, Disagreement, Figure
from omni_backend.bench.options import Options
from omni_backend.config.fields import integer
from omni_backend.errors import StartError
from omni_client import OmniError

SUITES = ("image",)


def main(arguments: Sequence[str]) -> None:
    count = integer(1, 10_000)
    count.__name__ = "count"  # for argparse's error message
    parser = argparse.ArgumentParser(prog="omni bench", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", help="a checkpoint in place of the suite's own")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for us and the peers")
    parser.add_argument("--rounds", type=count, default=5, help="timed rounds, whose median counts")
    parser.add_argument("--clients", type=count, default=16, help="requests at once")
    parser.add_argument("--size", type=count, default=128, help="a picture's side")
    parser.add_argument("--steps", type=count, default=20, help="denoising steps")
    args = vars(parser.parse_args(arguments))
    suite = import_module(f"omni_backend.bench.{args.pop('suite')}")
    options = Options(**args)
    try:
        figures = list(suite.run(options))
    except (Disagreement, OmniError) as error:
        raise StartError(str(error)) from None
    print(f"{_machine()}; {options.dtype}; median of {options.rounds}\n\n{table(figures)}\n")
    print(json.dumps({"machine": _machine(), **args, "figures": [dataclasses.asdict(figure) for figure in figures]}))


def table(figures: Sequence[Figure]) -> str:
    lines = ["| Suite | Work | Ours | Peer | Theirs | Ratio | Outputs |", "|---" * 7 + "|"]
    for figure in figures:
        for peer, rate in figure.rates.items():
            if peer != OURS:
                ours, ratio = f"{figure.rates[OURS]:.3g} {figure.unit}", figure.ratio(peer)
                theirs = f"{rate:.3g} | {ratio:.2f}" if rate else "missing | "
                lines.append(f"| {figure.suite} | {figure.work} | {ours} | {peer} | {theirs} | {figure.agreement} |")
    return "\n".join(lines)


def _machine() -> str:
    names = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    return f"{names[0] if names else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
