receivers:
  profiling: {samples_per_second: 499, reporter_interval: 1s}
  otlp: {protocols: {http: }}
processors:
  symbolize:
  trace_correlation:
exporters:
  file: {path: profiles.json}
  nop:
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize, trace_correlation], exporters: [file]}
    traces: {receivers: [otlp], processors: [trace_correlation], exporters: [nop]}
