#!/usr/bin/env python3
"""Measures profcol beside other profilers on a node with five languages, spans and short processes.

Each service has a network of its own, as in a pod, and runs from before the first profiler until after the
last. It needs root and nginx.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import agent_cost
import profilers
import services
from processes import TARGET, WORKSPACE, running
from report import print_table

ROUTES = WORKSPACE / "integration/fixtures/traced"
SDKS = TARGET / "integration/sdks-current"
GO_SERVICE = TARGET / "integration/go_routes"
SETTLING_SECONDS = 60
VARIABLES = (
    f"NODE_PATH={SDKS}/node_modules OTEL_NODE_RESOURCE_DETECTORS=env OTEL_METRICS_EXPORTER=none "
    "OTEL_LOGS_EXPORTER=none OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 "
    "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
)
NGINX = """daemon off; master_process off; pid pid; events {} http { access_log off; gzip on; gzip_types *;
    server { listen 127.0.0.1:8080; root /usr/share/common-licenses; } }"""
# Probes and cron jobs: about ten processes a second, some of them interpreters.
JOBS = """while sleep 0.5; do
    ls -l /usr/lib /usr/bin | sort | gzip | sha256sum; /usr/bin/python3 -c 'import json, logging'
done >/dev/null"""
ROWS = {
    "total_ms_per_s": "**CPU, total** (ms/s)",
    "bpf_ms_per_s": "of which BPF",
    "memory_mib": "**Anonymous memory and BPF maps** (MiB)",
    "peak_rss_mib": "Peak resident memory (MiB)",
    "warmup_cpu_ms": "Warm-up CPU (ms)",
    "delivered_per_s": "Samples delivered per second",
    "whole_percent": "Whole stacks (%)",
    "linked_percent": "Samples with a span (%)",
    "bytes_per_sample": "Bytes sent per sample",
}
# A run counts only if it has frames of each.
FRAME_TYPES = {"jvm", "v8js", "cpython", "native"}


def build() -> None:
    """Runs outside the namespaces, where modules can be downloaded."""
    if os.getpid() != 1:
        subprocess.run(["go", "build", "-buildvcs=false", "-o", GO_SERVICE], cwd=ROUTES / "go", check=True)


@contextmanager
def pod(service: Sequence[object], rate: int, paths: list[str], log: IO[bytes]) -> Iterator[None]:
    """It has no PID namespace of its own, since upstream then would not see it from the benchmark's."""
    script = f"busybox ip link set lo up; echo; exec env {VARIABLES} {shlex.join(map(str, service))} >&2"
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", script], stdout=subprocess.PIPE, stderr=log
    ) as server:
        try:
            assert server.stdout and server.stdout.readline()
            client = [sys.executable, str(services.SOURCES / "client.py"), str(rate), *paths]
            with running(["nsenter", f"--net=/proc/{server.pid}/ns/net", *client], log, signal.SIGKILL):
                yield
                if server.poll() is not None:
                    raise SystemExit(f"{service[0]} ended under its load")
        finally:
            server.kill()


@contextmanager
def load() -> Iterator[None]:
    """Together the services keep about one core busy."""
    python = [SDKS / "bin/opentelemetry-instrument", SDKS / "bin/python", ROUTES / "python/routes.py"]
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as work:
        Path(work, "nginx.conf").write_text(NGINX)
        with (
            pod(services.spring_boot(), 300, ["/orders/7"], log),
            pod([services.NODE, ROUTES / "node/routes.js"], 30, ["/a", "/b"], log),
            pod(python, 20, ["/a", "/b"], log),
            pod([GO_SERVICE], 20, ["/a", "/b"], log),
            pod(["nginx", "-p", work, "-e", "stderr", "-c", "nginx.conf"], 100, ["/GPL-3", "/BSD"], log),
            running(["sh", "-c", JOBS], log, signal.SIGKILL),
        ):
            time.sleep(SETTLING_SECONDS)
            yield


def run_once(options: argparse.Namespace, hz: int, command: list[str], log: IO[bytes]) -> dict[str, float]:
    with profilers.backend(log) as samples:
        cost = agent_cost.measure([command], options.warmup, options.seconds, log)
    missing = FRAME_TYPES.difference(*(sample.frame_types for sample in samples))
    if missing:
        raise RuntimeError(f"no frames of {sorted(missing)} arrived")
    return profilers.delivered(samples, cost, options.seconds, at_least=hz / 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=profilers.__doc__)
    parser.add_argument("--hz", type=int, nargs="+", default=[19])
    build()
    options = profilers.parse_and_enter(parser)
    with load():
        for hz in options.hz:
            commands = profilers.commands(options, hz, python=True, node=True, others=True)
            runs = profilers.interleaved(options.rounds, commands, partial(run_once, options, hz))
            print_table(f"A mixed node, {hz} Hz", runs, ROWS)


if __name__ == "__main__":
    main()
