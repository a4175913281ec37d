#!/usr/bin/env python3
"""Measures profcol beside other profilers on the reference workload, interleaved. Needs root.

A peer is a shell command that samples {hz} times a second and sends OTLP over gRPC, without TLS,
to {endpoint}. It runs in the benchmark's own PID and mount namespaces, with tracefs mounted.
"""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import agent_cost
from processes import PROFCOL, PROFILES_GATE, await_port, enter_namespaces, go_collector, running
from report import Runs, print_table

PORT = 4317
ENDPOINT = f"127.0.0.1:{PORT}"
WORKLOAD = Path(__file__).with_name("reference_workload.py")
# A profiler that is stopped may drop its last report, so the end of the window is not counted.
UNREPORTED_SECONDS = 7
ROWS = {
    "total_ms_per_s": "**CPU, total** (ms/s)",
    "agent_ms_per_s": "CPU, process (ms/s)",
    "bpf_ms_per_s": "CPU, BPF (ms/s)",
    "memory_mib": "**Memory, total** (MiB)",
    "rss_mib": "Memory, resident (MiB)",
    "bpf_maps_mib": "Memory, BPF maps (MiB)",
    "peak_rss_mib": "Peak resident memory (MiB)",
    "warmup_cpu_ms": "Warm-up CPU (ms)",
    "delivered_per_s": "Samples delivered per second",
    "depth": "Frames per sample",
}


def profcol_command(hz: int, settings: list[str]) -> list[str]:
    pipeline = {"receivers": ["profiling"], "processors": ["symbolize"], "exporters": ["otlp_grpc"]}
    config = {
        "receivers": {"profiling": {"samples_per_second": hz}},
        "processors": {"symbolize": None},
        "exporters": {"otlp_grpc": {"endpoint": ENDPOINT, "tls": {"insecure": True}}},
        "service": {"pipelines": {"profiles": pipeline}},
    }
    return [str(PROFCOL), "--config", "yaml:" + json.dumps(config), *(f"--set={s}" for s in settings)]


def backend_command(received: Path) -> list[str]:
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": ENDPOINT}}}},
        "exporters": {"file": {"path": str(received)}},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["file"]}},
        },
    }
    return [str(go_collector()), PROFILES_GATE, "--config", "yaml:" + json.dumps(config)]


def delivered(received: Path, start: float, seconds: float) -> dict[str, float]:
    samples = frames = 0
    for line in received.read_text().splitlines():
        request = json.loads(line)
        scopes = [scope for owner in request["resourceProfiles"] for scope in owner["scopeProfiles"]]
        for sample in (s for scope in scopes for p in scope["profiles"] for s in p.get("samples", [])):
            times = sample.get("timestampsUnixNano", [])
            count = sum(start <= int(time) / 1e9 < start + seconds for time in times)
            stack = request["dictionary"]["stackTable"][sample.get("stackIndex", 0)]
            samples += count
            frames += count * len(stack.get("locationIndices", []))
    return {"delivered_per_s": samples / seconds, "depth": frames / max(samples, 1)}


def run_once(command: list[str], hz: int, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        received, workload = Path(directory, "received.json"), shlex.split(options.workload)
        try:
            with running(backend_command(received), log), running(workload, log, signal.SIGTERM):
                await_port(PORT)
                cost = agent_cost.measure(command, options.warmup, options.seconds, log)
            cost |= delivered(received, cost["window_start"], options.seconds - UNREPORTED_SECONDS)
            if cost["delivered_per_s"] < 0.9 * hz:
                raise RuntimeError(f"only {cost['delivered_per_s']:.1f} samples a second arrived")
        except RuntimeError as error:
            log.seek(0)
            sys.exit(f"{log.read().decode(errors='replace')}\n{shlex.join(command)}: {error}")
        return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--hz", type=int, nargs="+", default=[19, 997])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--workload", default=shlex.quote(str(WORKLOAD)), help="keeps a core busy")
    parser.add_argument("--set", action="append", default=[], help="is passed on to profcol")
    options = parser.parse_args()
    if options.seconds <= UNREPORTED_SECONDS:
        parser.error(f"--seconds must be above {UNREPORTED_SECONDS}")
    go_collector()
    enter_namespaces()
    if options.peer:
        subprocess.run(["mount", "-t", "tracefs", "none", "/sys/kernel/tracing"], check=True)
    for hz in options.hz:
        commands = {"profcol": profcol_command(hz, options.set)}
        for name, command in options.peer:
            filled = command.replace("{hz}", str(hz)).replace("{endpoint}", ENDPOINT)
            commands[name] = ["sh", "-c", f"exec {filled}"]
        runs: Runs = {name: [] for name in commands}
        for _ in range(options.rounds):
            for name, command in commands.items():
                runs[name].append(run_once(command, hz, options))
        print_table(f"{hz} Hz", runs, ROWS)


if __name__ == "__main__":
    main()
