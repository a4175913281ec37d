# Profiles this PID namespace, and sends the result to an OTLP backend and to pprof files.
receivers:
  profiling: {samples_per_second: 99, reporter_interval: 1s}
processors:
  symbolize:
exporters:
  otlp_grpc: {endpoint: 127.0.0.1:4317, tls: {insecure: true}}
  pprof: {directory: profiles}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize], exporters: [otlp_grpc, pprof]}
