#!/usr/bin/env python3
"""The share of complete stacks and of named frames on other people's programs, beside perf. Needs root.

Both profile the same command. A stack of perf's counts as complete if its root is a frame at which one of
profcol's complete stacks ends too, or a function with which threads start.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from processes import PROFCOL, WORKSPACE, enter_namespaces

HZ = "499"
ROOTS = {
    "_start",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    "runtime.goexit",
    "runtime.mstart",
    "runtime.mcall",
}
RUSTC = "$(rustc --print sysroot)/bin/rustc"
POSTGRES = "setpriv --reuid=nobody $(ls -d /usr/lib/postgresql/*/bin)"
QUERY = """with recursive n(i) as (select 1 union all select i + 1 from n where i < 3000000) \
select count(distinct i % 99991) from n"""
THREADS = WORKSPACE / "integration/fixtures/chain/threads.rs"
# The tool that must be installed, and a command that takes a few seconds.
PROGRAMS = {
    "python3": ("python3", f"{WORKSPACE}/integration/bench/reference_workload.py 4"),
    "node": ("node", "node -e 'for (let i = 0; i < 3e5; i++) JSON.parse(JSON.stringify(process.versions))'"),
    "rustc": (
        "rustc",
        f"for _ in 1 2 3 4 5 6 7 8; do {RUSTC} --edition 2024 -O --emit obj {THREADS}; done",
    ),
    "clang": ("clang++", "echo '#include <regex>\nstd::regex r(\"a\");' | clang++ -O2 -xc++ -c -o r.o -"),
    "git": ("git", "rm -rf .git; git init -q; git --work-tree=/usr/include add -A"),
    "xz": ("xz", "xz -T2 -c /usr/bin/python3 >/dev/null"),
    "openssl": ("openssl", "openssl speed -seconds 1 -bytes 8192 sha256 rsa2048 aes-128-cbc"),
    "sqlite3": ("sqlite3", f"sqlite3 :memory: '{QUERY}'"),
    "nginx": (
        "nginx",
        "echo 'daemon off; master_process off; pid pid; "
        "error_log stderr; events {} http { access_log off; gzip on; gzip_types *;"
        " server { listen 127.0.0.1:8080; root /usr/include; } }' >nginx.conf;"
        " nginx -p . -e stderr -c nginx.conf & sleep 0.3;"
        " curl -s --compressed -o /dev/null 'http://127.0.0.1:8080/stdlib.h?[1-3000]' "
        ">/dev/null; kill $!; wait",
    ),
    "postgres": (
        "pg_ctlcluster",
        f"rm -rf db; {POSTGRES}/initdb db && echo '{QUERY}' | {POSTGRES}/postgres --single -D db postgres",
    ),
    "etcd": (
        "etcd",
        "etcd --data-dir data$$ --unsafe-no-fsync & sleep 2;"
        ' curl -s -d \'{"key": "YQ==", "value": "Yg=="}\' '
        "'http://127.0.0.1:2379/v3/kv/put?[1-6000]' >/dev/null; kill $!; wait",
    ),
    "parallel C build": (
        "make",
        "for n in $(seq 60); do echo '#include <stdio.h>\n#include <stdlib.h>\n"
        'int f(int n) { return n > 1 ? f(n - 1) + f(n - 2) : puts(""); }\' >f$n.c; done;'
        " make -B -j4 CFLAGS=-O2 $(ls f*.c | sed 's/c$/o/')",
    ),
}
Stacks = Counter[tuple[str, ...]]


def run(command: list[str], directory: str) -> str:
    return subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace", check=True
    ).stdout


def with_profcol(script: str, directory: str) -> Stacks:
    run([str(PROFCOL), "record", "-F", HZ, "-o", "out.folded", "--", "sh", "-c", script], directory)
    lines = (line.rsplit(" ", 1) for line in Path(directory, "out.folded").read_text().splitlines())
    return Counter({tuple(stack.split(";")): int(count) for stack, count in lines})


def with_perf(script: str, directory: str) -> Stacks:
    record = [
        "perf",
        "record",
        "-q",
        "-N",
        "-e",
        "cpu-clock",
        "-F",
        HZ,
        "--call-graph",
        "dwarf,65528",
        "-o",
        "perf.data",
    ]
    run([*record, "--", "sh", "-c", script], directory)
    stacks: Stacks = Counter()
    for sample in run(
        ["perf", "script", "-F", "comm,ip,sym,dso", "--no-inline", "--max-stack", "1024"], directory
    ).split("\n\n"):
        frames = re.findall(r"^\s+([0-9a-f]+) (.*) \((.*)\)$", sample, re.M)
        names = [
            f"{Path(file).name}+0x{address}" if name == "[unknown]" else name
            for address, name, file in frames
        ]
        stacks[tuple(reversed([name for name in names if not name.endswith("ffffffffffffffff")]))] += bool(
            names
        )
    return +stacks


def is_named(frame: str) -> bool:
    return not re.search(r"(^|\+)0x[0-9a-f]+$", frame)


def shares(stacks: Stacks, complete: int) -> str:
    named = sum(count * sum(map(is_named, stack)) for stack, count in stacks.items())
    frames = sum(count * len(stack) for stack, count in stacks.items())
    return f"{100 * complete / max(stacks.total(), 1):.1f}% | {100 * named / max(frames, 1):.0f}%"


def place(frame: str) -> str:
    """perf counts from the file's start, so a root without a name is known by its file and page offset."""
    return frame if is_named(frame) else f"{frame.split('+0x')[0]}+{frame[-3:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    options = parser.parse_args()
    enter_namespaces()
    print(
        "| Program | Samples | Complete | Named frames | perf: complete | perf: named frames |\n"
        + "|---" * 6
        + "|"
    )
    for name in options.programs:
        tool, command = PROGRAMS[name]
        if not shutil.which(tool):
            print(f"| {name} | not installed | | | | |")
            continue
        with tempfile.TemporaryDirectory() as directory:
            Path(directory).chmod(0o777)
            ours, theirs = with_profcol(command, directory), with_perf(command, directory)
        whole = Counter(
            {stack: count for stack, count in ours.items() if not stack[0].startswith("[incomplete")}
        )
        roots = ROOTS | {place(stack[0]) for stack in whole}
        whole_in_perf = sum(
            count for stack, count in theirs.items() if place(stack[0]).removesuffix(".abi0") in roots
        )
        print(
            f"| {name} | {ours.total():,} | {shares(ours, whole.total())} "
            f"| {shares(theirs, whole_in_perf)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
