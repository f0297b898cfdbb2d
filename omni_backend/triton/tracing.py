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
from omni_backend.pipeline.router import Visit

log = logging.getLogger(__name__)

DEFAULT_URL = "http://localhost:4318/v1/traces"  # Triton's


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
        url = next(iter(re.findall(r"opentelemetry,url=([^\0]+)", flags)), DEFAULT_URL)
        self._provider = TracerProvider(
            resource=Resource.create({"service.name": "omni-backend"}), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(url if "://" in url else f"http://{url}", timeout=2)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))

    def of(self, request: Any) -> Trace | None:
        if self._provider is None:
            return None
        carrier = json.loads(request.trace().get_context() or "{}")
        # Over gRPC, Triton 2.51 loses about one traceparent header in ten, so clients may give it as a parameter too.
        given = re.search(r'"traceparent": ?"(00-([\da-f]{32})-[\da-f]{16}-[\da-f]{2})"', request.parameters())
        if given and given[2] not in carrier.get("traceparent", ""):
            carrier = {"traceparent": given[1]}
        return partial(self._report, carrier) if carrier else None

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    def _report(self, carrier: dict[str, str], request_id: str, visits: Sequence[Visit]) -> None:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent, tracer = TraceContextTextMapPropagator().extract(carrier), self._provider.get_tracer("omni-backend")
        offset = time.time() - time.monotonic()
        for visit in visits:
            end = int((visit.ended + offset) * 1e9)
            facts = {f"omni.{name}": value for name, value in msgspec.structs.asdict(visit.stats).items()}
            tracer.start_span(
                f"{self._pipeline}_{visit.stage}",
                parent,
                attributes={"omni.request_id": request_id, **facts},
                start_time=end - int(visit.stats.total_ms * 1e6),
            ).end(end)
