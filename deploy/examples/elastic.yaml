# For an Elastic collector with a profiles pipeline. It has not been run against Elastic.
receivers:
  profiling:
    # Kibana does not expect a frame that marks an incomplete stack.
    send_error_frames: false
processors:
  symbolize:
  resource_detection: {detectors: [system]}
exporters:
  otlp_grpc:
    endpoint: ${env:BACKEND:-localhost:4317}
    headers: {Authorization: "ApiKey ${env:ELASTIC_API_KEY:-}"}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize, resource_detection], exporters: [otlp_grpc]}
