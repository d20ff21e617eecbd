"""OpenTelemetry context, for applications that have loaded OpenTelemetry. Others have none to carry."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def current_headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    context = sys.modules.get("opentelemetry.context")
    if context is not None and context.get_current():
        from opentelemetry import propagate

        propagate.inject(carrier)
    return carrier


@contextmanager
def continued(
    name: str, headers: Mapping[str, bytes | None], attributes: Mapping[str, str | int]
) -> Iterator[None]:
    """A consumer span that is a child of the one in `headers`, with their baggage current too."""
    if "opentelemetry.trace" not in sys.modules:
        yield
        return
    from opentelemetry import context, propagate, trace

    carrier = {name: value.decode(errors="replace") for name, value in headers.items() if value}
    token = context.attach(propagate.extract(carrier))
    try:
        # An exception's text may quote the payload, so only its type goes on the span.
        with trace.get_tracer("relayd.inbox").start_as_current_span(
            name,
            kind=trace.SpanKind.CONSUMER,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR)
                raise
    finally:
        context.detach(token)
