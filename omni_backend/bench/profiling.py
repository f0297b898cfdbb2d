"""The gpu suite's server. After a contest it finds the slowest kernels, from its stages' traces of one more round."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from omni_backend.bench.contest import OURS, Cost, Figure, KernelTime, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_client import Client

SHOWN_KERNELS = 10
GPU_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")  # categories in torch's traces
CPU_EVENTS = ("cpu_op",)  # for traces that have none of those


@dataclass(frozen=True)
class ProfiledServer:
    client: Client
    traces: Path
    rounds: int

    def contest(
        self,
        work: str,
        unit: str,
        amount: float,
        ours: Callable[[Client, int], Any],
        cost: Cost | None = None,
        peers: Mapping[str, Callable[[int], Any] | None] | None = None,
        compare: Callable[[list[Any], list[Any]], str] = lambda ours, theirs: "",
    ) -> Figure:
        """Times `ours` beside the peers, as the function `contest` does. No timed round is profiled."""
        runners = {OURS: partial(ours, self.client), **(peers or {})}
        costs = dict.fromkeys(runners, cost) if cost else None
        figure = contest("gpu", work, unit, amount, runners, compare, self.rounds, costs)
        for old in self.traces.glob("*.trace.json"):
            old.unlink()
        ours(self._profiling_client(), self.rounds + 1)
        ours(self.client, self.rounds + 2)  # a stage writes its trace before the first step that asks for none
        figure.kernels = kernels_in(self.traces)
        return figure

    def _profiling_client(self) -> Client:
        methods = {name: partial(getattr(self.client, name), profile=True) for name in ("image", "text", "stream")}
        return cast(Client, SimpleNamespace(**methods))


@contextmanager
def profiled_server(kind: str, model: Path, options: Options, *settings: str) -> Iterator[ProfiledServer]:
    with (
        tempfile.TemporaryDirectory() as traces,
        serving(kind, model, options, f"profiler={traces}", *settings) as server,
    ):
        yield ProfiledServer(server.client, Path(traces), options.rounds)


def kernels_in(traces: Path) -> list[KernelTime]:
    events = [event for path in traces.glob("*.trace.json") for event in json.loads(path.read_bytes())["traceEvents"]]
    on_gpu = [event for event in events if event.get("cat") in GPU_EVENTS]
    microseconds, calls = Counter[str](), Counter[str]()
    for event in on_gpu or [event for event in events if event.get("cat") in CPU_EVENTS]:
        microseconds[event["name"]] += event["dur"]
        calls[event["name"]] += 1
    total = microseconds.total()
    return [
        KernelTime(name, calls[name], seconds=time / 1e6, share=time / total)
        for name, time in microseconds.most_common(SHOWN_KERNELS)
    ]
