# Takes OTLP from agents and passes it on, through a queue on disk. It needs no privileges.
extensions:
  health_check: {endpoint: "0.0.0.0:13133"}
  file_storage: {directory: queue, create_directory: true}
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}
processors:
  memory_limiter: {check_interval: 1s, limit_percentage: 80}
exporters:
  otlp_grpc:
    endpoint: ${env:BACKEND:-backend:4317}
    sending_queue: {storage: file_storage, batch: {flush_timeout: 1s}}
service:
  extensions: [health_check, file_storage]
  pipelines:
    profiles: &all {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_grpc]}
    traces: *all
    metrics: *all
    logs: *all
