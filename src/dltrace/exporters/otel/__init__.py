"""A run as OpenTelemetry spans, log records and metrics. Only `sdk` imports the SDK."""
