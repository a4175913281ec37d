# Profiles the whole host into /var/lib/profcol/profiles. /usr/share/doc/profcol/examples has others.
receivers:
  profiling: {reporter_interval: 1m}
processors:
  symbolize:
exporters:
  pprof: {directory: profiles}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize], exporters: [pprof]}
