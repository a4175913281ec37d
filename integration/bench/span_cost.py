#!/usr/bin/env python3
"""Measures what publishing a span adds to each SDK, and what reading it adds to BPF. Needs root."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable

import agent_cost
from processes import PROFCOL, TARGET, WORKSPACE, enter_namespaces, running
from report import Runs, print_table

ROUNDS = 7
PYTHON_SET_UP = """
import runpy, sys, timeit, profcol_otel
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
class Discard(export.SpanExporter):
    def export(self, spans): return export.SpanExportResult.SUCCESS
    def shutdown(self): pass
provider = TracerProvider()
provider.add_span_processor(export.BatchSpanProcessor(Discard()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("cost")
"""
PYTHON_SPANS = """
if sys.argv[1] == "publish": profcol_otel.install()
def one():
    with tracer.start_as_current_span("span"): pass
print(timeit.timeit(one, number=50_000) / 50_000 * 1e9)
"""
PYTHON_WORKLOAD = """
profcol_otel.install()
with tracer.start_as_current_span("span"): runpy.run_path(sys.argv.pop())
"""


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def rust(mode: str) -> float:
    return float(output(TARGET / "release/examples/span_cost", mode))


def python(mode: str) -> float:
    return float(output(sys.executable, "-c", PYTHON_SET_UP + PYTHON_SPANS, mode))


def go(mode: str) -> float:
    return float(
        output(TARGET / "integration/spanlabels", f"-test.bench={mode.title()}")
        .split(" ns/op")[0]
        .split()[-1]
    )


def bpf(mode: str) -> float:
    """Nanoseconds per sample of the reference workload, which is in one span throughout."""
    config = {
        "receivers": {"profiling": {"samples_per_second": 997, "thread_context": mode == "publish"}},
        "exporters": {"nop": None},
        "service": {"pipelines": {"profiles": {"receivers": ["profiling"], "exporters": ["nop"]}}},
    }
    workload = [
        sys.executable,
        "-c",
        PYTHON_SET_UP + PYTHON_WORKLOAD,
        str(WORKSPACE / "integration/bench/reference_workload.py"),
    ]
    with tempfile.TemporaryFile() as log, running(workload, log):
        cost = agent_cost.measure([[str(PROFCOL), "--config", "yaml:" + json.dumps(config)]], 2, 4, log)
    return cost["bpf_ms_per_s"] * 1e6 / 997


def main() -> None:
    if "--built" not in sys.argv:
        subprocess.run(
            ["cargo", "build", "--release", "-p", "profcol-otel", "--example", "span_cost"],
            cwd=WORKSPACE,
            check=True,
        )
        subprocess.run(
            ["go", "test", "-c", "-o", TARGET / "integration/spanlabels"],
            cwd=WORKSPACE / "sdk/go",
            check=True,
        )
        sys.argv.append("--built")
    enter_namespaces()
    measures: dict[str, Callable[[str], float]] = {
        "Rust, per span": rust,
        "Python, per span": python,
        "Go, per span": go,
        "BPF, per sample": bpf,
    }
    runs: Runs = {"with": [{} for _ in range(ROUNDS)], "without": [{} for _ in range(ROUNDS)]}
    for label, measure in measures.items():
        for with_span, without in zip(runs["with"], runs["without"], strict=True):
            with_span[label], without[label] = measure("publish"), measure("plain")
    print_table("Nanoseconds", runs, {label: label for label in measures})


if __name__ == "__main__":
    main()
