"""The profilers that are compared, and the backend that counts what they deliver.

A peer is a shell command that samples {hz} times a second, unwinds Python unless {no_python} is
true, Node.js unless {no_node} is and its other runtimes unless {no_others} is, and sends OTLP over gRPC,
without TLS, to {endpoint}. It runs in the benchmark's own PID and mount namespaces, with tracefs mounted.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from processes import PROFCOL, PROFILES_GATE, await_port, enter_namespaces, go_collector, running
from report import Runs

T = TypeVar("T")
PORT = 4317
ENDPOINT = f"127.0.0.1:{PORT}"
TRACEFS = Path("/sys/kernel/tracing")
WORKLOAD = str(Path(__file__).with_name("reference_workload.py"))
# A profiler that is stopped may drop its last report, so the end of a window is not counted.
UNREPORTED_SECONDS = 7


def parse_and_enter(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--set", action="append", default=[], help="is passed on to profcol")
    options = parser.parse_args()
    if options.seconds <= UNREPORTED_SECONDS:
        parser.error(f"--seconds must be above {UNREPORTED_SECONDS}")
    go_collector()
    enter_namespaces()
    if not TRACEFS.is_mount():
        subprocess.run(["mount", "-t", "tracefs", "none", TRACEFS], check=True)
    return options


def commands(
    options: argparse.Namespace,
    hz: int,
    python: bool,
    names: bool = True,
    node: bool = False,
    others: bool = False,
) -> dict[str, list[str]]:
    pipeline = {"receivers": ["profiling"], "processors": ["symbolize"] * names, "exporters": ["otlp_grpc"]}
    config = {
        "receivers": {
            "profiling": {"samples_per_second": hz, "interpreters": {"python": {"disabled": not python}}}
        },
        "processors": dict.fromkeys(["symbolize"] * names),
        "exporters": {"otlp_grpc": {"endpoint": ENDPOINT, "tls": {"insecure": True}}},
        "service": {"pipelines": {"profiles": pipeline}},
    }
    found = {
        "profcol": [
            str(PROFCOL),
            "--config",
            "yaml:" + json.dumps(config),
            *(f"--set={s}" for s in options.set),
        ]
    }
    switches = {
        "no_python": json.dumps(not python),
        "no_node": json.dumps(not node),
        "no_others": json.dumps(not others),
    }
    for name, command in options.peer:
        for key, value in {"hz": str(hz), "endpoint": ENDPOINT, **switches}.items():
            command = command.replace("{" + key + "}", value)
        found[name] = ["sh", "-c", f"exec {command}"]
    return found


def backend_command(received: Path) -> list[str]:
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": ENDPOINT, "max_recv_msg_size_mib": 64}}}},
        "exporters": {"file": {"path": str(received)}},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["file"]}},
        },
    }
    return [str(go_collector()), PROFILES_GATE, "--config", "yaml:" + json.dumps(config)]


@dataclass
class Sample:
    pid: int
    seconds: float
    frame_types: list[str]
    names: list[str]
    has_span: bool


@contextmanager
def backend(log: IO[bytes]) -> Iterator[list[Sample]]:
    """The list is filled once the backend has stopped."""
    samples: list[Sample] = []
    with tempfile.NamedTemporaryFile("r") as received:
        with running(backend_command(Path(received.name)), log):
            await_port(PORT)
            yield samples
        for line in received:
            samples.extend(samples_of(json.loads(line)))


def samples_of(request: dict[str, Any]) -> Iterator[Sample]:
    tables = request["dictionary"]

    def frame_type(location: dict[str, Any]) -> str:
        attributes = (tables["attributeTable"][index] for index in location.get("attributeIndices", []))
        found = (it for it in attributes if tables["stringTable"][it["keyStrindex"]] == "profile.frame.type")
        return next((str(it["value"]["stringValue"]) for it in found), "")

    def name(location: dict[str, Any]) -> str:
        functions = (
            tables["functionTable"][line.get("functionIndex", 0)] for line in location.get("lines", [])
        )
        return next((str(tables["stringTable"][it.get("nameStrindex", 0)]) for it in functions), "")

    types, names = (list(map(part, tables["locationTable"])) for part in [frame_type, name])
    for owner in request["resourceProfiles"]:
        values = {
            it.get("key") or tables["stringTable"][it["keyStrindex"]]: it["value"]
            for it in owner["resource"].get("attributes", [])
        }
        pid = int(values.get("process.pid", {}).get("intValue", 0))
        for profile in (it for scope in owner["scopeProfiles"] for it in scope["profiles"]):
            for sample in profile.get("samples", []):
                stack = tables["stackTable"][sample.get("stackIndex", 0)].get("locationIndices", [])
                frames = [types[index] for index in stack], [names[index] for index in stack]
                for time in sample.get("timestampsUnixNano", []):
                    yield Sample(pid, int(time) / 1e9, *frames, has_span=bool(sample.get("linkIndex")))


def delivered(
    samples: list[Sample], cost: dict[str, float], seconds: float, at_least: float
) -> dict[str, float]:
    start, seconds = cost["window_start"], seconds - UNREPORTED_SECONDS
    counted = [sample for sample in samples if start <= sample.seconds < start + seconds]
    stacks = [sample.frame_types for sample in counted]
    if len(stacks) < at_least * seconds:
        raise RuntimeError(f"only {len(stacks) / seconds:.1f} samples a second arrived")
    count = max(len(stacks), 1)
    return cost | {
        "delivered_per_s": len(stacks) / seconds,
        "depth": sum(map(len, stacks)) / count,
        "python_depth": sum(stack.count("cpython") for stack in stacks) / count,
        "runtime_depth": sum(stack.count("jvm") + stack.count("v8js") for stack in stacks) / count,
        "whole_percent": 100 * sum("abort-marker" not in stack for stack in stacks) / count,
        "linked_percent": 100 * sum(sample.has_span for sample in counted) / count,
        "bytes_per_sample": cost["sent_bytes"] / max(len(samples), 1),
    }


def interleaved(rounds: int, rivals: dict[str, T], run: Callable[[T, IO[bytes]], dict[str, float]]) -> Runs:
    runs: Runs = {name: [] for name in rivals}
    for name, rival in list(rivals.items()) * rounds:
        with tempfile.TemporaryFile() as log:
            try:
                runs[name].append(run(rival, log))
            except RuntimeError as error:
                log.seek(0)
                sys.exit(f"{log.read().decode(errors='replace')[-4000:]}\n{name}: {error}")
    return runs
