#!/usr/bin/env python3
"""Measures profcol beside other profilers on a Java and a Node.js service, interleaved. Needs root.

Each service runs, under load, from before the first profiler until after the last.
"""

import argparse
import tempfile
import time
from functools import partial
from typing import IO

import agent_cost
import profilers
import services
from report import print_table

ROWS = {
    "total_ms_per_s": "**CPU, total** (ms/s)",
    "bpf_ms_per_s": "of which BPF",
    "memory_mib": "**Anonymous memory and BPF maps** (MiB)",
    "bpf_maps_mib": "of which BPF maps",
    "delivered_per_s": "Samples of the service per second",
    "whole_percent": "Whole stacks (%)",
    "runtime_depth": "Java or JavaScript frames per sample",
}
SERVICES = {"Spring Boot": services.spring_boot, "Express": services.express}
COMPILING_SECONDS = 45


def run_once(options: argparse.Namespace, pid: int, command: list[str], log: IO[bytes]) -> dict[str, float]:
    with profilers.backend(log) as samples:
        cost = agent_cost.measure([command], options.warmup, options.seconds, log)
    return profilers.delivered([it for it in samples if it.pid == pid], cost, options.seconds, at_least=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=profilers.__doc__)
    parser.add_argument("--hz", type=int, nargs="+", default=[19, 997])
    parser.add_argument("--services", nargs="+", choices=SERVICES, default=list(SERVICES))
    options = profilers.parse_and_enter(parser)
    for name in options.services:
        with tempfile.TemporaryFile() as log, services.under_load(SERVICES[name](), log) as pid:
            time.sleep(COMPILING_SECONDS)
            for hz in options.hz:
                commands = profilers.commands(options, hz, python=True, node=True, others=True)
                runs = profilers.interleaved(options.rounds, commands, partial(run_once, options, pid))
                print_table(f"{name}, {hz} Hz", runs, ROWS)


if __name__ == "__main__":
    main()
