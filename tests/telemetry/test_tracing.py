"""The span that relayd adds to the writer's trace."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from dev.processes import HOST

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span for r in request.resource_spans for scope in r.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://{HOST}:{server.server_port}", spans
        server.shutdown()


def test_a_span_runs_from_the_commit_to_the_acknowledgement(outbox, relayd, read, collector, delivery):
    endpoint, spans = collector
    relay = relayd(outbox, env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
    relay.cli("setup")
    contexts = [None, "nonsense", f"00-{TRACE}-{PARENT}-00", f"00-{TRACE}-{PARENT}-01"]
    now = "SELECT (extract(epoch FROM clock_timestamp()) * 1e9)::bigint"
    before = outbox.value(now)
    for context in contexts:
        outbox.emit(headers=context and json.dumps({"traceparent": context}))
    after = outbox.value(now)
    relay.start()
    outbox.wait_confirmed()
    relay.stop()

    records = read(outbox.topic, 4)
    assert [record.headers.get("traceparent") for record in records] == [c and c.encode() for c in contexts]
    (span,) = spans
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.name) == (
        TRACE,
        PARENT,
        f"relay {outbox.topic}",
    )
    assert before < span.start_time_unix_nano < after
    assert span.end_time_unix_nano >= records[-1].timestamp * 10**6
