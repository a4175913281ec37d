#!/usr/bin/env python3
"""Measures profcol beside the Go collector as a gateway: OTLP in, `resource`, OTLP out. Needs root.

Both get the same configuration and the same requests, which profcol records from real programs.
"""

import argparse
import json
import re
import shlex
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from processes import (
    PROFCOL,
    PROFILES_GATE,
    WORKSPACE,
    await_port,
    cpu_ns,
    enter_namespaces,
    go_collector,
    running,
    status_mib,
)
from report import Runs, print_table

EXPORT = "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export"
SENDERS = 4
ROWS = {
    "samples_per_cpu_s": "**Samples per CPU-second**",
    "peak_rss_mib": "**Peak resident memory** (MiB)",
    "samples_per_request": "Samples per request",
}


def record_requests(directory: Path, hz: int) -> list[bytes]:
    """Five seconds each of Python, of the Rust compiler, and of many short processes."""
    source = shlex.quote(str(WORKSPACE / "integration/fixtures/chain/threads.rs"))
    loops = [
        shlex.quote(str(Path(__file__).with_name("reference_workload.py"))),
        f"rustc --edition 2024 -O --emit obj {source}",
        "ls -lR /usr/share | sort | gzip | wc -c",
    ]
    requests = []
    for loop in loops:
        record = [str(PROFCOL), "record", "--duration=5s", f"--frequency={hz}", "-o", "request.otlp", "--"]
        quiet = [
            "unshare",
            "--pid",
            "--fork",
            "--mount-proc",
            *record,
            "sh",
            "-c",
            f"while :; do {loop}; done",
        ]
        subprocess.run(quiet, cwd=directory, capture_output=True, check=True)
        requests.append((directory / "request.otlp").read_bytes())
    return requests


def collector(binary: Path, port: int, rest: dict[str, dict[str, object]]) -> list[str]:
    reader = {"pull": {"exporter": {"prometheus": {"host": "127.0.0.1", "port": port + 1}}}}
    pipeline = {"receivers": ["otlp"]} | {section: list(names) for section, names in rest.items()}
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": f"127.0.0.1:{port}"}}}},
        "service": {"telemetry": {"metrics": {"readers": [reader]}}, "pipelines": {"profiles": pipeline}},
        **rest,
    }
    return [str(binary), PROFILES_GATE, "--config", "yaml:" + json.dumps(config)]


def accepted(port: int) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://127.0.0.1:{port + 1}/metrics").read().decode()
    counts = re.findall(r"^otelcol_receiver_accepted_profile_samples\S* (\S+)", page, re.M)
    return round(sum(map(float, counts)))


def run_once(binary: Path, requests: list[bytes], compression: str, count: int) -> dict[str, float]:
    # Waiting for the backend keeps the queue short, so that memory shows the collector and not the load.
    exporter = {
        "endpoint": "127.0.0.1:5317",
        "tls": {"insecure": True},
        "compression": compression,
        "sending_queue": {"wait_for_result": True},
    }
    resource = {"attributes": [{"action": "upsert", "key": "cluster", "value": "one"}]}
    command = collector(
        binary, 4317, {"processors": {"resource": resource}, "exporters": {"otlp_grpc": exporter}}
    )
    packing = grpc.Compression.Gzip if compression == "gzip" else grpc.Compression.NoCompression
    with (
        tempfile.TemporaryFile() as log,
        running(collector(go_collector(), 5317, {"exporters": {"nop": None}}), log),
        running(command, log) as gateway,
    ):
        await_port(5317)
        await_port(4317)
        with grpc.insecure_channel("127.0.0.1:4317", [("grpc.enable_http_proxy", 0)], packing) as channel:
            export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(EXPORT)
            before = cpu_ns(gateway.pid)
            with ThreadPoolExecutor(SENDERS) as senders:
                list(senders.map(lambda n: export(requests[n % len(requests)]), range(count)))
            time.sleep(0.2)
            seconds = (cpu_ns(gateway.pid) - before) / 1e9
        peak, samples = status_mib(gateway.pid, "VmHWM"), accepted(4317)
        if samples == 0 or accepted(5317) != samples:
            raise SystemExit(f"{binary.name} took {samples} samples and delivered {accepted(5317)}")
    return {
        "samples_per_cpu_s": samples / seconds,
        "peak_rss_mib": peak,
        "samples_per_request": samples / count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=900)
    parser.add_argument("--hz", type=int, default=99, help="sets the size of the requests")
    parser.add_argument("--compression", nargs="+", choices=["gzip", "none"], default=["gzip", "none"])
    options = parser.parse_args()
    binaries = {"profcol": PROFCOL, "Go collector": go_collector()}
    enter_namespaces()
    with tempfile.TemporaryDirectory() as directory:
        requests = record_requests(Path(directory), options.hz)
    for compression in options.compression:
        runs: Runs = {name: [] for name in binaries}
        for _ in range(options.rounds):
            for name, binary in binaries.items():
                runs[name].append(run_once(binary, requests, compression, options.requests))
        print_table(f"Compression: {compression}", runs, ROWS)


if __name__ == "__main__":
    main()
