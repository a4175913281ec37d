# For a Parca server that takes OTLP profiles of version 1.10. It has not been run against Parca.
receivers:
  profiling:
processors:
  symbolize:
exporters:
  otlp_grpc:
    endpoint: ${env:BACKEND:-localhost:7070}
    tls: {insecure: true}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize], exporters: [otlp_grpc]}
