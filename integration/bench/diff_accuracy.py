#!/usr/bin/env python3
"""Adds a slow function to three services, and sees whether `diff` and the viewer find it, and nothing where
nothing has changed. Needs root."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO, NamedTuple

import services
from processes import PROFCOL, WORKSPACE, await_port, enter_namespaces, running

STARTS, RECORDINGS, TRIES = 3, 7, 20


class Service(NamedTuple):
    source: Path
    # What the slower build has in place of a text. Each new function spends its time in a library.
    edit: tuple[str, str]
    command: str
    path: str
    warm_up: int


JARS = f"{services.LIBRARIES}/lib/*"
SERVICES = {
    "Python": Service(
        WORKSPACE / "integration/fixtures/python/site_app.py",
        (
            "def describe(number):\n",
            "def audit(number):\n    return __import__('json').dumps([number] * 5, indent=1)\n\n\n"
            "def describe(number):\n    audit(number)\n",
        ),
        f"exec {sys.executable} -m flask --app site_app run --port {services.PORT}",
        "/",
        2,
    ),
    "Node.js": Service(
        services.SOURCES / "node/shop.js",
        (
            "async function load(order) {\n",
            "function audit(order) {\n  return require('node:util').inspect(Array(60).fill({ order }));\n"
            "}\n\nasync function load(order) {\n  audit(order);\n",
        ),
        f"NODE_PATH={services.LIBRARIES}/node_modules exec {services.NODE} shop.js",
        "/orders/7",
        8,
    ),
    "Java": Service(
        services.SOURCES / "java/Shop.java",
        (
            "  static Item price(int order, int position) {\n",
            "  static volatile String log;\n\n  static void audit(int order) {\n"
            '    log = String.format("%08d", order);\n  }\n\n'
            "  static Item price(int order, int position) {\n    audit(order);\n",
        ),
        f"{services.JDK}/bin/javac -d . -cp '{JARS}' Shop.java;"
        f" exec {services.JDK}/bin/java -cp '.:{JARS}' shop.Shop",
        "/orders/7",
        60,
    ),
}


def record(service: Service, directory: Path, source: str, count: int, log: IO[bytes]) -> list[str]:
    """Each start has a directory of its own, as releases do."""
    directory.mkdir()
    (directory / service.source.name).write_text(source)
    files = [str(directory / f"{number}.otlp") for number in range(count)]
    with running(["sh", "-ec", f"cd {directory}; {service.command}"], log, 9) as process:
        await_port(services.PORT)
        with running(
            [*services.LOAD[:-1], "--duration=1h", f"http://127.0.0.1:{services.PORT}{service.path}"], log
        ):
            time.sleep(service.warm_up)
            for file in files:
                command = [str(PROFCOL), "record", "--pid", str(process.pid), "--duration=5s", "-o", file]
                subprocess.run(command, stderr=log, check=True)
    return files


def diff(before: str, after: str) -> str:
    return subprocess.run([PROFCOL, "diff", before, after], capture_output=True, text=True, check=True).stdout


def first_in_viewer(before: str, after: str, log: IO[bytes]) -> str:
    with running([str(PROFCOL), "view", before, after], log):
        await_port(4343)
        url = f"http://localhost:4343/api/report?where=file={after}&compare=1&base.where=file={before}"
        report = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))
    return str(report["functions"][[rank for rank, *_ in report["changes"]].index(0)][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", nargs="*", choices=SERVICES, default=list(SERVICES))
    parser.add_argument("--keep", help="a directory for the recordings")
    options = parser.parse_args()
    enter_namespaces()
    print(
        "| Service | First in `diff` | First in the viewer | Pairs of one build with no change |\n"
        "|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "wb") as log:
        for name in options.services:
            service, work = SERVICES[name], Path(options.keep or scratch)
            source = service.source.read_text()
            same = [
                it
                for start in range(STARTS)
                for it in record(service, work / f"{name}{start}", source, RECORDINGS, log)
            ]
            [slower] = record(service, work / f"{name}-slower", source.replace(*service.edit), 1, log)
            pairs = zip(same[:TRIES], same[RECORDINGS:] + same, strict=False)
            quiet = sum("No function has changed" in diff(*pair) for pair in pairs)
            first = diff(same[0], slower).splitlines()[3].split("  ")[-2].strip()
            print(
                f"| {name} | `{first}` | `{first_in_viewer(same[0], slower, log)}` | {quiet} of {TRIES} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
