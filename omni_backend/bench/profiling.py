"""Runs the gpu suite's server. After the timed rounds, it profiles one more for each figure's slowest kernels."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from omni_backend.bench.contest import OURS, Compare, Cost, Figure, KernelTime, Runner, contest, no_remark
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_client import Client, OmniError

SHOWN_KERNELS = 10
# The categories of a torch trace's events that count as kernels. A CPU has torch's ops in their place.
KERNEL_EVENTS = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}

Round = Callable[[Client, int], Any]  # does one round's work, given the client and the round's number


class ProfiledServer:
    def __init__(self, client: Client, traces: Path, options: Options) -> None:
        self.client = client
        self._traces = traces
        self._options = options
        self._to_profile: list[tuple[Figure, Round]] = []

    def contest(
        self,
        work: str,
        unit: str,
        amount: float,
        ours: Round,
        cost: Cost | None = None,
        peers: Mapping[str, Runner | None] | None = None,
        compare: Compare = no_remark,
        profiled: Round | None = None,
    ) -> Figure:
        """Times `ours` beside the peers. `profiled` is the round to profile, if `ours` does more than it times."""
        runners = {OURS: partial(ours, self.client), **(peers or {})}
        costs = dict.fromkeys(runners, cost) if cost else None
        figure = contest("gpu", work, unit, amount, runners, compare, self._options.rounds, costs)
        self._to_profile.append((figure, profiled or ours))
        return figure

    def profile(self) -> None:
        """Gives each figure its kernels. This comes last, since a profiler that has run may slow later launches."""
        methods = {name: partial(getattr(self.client, name), profile=True) for name in ("image", "text", "stream")}
        profiling_client = cast(Client, SimpleNamespace(**methods))
        for figure, run_round in self._to_profile:
            for old in self._traces.glob("*.trace.json"):
                old.unlink()
            try:
                run_round(profiling_client, self._options.rounds + 1)
                run_round(self.client, self._options.rounds + 2)  # an unprofiled round makes each stage write its trace
            except OmniError as error:  # the figure has been measured, and stands without its kernels
                print(f"{figure.work} could not be profiled: {error}", file=sys.stderr)
            figure.kernels = kernels_in(self._traces, self._options.device)


@contextmanager
def profiled_server(kind: str, model: Path, options: Options, *settings: str) -> Iterator[ProfiledServer]:
    with (
        tempfile.TemporaryDirectory() as traces,
        serving(kind, model, options, f"profiler={traces}", *settings) as running,
    ):
        server = ProfiledServer(running.client, Path(traces), options)
        yield server
        server.profile()


def kernels_in(traces: Path, device: str) -> list[KernelTime]:
    microseconds = Counter[str]()
    calls = Counter[str]()
    for path in traces.glob("*.trace.json"):
        for event in json.loads(path.read_bytes())["traceEvents"]:
            if event.get("cat") in KERNEL_EVENTS[device]:
                microseconds[event["name"]] += event["dur"]
                calls[event["name"]] += 1
    total = microseconds.total()
    return [
        KernelTime(name, calls[name], seconds=time / 1e6, share=time / total)
        for name, time in microseconds.most_common(SHOWN_KERNELS)
    ]
