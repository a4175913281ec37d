#!/usr/bin/env python3
"""Measures what off-CPU profiling costs for each context switch. Needs root."""

import argparse
import signal
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import IO

import agent_cost
import profilers
from processes import WORKSPACE, running
from report import print_table

ROWS = {
    "bpf_ns_per_run": "BPF time per switch (ns)",
    "total_ns_per_run": "With the process's time (ns)",
    "switches_per_s": "Switches per second",
}


def run_once(options: argparse.Namespace, tenant: Path, chance: float, log: IO[bytes]) -> dict[str, float]:
    command = [
        *profilers.commands(options, 1, python=True)["profcol"],
        f"--set=receivers.profiling.off_cpu_threshold={chance}",
    ]
    with (
        profilers.backend(log) as samples,
        running([str(tenant), "0", "100", "1000000000"], log, signal.SIGTERM),
    ):
        cost = agent_cost.measure([command], options.warmup, options.seconds, log)
    switches = 1e6 * cost["bpf_ms_per_s"] / cost["bpf_ns_per_run"]
    cost |= {"switches_per_s": switches, "total_ns_per_run": 1e6 * cost["total_ms_per_s"] / switches}
    return profilers.delivered(samples, cost, options.seconds, at_least=chance * switches / 4)


def main() -> None:
    options = profilers.parse_and_enter(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as work:
        tenant = Path(work, "tenant")
        subprocess.run(["cc", "-O2", "-o", tenant, WORKSPACE / "integration/fixtures/tenant.c"], check=True)
        runs = profilers.interleaved(
            options.rounds, {"0.01": 0.01, "1": 1.0}, partial(run_once, options, tenant)
        )
    print_table("`off_cpu_threshold`", runs, ROWS)


if __name__ == "__main__":
    main()
