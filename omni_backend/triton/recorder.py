"""Reports metrics to Triton. Each report is a round trip to the server, so a thread of its own makes them."""

import threading
from collections import deque
from typing import Any

import triton_python_backend_utils as pb

from omni_backend.metrics import Metric

FLUSH_SECONDS = 0.05
Series = tuple[Metric, tuple[tuple[str, str], ...]]


class TritonRecorder:
    def __init__(self, **labels: str) -> None:
        self._labels = labels
        self._lock = threading.Lock()
        self._values: dict[Series, float] = {}  # a counter's growth, or a gauge's new value
        self._gauges: dict[Series, float] = {}
        self._observations: deque[tuple[Series, float]] = deque(maxlen=100_000)
        self._families: dict[Metric, Any] = {}
        self._series: dict[Series, Any] = {}
        self._pending = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="omni-metrics", daemon=True)
        self._thread.start()

    def __call__(self, metric: Metric, value: float, **labels: str) -> None:
        series = (metric, tuple(labels.items()))
        with self._lock:
            if metric.kind == "HISTOGRAM":
                self._observations.append((series, value))
            elif metric.kind == "COUNTER":
                self._values[series] = self._values.get(series, 0) + value
            elif self._gauges.get(series) != value:
                self._values[series] = self._gauges[series] = value
            else:
                return
        self._pending.set()

    def close(self) -> None:
        self._closed.set()
        self._pending.set()
        self._thread.join(5)
        self._series.clear()  # before their families
        self._families.clear()

    def _run(self) -> None:
        while self._pending.wait() and not self._closed.wait(FLUSH_SECONDS):
            self._pending.clear()
            with self._lock:
                reports = [*self._values.items(), *self._observations]
                self._values.clear()
                self._observations.clear()
            for series, value in reports:
                target, kind = self._target(series), series[0].kind
                (target.observe if kind == "HISTOGRAM" else target.increment if kind == "COUNTER" else target.set)(
                    value
                )

    def _target(self, series: Series) -> Any:
        metric, labels = series
        if metric not in self._families:
            self._families[metric] = pb.MetricFamily(
                metric.name, metric.description, getattr(pb.MetricFamily, metric.kind)
            )
        if series not in self._series:
            buckets = {"buckets": list(map(float, metric.buckets))} if metric.kind == "HISTOGRAM" else {}
            self._series[series] = self._families[metric].Metric(labels=self._labels | dict(labels), **buckets)
        return self._series[series]
