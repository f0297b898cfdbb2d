"""Takes traces by OTLP over HTTP, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "json" in self.headers["Content-Type"]:
            groups = [scope for each in json.loads(body)["resourceSpans"] for scope in each["scopeSpans"]]
            spans = [(s["traceId"], s["name"], s["spanId"], s.get("parentSpanId")) for g in groups for s in g["spans"]]
        else:
            groups = [
                scope
                for each in ExportTraceServiceRequest.FromString(body).resource_spans
                for scope in each.scope_spans
            ]
            spans = [
                (s.trace_id.hex(), s.name, s.span_id.hex(), s.parent_span_id.hex()) for g in groups for s in g.spans
            ]
        self.server.spans += spans
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.spans = f"http://127.0.0.1:{self.server_port}/v1/traces", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def trace(self, trace_id):
        """Each span's id and its parent's, by name."""
        return {name: (own, parent) for trace, name, own, parent in self.spans if trace == trace_id}
