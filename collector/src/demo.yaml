receivers:
  profiling: {samples_per_second: 99, reporter_interval: 2s}
  # Its endpoints are added once it is known which ports are free.
  otlp:
processors:
  symbolize:
  trace_correlation:
exporters:
  viewer:
  nop:
service:
  telemetry:
    logs: {level: warn}
    metrics: {level: none}
  pipelines:
    profiles: {receivers: [profiling, otlp], processors: [symbolize, trace_correlation], exporters: [viewer]}
    traces: {receivers: [otlp], processors: [trace_correlation], exporters: [viewer]}
    # An SDK sends these too, and would log an error each time.
    metrics: {receivers: [otlp], exporters: [nop]}
    logs: {receivers: [otlp], exporters: [nop]}
