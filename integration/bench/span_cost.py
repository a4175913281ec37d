#!/usr/bin/env python3
"""Measures what reading a span adds to BPF, and what a publisher adds to each SDK. Needs root."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import agent_cost
import services
from processes import PROFCOL, TARGET, WORKSPACE, await_port, enter_namespaces, running
from report import Runs, print_table

ROUNDS = 7
HZ = 997
BUILT = TARGET / "integration/span_cost"
SDKS = TARGET / "integration/sdks-current"
ROUTES = WORKSPACE / "integration/fixtures/traced"
SOURCES = Path(__file__).with_name("spans")
CLASS_PATH = f"{BUILT}:{BUILT}/java/target/profcol-otel.jar:{SDKS}/jars/*"
JAVA = [services.JDK / "bin/java", "--enable-native-access=ALL-UNNAMED", "-cp", CLASS_PATH]
PYTHON_SPANS = """
import sys, timeit, profcol_otel
from opentelemetry.sdk.trace import TracerProvider, export
class Discard(export.SpanExporter):
    def export(self, spans): return export.SpanExportResult.SUCCESS
    def shutdown(self): pass
provider = TracerProvider()
provider.add_span_processor(export.BatchSpanProcessor(Discard()))
tracer = provider.get_tracer("cost")
if sys.argv[1] == "publish": profcol_otel.install()
def one():
    with tracer.start_as_current_span("span"): pass
print(min(timeit.repeat(one, number=5_000, repeat=10)) / 5_000 * 1e9)
"""
PUBLISHERS: dict[str, list[object]] = {
    "Rust": [TARGET / "release/examples/span_cost"],
    "Python": [sys.executable, "-c", PYTHON_SPANS],
    "Java": [*JAVA, "SpanCost"],
    "Node.js": ["node", SOURCES / "span_cost.js"],
    "Go": [BUILT / "spanlabels"],
}
SERVICES: dict[str, list[object]] = {
    "Java": [*JAVA, f"-javaagent:{SDKS}/opentelemetry-javaagent.jar", "Routes", "agent", "CachedThreadPool"],
    "Node.js": [services.NODE, ROUTES / "node/routes.js"],
    "Python": [SDKS / "bin/opentelemetry-instrument", SDKS / "bin/python", ROUTES / "python/routes.py"],
    "Go": [BUILT / "routes"],
}


def build() -> None:
    script = f"""mkdir -p {BUILT}; cargo build --release -p profcol-otel --example span_cost
        go -C sdk/go test -c -o {BUILT}/spanlabels; go -C {ROUTES}/go build -o {BUILT}/routes
        cp -r sdk/java {BUILT}; mvn -q -B -f {BUILT}/java package
        {services.JDK}/bin/javac -d {BUILT} -cp '{CLASS_PATH}' {SOURCES}/*.java {ROUTES}/java/Routes.java
        export npm_config_nodedir={TARGET}/integration/node26
        npm install --prefix {BUILT} --install-links sdk/node/"""
    subprocess.run(["sh", "-ec", script], cwd=WORKSPACE, stdout=sys.stderr, check=True)


def per_span(language: str, is_on: bool) -> float:
    mode = "publish" if is_on else "plain"
    command = [*map(str, PUBLISHERS[language]), f"-test.bench={mode.title()}" if language == "Go" else mode]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(printed.split(" ns/op")[0].split()[-1])


def per_second_of_bpf(is_on: bool) -> float:
    config = {
        "receivers": {"profiling": {"samples_per_second": HZ, "sdk_spans": is_on}},
        "exporters": {"nop": None},
        "service": {"pipelines": {"profiles": {"receivers": ["profiling"], "exporters": ["nop"]}}},
    }
    with tempfile.TemporaryFile() as log:
        cost = agent_cost.measure([[str(PROFCOL), "--config", "yaml:" + json.dumps(config)]], 2, 3, log)
    return cost["bpf_ms_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", nargs="*", choices=SERVICES, default=list(SERVICES))
    parser.add_argument("--publishers", nargs="*", choices=PUBLISHERS, default=list(PUBLISHERS))
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.built:
        build()
        sys.argv.append("--built")
    enter_namespaces()
    os.environ["NODE_PATH"] = f"{SDKS}/node_modules:{BUILT}/node_modules"
    os.environ.update({f"OTEL_{kind}_EXPORTER": "none" for kind in ["METRICS", "LOGS"]})
    os.environ.update(OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf", OTEL_NODE_RESOURCE_DETECTORS="env")
    runs: Runs = {"with": [{} for _ in range(ROUNDS)], "without": [{} for _ in range(ROUNDS)]}

    def take_turns(label: str, measure: Callable[[bool], float]) -> None:
        for with_spans, without in zip(runs["with"], runs["without"], strict=True):
            with_spans[label], without[label] = measure(True), measure(False)

    sink = "{receivers: {otlp: {protocols: {http: }}}, exporters: {nop: }, service: {telemetry: {metrics: \
        {level: none}}, pipelines: {traces: {receivers: [otlp], exporters: [nop]}}}}"
    with tempfile.TemporaryFile() as log, running([str(PROFCOL), "--config", "yaml:" + sink], log):
        for language in options.readers:
            with running(list(map(str, SERVICES[language])), log, signal.SIGKILL):
                await_port(services.PORT)
                with running([sys.executable, str(ROUTES / "load.py"), "3600"], log, signal.SIGKILL):
                    time.sleep(10)
                    take_turns(f"BPF time with {language} (ms/s)", per_second_of_bpf)
    for language in options.publishers:
        take_turns(f"A span in {language} (ns)", partial(per_span, language))
    print_table("Spans", runs, {label: label for label in runs["with"][0]})


if __name__ == "__main__":
    main()
