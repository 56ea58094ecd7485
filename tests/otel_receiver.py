"""An OTLP/HTTP receiver that decodes what it gets with the protocol's own definitions."""

import collections
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from jobs import free_port
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _attributes(owner):
    return {each.key: _value(each.value) for each in owner.attributes}


def _spans(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield SimpleNamespace(
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                trace=span.trace_id.hex(),
                name=span.name,
                kind=_attributes(span)["dltrace.kind"],
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                attributes=_attributes(span),
                error=span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
                links=[link.span_id.hex() for link in span.links],
                events=[(event.name, _attributes(event)) for event in span.events],
                resource=_attributes(group.resource),
            )


def _logs(body):
    for group in ExportLogsServiceRequest.FromString(body).resource_logs:
        for record in (record for scope in group.scope_logs for record in scope.log_records):
            yield SimpleNamespace(
                event=record.event_name,
                level=record.severity_text,
                message=record.body.string_value,
                trace=record.trace_id.hex(),
                span=record.span_id.hex(),
                attributes=_attributes(record),
            )


def _points(body):
    for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
        for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
            for point in getattr(metric, metric.WhichOneof("data")).data_points:
                value = getattr(point, point.WhichOneof("value"))
                yield SimpleNamespace(
                    name=metric.name, time=point.time_unix_nano, value=value, attributes=_attributes(point)
                )


class Receiver:
    """Keeps what it has received across `stop` and `start`. A path in `refused` gets that status."""

    def __init__(self, tls=None):
        self.port, self._tls, self._server = free_port(), tls, None
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"}
        self.spans, self.logs, self.points, self.headers, self.bytes = [], [], [], [], b""
        self.refused = {}

    def start(self):
        receiver = self
        routes = {
            "/v1/traces": (_spans, self.spans),
            "/v1/logs": (_logs, self.logs),
            "/v1/metrics": (_points, self.points),
        }

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path not in receiver.refused:
                    decode, kept = routes[self.path]
                    kept.extend(list(decode(body)))
                    receiver.headers.append(self.headers)
                    receiver.bytes += body
                self.send_response(receiver.refused.get(self.path, 200))
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", self.port), Handler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def of_kind(self, kind):
        return [span for span in self.spans if span.kind == kind]

    def by_id(self):
        return {span.id: span for span in self.spans}

    def assert_one_trace(self, root_parent=""):
        """Each span came once, and each parent and link leads to one that came."""
        counts = collections.Counter(span.id for span in self.spans)
        assert [span.name for span in self.spans if counts[span.id] > 1] == []
        assert [(span.name, span.parent) for span in self.spans if span.parent not in counts] == [("run", root_parent)]
        assert {link for span in self.spans for link in span.links} <= counts.keys()
        assert len({span.trace for span in self.spans}) == 1
