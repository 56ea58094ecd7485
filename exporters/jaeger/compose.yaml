# Jaeger on this machine only, with traces in memory. Its UI is at http://127.0.0.1:16686.
#
#   docker compose -f exporters/jaeger/compose.yaml up
#   export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:4318/v1/traces
#
# Jaeger takes no logs or metrics, hence the variable for traces alone.
services:
  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    environment:
      COLLECTOR_OTLP_ENABLED: "true"
      # Inside the container. The host side of each port is loopback.
      COLLECTOR_OTLP_GRPC_HOST_PORT: 0.0.0.0:4317
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
