#!/bin/sh
# Runs Jaeger 1.x from PATH, without Docker. It keeps traces in memory, and ends with Ctrl-C.
#
#   exporters/jaeger/start.sh [UI_PORT [ZIPKIN_PORT]]
#
# Jaeger listens on every interface unless each of its ports is given an address. Those not needed get a free one.
set -eu

ui=127.0.0.1:${1:-16686}
zipkin=127.0.0.1:${2:-9411}
spare=127.0.0.1:0

if ! command -v jaeger-all-in-one > /dev/null; then
    echo "jaeger-all-in-one is not on PATH. conda-forge has a package of that name." >&2
    exit 127
fi

cat <<END
Jaeger is at http://$ui. To send to it:
  export OTEL_TRACES_EXPORTER=zipkin_json OTEL_EXPORTER_ZIPKIN_ENDPOINT=http://$zipkin/api/v2/spans
END

# Versions that have an OTLP receiver would open it on every interface. As a flag, this would stop older ones.
export COLLECTOR_OTLP_ENABLED=false

exec jaeger-all-in-one \
    --log-level=error \
    --query.http-server.host-port="$ui" \
    --collector.zipkin.host-port="$zipkin" \
    --admin.http.host-port="$spare" \
    --collector.grpc-server.host-port="$spare" \
    --collector.http-server.host-port="$spare" \
    --http-server.host-port="$spare" \
    --processor.jaeger-binary.server-host-port="$spare" \
    --processor.jaeger-compact.server-host-port="$spare" \
    --processor.zipkin-compact.server-host-port="$spare" \
    --query.grpc-server.host-port="$spare"
