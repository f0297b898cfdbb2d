"""Runs the parts in order, each in a process of its own, so that a crash or a hang fails only that part."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tools.gpu_check.parts import PARTS, Part, Setup
from tools.gpu_check.process import run_until
from tools.gpu_check.report import Report
from tools.gpu_check.versions import describe_machine, has_gpu

MIN_SECONDS = 20  # no part can finish faster, so none is started with less time left


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all, which are {', '.join(PARTS)}")
    parser.add_argument("--minutes", type=float, default=20, help="the time budget (default: 20)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument("--small", action="store_true", help="run in small sizes, which needs no GPU")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}; there are {', '.join(PARTS)}")
    return arguments


def run_parts(parts: dict[str, Part], deadline: float, report: Report, small: bool) -> bool:
    """Returns whether every part that the budget had room for has passed."""
    all_passed = True
    for name, part in parts.items():
        seconds_left = deadline - time.monotonic()
        if seconds_left < MIN_SECONDS:
            report.finish(name, "not run: no time was left")
            continue
        report.start(name)
        with tempfile.TemporaryDirectory(prefix="omni-gpu-check-") as scratch:
            setup = Setup(Path(scratch), small)
            # A small run has no limit for each part, because the simulated device is slower than any GPU.
            own_limit = math.inf if small else 60 * part.max_minutes
            outcome = run_until(part.command(setup), part.environment, min(seconds_left, own_limit))
            details = f"{part.purpose}\n\n{part.details(setup, outcome)}"
        if outcome.status is None and seconds_left < own_limit:
            report.finish(name, "stopped: the budget ended", outcome.seconds, details)
        else:
            report.finish(name, outcome.verdict, outcome.seconds, details)
            if not outcome.passed:
                all_passed = False
    return all_passed


def main() -> None:
    arguments = parse_arguments()
    # A shell's background jobs ignore SIGINT. The parts would inherit that, and could not be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline = time.monotonic() + 60 * arguments.minutes
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    if not (arguments.small or has_gpu()):
        sys.exit("make gpu: torch sees no GPU; SMALL=1 runs everything in small sizes without one")
    parts = {name: PARTS[name] for name in arguments.parts or PARTS}
    report = Report(arguments.report, describe_machine(arguments.small), list(parts))
    all_passed = run_parts(parts, deadline, report, arguments.small)
    print(f"The report is in {arguments.report}.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
