#!/usr/bin/env python3
"""Measures what `memory:` costs programs that allocate much, and checks Java's shares. Needs root."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median
from typing import IO

import profilers
import runtime_accuracy
import services
from processes import PROFCOL, WORKSPACE, enter_namespaces, pipeline, running
from report import print_table

PARSE = """import ast, glob
for name in glob.glob('/usr/lib/python3*/*.py') * 2: ast.parse(open(name, 'rb').read())"""


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def programs() -> dict[str, tuple[list[str], bool]]:
    """Each with whether it allocates by `malloc`."""
    Path("all.cpp").write_text('#include <bits/stdc++.h>\nstd::regex pattern{"a"};')
    cargo = f"{output_of('rustc', '--print', 'sysroot')}/bin/cargo"
    manifest = f"--manifest-path={WORKSPACE}/Cargo.toml"
    subprocess.run(["go", "test", "-c", "-o", "parser", "go/parser"], check=True)
    parser = [str(Path("parser").resolve()), "-test.run=^$", "-test.bench=Parse$", "-test.benchtime=600x"]
    return {
        "C++: clang": (["clang++", "-std=c++20", "-fsyntax-only", "all.cpp"], True),
        "Rust: cargo tree": ([cargo, "tree", "--offline", "--workspace", "--no-dedupe", manifest], True),
        "Python: ast": (["/usr/bin/python3", "-c", PARSE], True),
        "Go: go/parser": (["env", "-C", f"{output_of('go', 'env', 'GOROOT')}/src/go/parser", *parser], False),
        "Java: javac": (services.javac(Path(), "java.sql.rowset"), False),
    }


def cpu_seconds(command: list[str], log: IO[bytes]) -> float:
    """It includes the time of probes, which run in the program's threads."""
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log).pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime


def under_agent(has_memory: bool, command: list[str], log: IO[bytes]) -> dict[str, float]:
    receivers: dict[str, object] = {"profiling": {"memory": None} if has_memory else None}
    with running(pipeline(receivers, [], {"file": {"path": "out.json"}}), log):
        time.sleep(0.8)
        seconds = cpu_seconds(command, log)
    if has_memory != ("alloc_space" in Path("out.json").read_text()):
        raise RuntimeError("allocations are not profiled as configured")
    return {"ms": 1000 * seconds}


def preloaded(command: list[str]) -> list[str]:
    return ["env", f"LD_PRELOAD={Path('sampler.so').resolve()}", *command]


def print_slowdowns(rounds: int) -> None:
    print(
        "| Program | CPU without (ms) | With, as a median of ratios | Quartiles | heaptrack |\n"
        + "|---" * 5
        + "|"
    )
    for name, (command, calls_malloc) in programs().items():
        rivals = {
            "with": partial(under_agent, True, preloaded(command) if calls_malloc else command),
            "without": partial(under_agent, False, command),
        }
        runs = profilers.interleaved(rounds, rivals, lambda run, log: run(log))
        ratios = sorted(on["ms"] / off["ms"] for on, off in zip(*runs.values(), strict=True))
        without, peer = median(run["ms"] for run in runs["without"]), ""
        if calls_malloc and shutil.which("heaptrack"):
            with tempfile.TemporaryFile() as log:
                peer = f"{1000 * cpu_seconds(['heaptrack', '-o', 'heap', *command], log) / without:.1f}"
        quartiles = f"{ratios[rounds // 4]:.2f}-{ratios[-1 - rounds // 4]:.2f}"
        print(f"| {name} | {without:,.0f} | {median(ratios):.3f} | {quartiles} | {peer} |", flush=True)


def print_sampler(rounds: int) -> None:
    subprocess.run(["cc", "-O2", "-o", "loop", Path(__file__).with_name("malloc_loop.c")], check=True)
    rivals = {
        "Recorded": [str(PROFCOL), "record", "--memory", "-o", "out.otlp", "--", "./loop"],
        "Preloaded only": preloaded(["./loop"]),
        "glibc alone": ["./loop"],
    }
    runs = profilers.interleaved(
        rounds,
        rivals,
        lambda command, log: {"ns": float(subprocess.check_output(command, stderr=log).split()[0])},
    )
    print_table("The sampler", runs, {"ns": "`malloc` and `free` (ns)"})


def by_class(file: str, prefix: str) -> Counter[str]:
    shares: Counter[str] = Counter()
    for stack, size in (line.rsplit(" ", 1) for line in Path(file).read_text().splitlines()):
        # The VM's own calls of `malloc` have no class.
        if found := re.search(f";{prefix}([^;]+)$", stack):
            shares[re.sub(r"[./]0x[0-9a-f]+", "", found[1])] += int(size)
    return shares


def print_java() -> None:
    """They run apart, since async-profiler changes where the VM leaves its fast path."""
    theirs = f"-J-agentpath:{services.async_profiler()}=start,event=alloc,total,dot,collapsed,file=theirs"
    subprocess.run(services.javac(Path(), "java.xml", theirs), capture_output=True, check=True)
    record = [str(PROFCOL), "record", "--memory", "-o", "out.otlp", "--", *services.javac(Path(), "java.xml")]
    for step in [record, [str(PROFCOL), "convert", "out.otlp", "--type", "alloc_space", "-o", "ours.folded"]]:
        subprocess.run(step, capture_output=True, check=True)
    ours, peers = by_class("ours.folded", "new "), by_class("theirs", "")
    print(f"\njavac allocates {ours.total() / peers.total():.2f} of what async-profiler says.", end=" ")
    print(f"The largest difference in points is {runtime_accuracy.largest_difference(ours, peers)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    enter_namespaces()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        subprocess.run([PROFCOL, "preload", "sampler.so"], stdout=sys.stderr, check=True)
        print_sampler(options.rounds)
        print_java()
        print_slowdowns(options.rounds)


if __name__ == "__main__":
    main()
