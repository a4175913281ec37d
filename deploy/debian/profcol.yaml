# Keeps a week of the whole host's profiles in /var/lib/profcol/history, in at most 2 GiB.
# Look at them with `profcol view /var/lib/profcol/history`. /usr/share/doc/profcol/examples has other configurations.
receivers:
  profiling: {reporter_interval: 1m}
processors:
  symbolize:
exporters:
  parquet:
    directory: history
    retention: {max_age: 168h, max_size_mib: 2048}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize], exporters: [parquet]}
