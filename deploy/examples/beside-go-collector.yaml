# For a pod that already has a Go collector, on ports that do not collide with its own. The tests run it
# against v0.165, which needs --feature-gates=+service.profilesSupport and a profiles pipeline.
#
#   application --spans--> profcol (14317, 14318) --spans and profiles--> Go collector (4317)
#
# Links need no spans. Without `trace_correlation`, the application can keep sending to the Go collector.
extensions:
  health_check: {endpoint: "0.0.0.0:13134"}
receivers:
  profiling: {error_mode: ignore}
  otlp:
    protocols:
      grpc: {endpoint: "localhost:14317"}
      http: {endpoint: "localhost:14318"}
processors:
  symbolize:
  trace_correlation:
exporters:
  otlp_grpc: {endpoint: "localhost:4317", tls: {insecure: true}}
service:
  extensions: [health_check]
  telemetry:
    metrics: {readers: [{pull: {exporter: {prometheus: {host: localhost, port: 8889}}}}]}
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize, trace_correlation], exporters: [otlp_grpc]}
    traces: {receivers: [otlp], processors: [trace_correlation], exporters: [otlp_grpc]}
