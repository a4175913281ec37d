# For Grafana Pyroscope, which takes OTLP on its usual port. It follows Pyroscope's source, and has not been run against it.
receivers:
  profiling:
processors:
  symbolize:
  # Each resource attribute is a label of the series there, and a PID would start a new one for each process.
  resource: {attributes: [{action: delete, key: process.pid}]}
exporters:
  otlp_grpc:
    endpoint: ${env:BACKEND:-localhost:4040}
    tls: {insecure: true}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize, resource], exporters: [otlp_grpc]}
