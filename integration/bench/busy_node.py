#!/usr/bin/env python3
"""A node's load: many processes of many executables, and a steady rate of short ones."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import WORKSPACE

MARK = b"\xab" * 20
BUSY_MICROSECONDS = 500


def linked(directory: str, *flags: str) -> bytes:
    source = WORKSPACE / "integration/fixtures/tenant.c"
    build = ["cc", "-O2", *flags, f"-Wl,--build-id=0x{MARK.hex()}", "-o", "linked", str(source)]
    subprocess.run(build, cwd=directory, check=True)
    return Path(directory, "linked").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1000, help="together they keep half a core busy")
    parser.add_argument("--executables", type=int, default=200)
    parser.add_argument("--execs", type=int, default=100, help="each second")
    parser.add_argument(
        "--exec-microseconds", type=int, default=1000, help="for which a short process is busy"
    )
    parser.add_argument("--ready", type=Path, help="is written once all have started")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    tenants: list[int] = []
    with tempfile.TemporaryDirectory() as directory:
        # Every second one is static, and so has the C library's unwind data as its own.
        images, chance = [linked(directory), linked(directory, "-static")], random.Random(1)
        programs = [f"{directory}/tenant{number}" for number in range(options.executables)]
        for number, program in enumerate(programs):
            Path(program).write_bytes(images[number % 2].replace(MARK, chance.randbytes(len(MARK))))
            Path(program).chmod(0o755)
        try:
            for number in range(options.processes):
                pause = round(2 * BUSY_MICROSECONDS * options.processes * chance.uniform(0.5, 1.5))
                arguments = [programs[number % len(programs)], str(BUSY_MICROSECONDS), str(pause), "1000000"]
                tenants.append(os.posix_spawn(arguments[0], arguments, {}))
            if options.ready:
                options.ready.write_text("ready")
            started = time.monotonic()
            for number in range(options.execs * 86_400):
                time.sleep(max(0, started + number / options.execs - time.monotonic()))
                arguments = [programs[number % len(programs)], str(options.exec_microseconds), "0", "1"]
                os.waitpid(os.posix_spawn(arguments[0], arguments, {}), 0)
        finally:
            for tenant in tenants:
                os.kill(tenant, signal.SIGKILL)
            for tenant in tenants:
                os.waitpid(tenant, 0)


if __name__ == "__main__":
    main()
