"""Adds a span for each stage to the trace that Triton keeps of a request.

Triton cannot do that itself, because one call to a stage carries many requests. The spans go to the collector that
Triton's command line names.
"""

import json
import logging
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from omni_backend.host.processes import command_line
from omni_backend.pipeline.request_handler import Trace
from omni_backend.pipeline.router import StageSpan

log = logging.getLogger(__name__)

DEFAULT_URL = "http://localhost:4318/v1/traces"  # Triton's own default
EXPORT_TIMEOUT_SECONDS = 2
EXPORT_DELAY_MS = 1000
_TRACEPARENT = re.compile(r'"traceparent": ?"(?P<header>00-(?P<trace_id>[\da-f]{32})-[\da-f]{16}-[\da-f]{2})"')


class Tracer:
    def __init__(self, server_pid: int, pipeline: str) -> None:
        self._pipeline = pipeline
        self._provider: Any = None
        flags = "\0".join(command_line(server_pid))
        if "mode=opentelemetry" not in flags:
            return
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            log.warning("traces will have no spans for the stages; install omni-backend[tracing]")
            return
        url_flag = re.search(r"opentelemetry,url=([^\0]+)", flags)
        url = url_flag[1] if url_flag else DEFAULT_URL
        if "://" not in url:
            url = f"http://{url}"
        resource = Resource.create({"service.name": "omni-backend"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(url, timeout=EXPORT_TIMEOUT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=EXPORT_DELAY_MS))

    def trace_of(self, request: Any) -> Trace | None:
        """Returns the function that reports a request's spans, or None if the request is not traced."""
        if self._provider is None:
            return None
        carrier = json.loads(request.trace().get_context() or "{}")
        # Over gRPC, Triton 2.51 loses about one traceparent header in ten, so clients may give it as a parameter too.
        given = _TRACEPARENT.search(request.parameters())
        if given and given["trace_id"] not in carrier.get("traceparent", ""):
            carrier = {"traceparent": given["header"]}
        return partial(self._report, carrier) if carrier else None

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    def _report(self, carrier: dict[str, str], request_id: str, spans: Sequence[StageSpan]) -> None:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(carrier)
        tracer = self._provider.get_tracer("omni-backend")
        wall_clock_offset = time.time() - time.monotonic()
        for span in spans:
            end_ns = int((span.ended + wall_clock_offset) * 1e9)
            start_ns = end_ns - int(span.stats.total_ms * 1e6)
            attributes = {f"omni.{name}": value for name, value in msgspec.structs.asdict(span.stats).items()}
            attributes["omni.request_id"] = request_id
            span_name = f"{self._pipeline}_{span.stage}"
            tracer.start_span(span_name, parent, attributes=attributes, start_time=start_ns).end(end_ns)
