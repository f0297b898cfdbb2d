"""Reports metrics to Triton. Each report is a round trip to the server, so a thread of its own makes them."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Container
from typing import Any

import triton_python_backend_utils as pb

from omni_backend.host.threads import restarting_thread
from omni_backend.metrics import Metric
from omni_backend.triton.context import Context

FLUSH_SECONDS = 0.05
CHECK_SECONDS = 1.0  # the interval between checks for other instances of the model
MAX_QUEUED_OBSERVATIONS = 100_000
JOIN_SECONDS = 5.0

Series = tuple[Metric, tuple[tuple[str, str], ...]]  # a metric with its labels


class TritonRecorder:
    """Collects a model's metrics, and reports them in the background.

    In Triton, all models that use the same name and labels share one series, and so do two instances of one model.
    """

    def __init__(self, context: Context, **labels: str) -> None:
        self._context = context
        self._labels = labels
        self._lock = threading.Lock()
        self._values: dict[Series, float] = {}  # not yet reported: a counter's increase, or a gauge's new value
        self._gauges: dict[Series, float] = {}  # the latest value of each of this model's gauges
        self._observations: deque[tuple[Series, float]] = deque(maxlen=MAX_QUEUED_OBSERVATIONS)
        self._families: dict[Metric, Any] = {}
        self._handles: dict[Series, Any] = {}
        self._pending = threading.Event()
        self._closed = threading.Event()
        self._thread = restarting_thread("omni-metrics", self._run)
        self._thread.start()

    def __call__(self, metric: Metric, value: float, **labels: str) -> None:
        series = (metric, tuple(labels.items()))
        with self._lock:
            if metric.kind == "HISTOGRAM":
                self._observations.append((series, value))
            elif metric.kind == "COUNTER":
                self._values[series] = self._values.get(series, 0) + value
            elif self._gauges.get(series) != value:
                self._gauges[series] = value
                self._values[series] = value
            else:
                return
        self._pending.set()

    def set_for_another(self, metric: Metric, value: float, **labels: str) -> None:
        """Sets another model's gauge once. Unlike this model's own gauges, it is never set again or zeroed."""
        with self._lock:
            self._values[metric, tuple(labels.items())] = value
        self._pending.set()

    def close(self, zero: Container[Metric] | None = None) -> None:
        """Sets this model's gauges to 0, since the series outlive the model. `zero` limits that to some metrics."""
        with self._lock:
            for metric, labels in self._gauges:
                if zero is None or metric in zero:
                    self._values[metric, labels] = 0
        self._closed.set()
        self._pending.set()
        self._thread.join(JOIN_SECONDS)

    def _run(self) -> None:
        known_instances: list[str] | None = None
        check_at = 0.0
        while not self._closed.is_set():
            if self._pending.wait(CHECK_SECONDS):
                self._closed.wait(FLUSH_SECONDS)
            if self._gauges and time.monotonic() >= check_at:
                instances = self._context.live_instances()
                check_at = time.monotonic() + CHECK_SECONDS / 2
                if instances != known_instances:  # Another instance may have overwritten this one's gauges.
                    known_instances = instances
                    with self._lock:
                        self._values = self._gauges | self._values
            self._flush()
        self._flush()

    def _flush(self) -> None:
        self._pending.clear()
        with self._lock:
            reports = [*self._values.items(), *self._observations]
            self._values.clear()
            self._observations.clear()
        for series, value in reports:
            handle = self._handle_for(series)
            metric, _ = series
            if metric.kind == "HISTOGRAM":
                handle.observe(value)
            elif metric.kind == "COUNTER":
                handle.increment(value)
            else:
                handle.set(value)

    def _handle_for(self, series: Series) -> Any:
        metric, labels = series
        if metric not in self._families:
            kind = getattr(pb.MetricFamily, metric.kind)
            self._families[metric] = _never_freed(pb.MetricFamily(metric.name, metric.description, kind))
        if series not in self._handles:
            buckets = {"buckets": list(map(float, metric.buckets))} if metric.kind == "HISTOGRAM" else {}
            handle = self._families[metric].Metric(labels=self._labels | dict(labels), **buckets)
            self._handles[series] = _never_freed(handle)
        return self._handles[series]


def _never_freed(handle: Any) -> Any:
    """Leaks a reference to one of Triton's handles, so that Python never frees it.

    Triton frees a series when the first model drops it, and then crashes when another model reports to it.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle
