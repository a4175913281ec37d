#!/usr/bin/env python3
"""Runs profcol on the mixed node through churn, reloads and outages of its backend, and fails if it leaks or
loses a sample. Needs root."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import mixed_node
import profilers
from processes import enter_namespaces, go_collector, running, status_mib
from report import number

STEP_SECONDS = 10
# By how much the last third may lie above the middle one: a share, and an amount.
TOLERANCES = {
    "Resident memory (MiB)": (0.1, 2),
    "Descriptors": (0.1, 20),
    "BPF objects": (0.1, 2),
    "Process entries": (0.1, 20),
    "Table memory (MiB)": (0.1, 1),
    "Threads": (0, 2),
}


def metrics() -> dict[str, float]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    totals: dict[str, float] = {}
    page = direct.open("http://localhost:8888/metrics", timeout=20).read().decode()
    for name, value in re.findall(r"^profcol_profiler_(\w+?)(?:_total)?(?:\{.*\})? (\S+)$", page, re.M):
        totals[name] = totals.get(name, 0) + float(value)
    return totals


def observe(pid: int) -> dict[str, float]:
    descriptions, entries = [], 0
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            descriptions.append(path.read_text())
    for text in descriptions:
        if re.search(r"map_type:\s+1\nkey_size:\s+4\n", text):
            listing = ["bpftool", "-j", "map", "dump", "id", re.findall(r"map_id:\s+(\d+)", text)[0]]
            entries += len(json.loads(subprocess.run(listing, capture_output=True, check=True).stdout))
    return {
        "Resident memory (MiB)": status_mib(pid, "VmRSS"),
        "Descriptors": len(descriptions),
        "BPF objects": sum(bool(re.search("(map|prog)_id:", text)) for text in descriptions),
        "Process entries": entries,
        "Table memory (MiB)": metrics()["table_bytes"] / 2**20,
        "Threads": len(os.listdir(f"/proc/{pid}/task")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--set", action="append", default=[], help="is passed on to profcol")
    parser.set_defaults(peer=[])
    options = parser.parse_args()
    go_collector()
    mixed_node.build()
    enter_namespaces()
    node = [
        sys.executable,
        str(Path(__file__).with_name("busy_node.py")),
        "--processes=0",
        "--executables=5000",
        "--execs=20",
        "--exec-microseconds=5000",
    ]
    steps, seen = options.minutes * 60 // STEP_SECONDS, []
    command = profilers.commands(options, 199, python=True)["profcol"]
    with (
        tempfile.TemporaryFile() as log,
        mixed_node.load(),
        running(node, log, signal.SIGTERM),
        ExitStack() as backend,
        running(command, log) as agent,
    ):
        for step in range(steps):
            # The backend is down for one minute in three. A reload would hide a leak, so all come early.
            if step % 18 == 0:
                backend.enter_context(running(profilers.backend_command(Path(os.devnull)), log))
            elif step % 18 == 12:
                backend.close()
            if 0 < step < steps // 3 and step % 3 == 0:
                agent.send_signal(signal.SIGHUP)
            time.sleep(STEP_SECONDS)
            seen.append(observe(agent.pid))
        totals = metrics()
    print("| Median of each third | First | Middle | Last |\n|---|---|---|---|")
    leaks = []
    for name, (share, amount) in TOLERANCES.items():
        thirds = [median(it[name] for it in seen[steps * n // 3 : steps * (n + 1) // 3]) for n in range(3)]
        print("| " + " | ".join([name, *map(number, thirds)]) + " |")
        leaks += [name] * (thirds[2] > thirds[1] * (1 + share) + amount)
    print(
        "\n"
        + ", ".join(
            f"{name} {totals[name]:,.0f}"
            for name in ["samples_taken", "samples_sent", "samples_lost", "tables_evicted"]
        )
    )
    if totals["samples_lost"]:
        sys.exit("Samples were lost")
    if leaks:
        sys.exit("Still growing: " + ", ".join(leaks))


if __name__ == "__main__":
    main()
