"""Optional OpenTelemetry traces, made from each finished request's record. They cost nothing when off."""

import time
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

_IN_EVERY_SPAN = ("level", "event", "ms", "status")


class Traces:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "modserve"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=3)))
        self._tracer = self._provider.get_tracer("modserve")

    def record(self, event: dict[str, Any], headers: dict[bytes, bytes]) -> None:
        """One span, under the caller's `traceparent`. The event gains its trace id."""
        carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
        attributes = {
            f"modserve.{k}": v for k, v in event.items() if v is not None and k not in _IN_EVERY_SPAN
        }
        ended = time.time_ns()
        span = self._tracer.start_span(
            event["route"],
            propagate.extract(carrier),
            trace.SpanKind.SERVER,
            attributes | {"http.response.status_code": event["status"]},
            start_time=ended - int(event["ms"] * 1e6),
        )
        if event["status"] >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(ended)
        event["trace_id"] = trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()
