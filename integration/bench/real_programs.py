#!/usr/bin/env python3
"""The share of complete stacks and of named frames on other people's programs, from a cold start. Needs root.

Some of each program's complete stacks are checked against its instructions, as `call_sites.py` says.
"""

import argparse
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import languages
from call_sites import Verdicts, check
from processes import TARGET, WORKSPACE, enter_namespaces
from services import PORT

SECONDS_OF_SERVERS = 8
CHECKED_SAMPLES = 600
RUSTC = "$rust/bin/rustc"
POSTGRES = "setpriv --reuid=nobody $(ls -d /usr/lib/postgresql/*/bin)"
QUERY = """with recursive n(i) as (select 1 union all select i + 1 from n where i < 3000000) \
select count(distinct i % 99991) from n"""
NATIVE = WORKSPACE / "integration/fixtures/native"
NUMERIC = TARGET / "integration/numeric/bin/python"
TORCH = TARGET / "integration/pytorch/bin/python"
WORK = WORKSPACE / "integration/bench/numeric.py"
THREADS = WORKSPACE / "integration/fixtures/chain/threads.rs"
# The tool that must be installed, and a command that takes a few seconds.
PROGRAMS = {
    "python3": ("python3", f"{WORKSPACE}/integration/bench/reference_workload.py 4"),
    "node": ("node", "node -e 'for (let i = 0; i < 3e5; i++) JSON.parse(JSON.stringify(process.versions))'"),
    "rustc": (
        "rustc",
        f"rust=$(rustc --print sysroot); for _ in 1 2 3 4 5 6 7 8; do"
        f" {RUSTC} --edition 2024 -O --emit obj {THREADS}; done",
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
    "numpy": (str(NUMERIC), f"OPENBLAS_CORETYPE=Haswell {NUMERIC} {WORK} with_numpy"),
    "numba": (str(NUMERIC), f"{NUMERIC} {WORK} with_numba"),
    "PyTorch": (str(TORCH), f"{TORCH} {WORK} with_torch"),
    "ffmpeg": (
        "ffmpeg",
        "ffmpeg -f lavfi -i testsrc2=1280x720:d=8 -c:v libx264 a.mp4;"
        " ffmpeg -i a.mp4 -vf scale=640:360 b.avi",
    ),
    "Flask under gevent": (
        str(NUMERIC),
        f"{NUMERIC} -m gunicorn -k gevent -b 127.0.0.1:{PORT}"
        f" --pythonpath {NATIVE}/../python site_app:app"
        f" & until curl -sfo /dev/null 127.0.0.1:{PORT}; do sleep 0.1; done;"
        f" wrk -t1 -c8 -d{SECONDS_OF_SERVERS} http://127.0.0.1:{PORT}/item/7",
    ),
    "A server on Boost's fibers": (
        "c++",
        f"c++ -O2 -o fibers {NATIVE}/fibers.cpp -lboost_fiber -lboost_context; ./fibers 5",
    ),
}
PROGRAMS |= {name: ("sh", script) for name, (_, script) in languages.PROGRAMS.items()}


def is_named(frame: str) -> bool:
    return not re.search(r"(^|\+)0x[0-9a-f]+$", frame)


def row(name: str, stacks: Counter[tuple[str, ...]], verdicts: Verdicts) -> str:
    reasons: Counter[str] = Counter()
    for stack, count in stacks.items():
        reasons[stack[0].removeprefix("[incomplete: ")[:-1]] += count * stack[0].startswith("[incomplete")
    named = sum(count * sum(map(is_named, stack)) for stack, count in stacks.items())
    frames = sum(count * len(stack) for stack, count in stacks.items())
    others = ", ".join(f"{reason} {count / stacks.total():.2%}" for reason, count in (+reasons).most_common())
    complete = 1 - reasons.total() / stacks.total()
    shares = f"{complete:.2%} | {named / frames:.0%}"
    return f"| {name} | {stacks.total():,} | {shares} | {verdicts['wrong']} | {others} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    options = parser.parse_args()
    enter_namespaces()
    print("| Program | Samples | Complete | Named frames | Wrong calls | Incomplete |\n" + "|---" * 6 + "|")
    verdicts: Verdicts = Counter()
    for name in options.programs:
        tool, command = PROGRAMS[name]
        if not shutil.which(tool):
            print(f"| {name} | not installed | | | | |")
            continue
        with tempfile.TemporaryDirectory() as directory:
            Path(directory).chmod(0o777)
            stacks = languages.stacks_of(
                command, directory, SECONDS_OF_SERVERS if name in languages.PROGRAMS else 120
            )
            own = check(Path(directory, "out.otlp"), CHECKED_SAMPLES)
        verdicts += own
        print(row(name, stacks, own), flush=True)
    print(", ".join(f"{verdict}: {count:,}" for verdict, count in verdicts.most_common()))


if __name__ == "__main__":
    main()
