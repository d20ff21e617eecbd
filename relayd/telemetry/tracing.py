"""A span from commit to acknowledgement, in the trace of the application that wrote the event."""

import os
from collections.abc import Iterable

import structlog

from relayd.core.ack_tracker import Trace

log = structlog.get_logger()


class Tracer:
    """Configured by OpenTelemetry's own variables. The headers go to Kafka unchanged."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind, get_current_span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        os.environ.setdefault("OTEL_SERVICE_NAME", "relayd")
        self._provider = TracerProvider(resource=Resource.create(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("relayd")
        self._extract = TraceContextTextMapPropagator().extract
        self._kind, self._span_in = SpanKind.PRODUCER, get_current_span

    def delivered(self, traces: Iterable[Trace]) -> None:
        for topic, headers, committed_at in traces:
            carrier = {name: value.decode(errors="replace") for name, value in headers if value}
            parent = self._extract(carrier)
            if self._span_in(parent).get_span_context().is_valid:
                attributes = {
                    "messaging.system": "kafka",
                    "messaging.operation.name": "relay",
                    "messaging.operation.type": "send",
                    "messaging.destination.name": topic,
                }
                started = int(committed_at * 1e9)
                self._tracer.start_span(
                    f"relay {topic}", parent, self._kind, attributes, start_time=started
                ).end()

    def flush(self) -> None:
        self._provider.force_flush(1000)


def configured_tracer() -> Tracer | None:
    if not (
        os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    ):
        return None
    try:
        return Tracer()
    except ModuleNotFoundError:
        log.warning("an OTLP endpoint is set, but relayd makes spans only if installed with its `otel` extra")
        return None
