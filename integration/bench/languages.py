#!/usr/bin/env python3
"""Real programs in Ruby, PHP, Perl, .NET, Elixir, Lua and on PyPy: their stacks from a cold start, and with a
peer what they cost. Needs root, and Debian's packages that scripts/bench lists."""

import argparse
import os
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import agent_cost
import profilers
from processes import PROFCOL, TARGET
from report import print_table
from services import LOAD, PORT, SOURCES

DOTNET = TARGET / "integration/dotnet10/lib/dotnet"
UNDER_LOAD = f"until curl -sfo /dev/null {LOAD[-1]}; do sleep 0.1; done; {' '.join(LOAD)} --duration=1h"


def nginx(location: str, modules: str = "") -> str:
    server = f"access_log off; server {{ listen 127.0.0.1:{PORT}; location / {{ {location}; }} }}"
    config = f"{modules} daemon off; user root; pid pid; events {{}} http {{ {server} }}"
    return f"echo '{config}' >nginx.conf; nginx -p . -e stderr -c nginx.conf &"


FPM = "echo '[global]\nerror_log=log\n[www]\nlisten=127.0.0.1:9000\npm=static\npm.max_children=2' >fpm.conf"
TO_FPM = (
    "include /etc/nginx/fastcgi_params; fastcgi_pass 127.0.0.1:9000; fastcgi_param SCRIPT_NAME /shop.php; "
    f"fastcgi_param SCRIPT_FILENAME {SOURCES}/php/shop.php"
)
LUA_MODULES = "".join(
    f"load_module /usr/lib/nginx/modules/{it}_module.so;" for it in ["ndk_http", "ngx_http_lua"]
)
# The type of its frames, and a script that works until it is killed.
PROGRAMS = {
    "Sinatra under Puma": (
        "ruby",
        f"puma -q -e production -b tcp://127.0.0.1:{PORT} {SOURCES}/ruby/config.ru & {UNDER_LOAD}",
    ),
    "Slim under FPM": ("php", f"{FPM}; php-fpm8.2 -FR -p . -y fpm.conf & {nginx(TO_FPM)} {UNDER_LOAD}"),
    "exiftool": ("perl", "while :; do exiftool -r -a /usr/share/fonts /usr/lib/x86_64-linux-gnu; done"),
    "The C# compiler": (
        "dotnet",
        'for n in $(seq 3000); do echo "class C$n { async System.Threading.Tasks.Task<string> F(int[] a)'
        " { foreach (var i in a) await System.Threading.Tasks.Task.Delay(i);"
        ' return a[$n].ToString(); } }"; done >a.cs;'
        f" while DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 {DOTNET}/dotnet"
        f" {DOTNET}/sdk/*/Roslyn/bincore/csc.dll -t:library"
        f" -r:$(echo {DOTNET}/shared/Microsoft.NETCore.App/*)/System.Private.CoreLib.dll a.cs; do :; done",
    ),
    "Elixir's compiler": (
        "beam",
        'for n in $(seq 1000); do echo "defmodule M$n do use GenServer; defstruct [:a];'
        ' def init(a), do: {:ok, for(x <- a, into: %{}, do: {x, inspect(x)})} end"; done >a.ex;'
        " while LC_ALL=C.UTF-8 elixirc --ignore-module-conflict a.ex; do :; done",
    ),
    "nginx with Lua": (
        "luajit",
        f"{nginx(f'content_by_lua_file {SOURCES}/lua/shop.lua', LUA_MODULES)} {UNDER_LOAD}",
    ),
    "PyPy's tokenizer": ("", "while pypy3 -m tabnanny /usr/lib/pypy3.9; do :; done"),
}
# Whatever a script starts ends with it.
ALONE = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
LOADERS = {"wrk", "curl"}
ROWS = {
    "total_ms_per_s": "**CPU, total** (ms/s)",
    "bpf_ms_per_s": "of which BPF",
    "memory_mib": "**Anonymous memory and BPF maps** (MiB)",
    "whole_percent": "Whole stacks (%)",
    "language_depth": "Frames of the language per sample",
}


def stacks_of(script: str, directory: str, seconds: float) -> Counter[tuple[str, ...]]:
    record = [
        str(PROFCOL),
        "record",
        "-F499",
        "-o",
        "out.otlp",
        "--",
        "timeout",
        "-sKILL",
        str(seconds),
        *ALONE,
        script,
    ]
    subprocess.run(record, cwd=directory, capture_output=True, check=False)
    others = [f"--where=process.executable.name!={name}" for name in LOADERS]
    convert = [str(PROFCOL), "convert", "out.otlp", "-o", "out.folded", *others]
    subprocess.run(convert, cwd=directory, capture_output=True, check=True)
    lines = (line.rsplit(" ", 1) for line in Path(directory, "out.folded").read_text().splitlines())
    return Counter({tuple(stack.split(";")): int(count) for stack, count in lines})


def print_stacks(name: str, stacks: Counter[tuple[str, ...]]) -> None:
    reasons: Counter[str] = Counter()
    for stack, count in stacks.items():
        reasons[stack[0].removeprefix("[incomplete: ")[:-1]] += count * stack[0].startswith("[incomplete")
    unknown = sum(count for stack, count in stacks.items() if any(it.startswith("[unknown ") for it in stack))
    whole, unknown_share = (100 * it / stacks.total() for it in [stacks.total() - reasons.total(), unknown])
    reason = next(iter((+reasons).most_common()), ("", 0))[0]
    print(f"| {name} | {stacks.total():,} | {whole:.2f}% | {unknown_share:.2f}% | {reason} |", flush=True)


@contextmanager
def working(script: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        quiet = subprocess.DEVNULL
        # Upstream does not see into a PID namespace below its own.
        with subprocess.Popen(
            ["sh", "-c", script], cwd=directory, stdout=quiet, stderr=quiet, start_new_session=True
        ) as shell:
            try:
                yield
            finally:
                os.killpg(shell.pid, signal.SIGTERM)


def run_once(
    options: argparse.Namespace, kind: str, hz: int, command: list[str], log: IO[bytes]
) -> dict[str, float]:
    with profilers.backend(log) as samples:
        cost = agent_cost.measure([command], options.warmup, options.seconds, log)
    depth = sum(it.frame_types.count(kind) for it in samples) / max(len(samples), 1)
    return profilers.delivered(samples, cost, options.seconds, at_least=hz / 2) | {"language_depth": depth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=profilers.__doc__)
    parser.add_argument("--hz", type=int, nargs="+", default=[19, 997])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--keep", help="a directory for the recordings")
    options = profilers.parse_and_enter(parser)
    print("| Program | Samples | Whole | With unknown code | Most common reason |\n|---|---|---|---|---|")
    for name in options.programs:
        kind, script = PROGRAMS[name]
        with tempfile.TemporaryDirectory(prefix=kind, dir=options.keep) as directory:
            print_stacks(name, stacks_of(script, directory, options.seconds))
            if options.keep:
                Path(directory, "out.otlp").rename(Path(options.keep, f"{kind or 'pypy'}.otlp"))
    for name in options.programs if options.peer else []:
        kind, script = PROGRAMS[name]
        with working(script):
            for hz in options.hz:
                commands = profilers.commands(options, hz, python=True, node=True, others=True)
                runs = profilers.interleaved(options.rounds, commands, partial(run_once, options, kind, hz))
                print_table(f"{name}, {hz} Hz", runs, ROWS)


if __name__ == "__main__":
    main()
