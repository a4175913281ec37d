# For a collector with the upstream OpenTelemetry eBPF profiler as its `profiling` receiver.
receivers:
  profiling:
    samples_per_second: ${env:HZ}
    pid_namespace_translation: true
    send_error_frames: true
    interpreters:
      python: {disabled: "${env:NO_PYTHON:-true}"}
      perl: {disabled: "${env:NO_OTHERS:-true}"}
      php: {disabled: "${env:NO_OTHERS:-true}"}
      hotspot: {disabled: "${env:NO_OTHERS:-true}"}
      ruby: {disabled: "${env:NO_OTHERS:-true}"}
      v8: {disabled: "${env:NO_NODE:-true}"}
      dotnet: {disabled: "${env:NO_OTHERS:-true}"}
      go: {disabled: "${env:NO_OTHERS:-true}"}
      beam: {disabled: "${env:NO_OTHERS:-true}"}
      luajit: {disabled: "${env:NO_OTHERS:-true}"}
exporters:
  otlp_grpc:
    endpoint: ${env:ENDPOINT}
    tls: {insecure: true}
service:
  pipelines:
    profiles: {receivers: [profiling], exporters: [otlp_grpc]}
