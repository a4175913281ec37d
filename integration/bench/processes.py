"""Starting, measuring and ending the processes of a benchmark."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

WORKSPACE = Path(__file__).resolve().parents[2]
TARGET = WORKSPACE / os.environ.get("CARGO_TARGET_DIR", "target")
PROFCOL = TARGET / "release/profcol"
PROFILES_GATE = "--feature-gates=+service.profilesSupport"


def enter_namespaces() -> None:
    """Restarts this script where it sees no other process, and has a loopback of its own."""
    if os.getpid() != 1:
        unshare = ["unshare", "--pid", "--kill-child", "--mount-proc", "--net"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
    subprocess.run(["busybox", "ip", "link", "set", "lo", "up"], check=True)


def go_collector() -> Path:
    """Builds it outside the namespaces, where modules can be downloaded."""
    binary = TARGET / "integration/gocollector"
    if os.getpid() != 1:
        build = ["go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", str(binary)]
        environment = {**os.environ, "CGO_ENABLED": "0"}
        subprocess.run(build, cwd=WORKSPACE / "integration/gocollector", env=environment, check=True)
    return binary


def pipeline(receivers: dict[str, object], processors: list[str], exporters: dict[str, object]) -> list[str]:
    """The command that runs profcol with these components in one pipeline of profiles."""
    parts = {"receivers": receivers, "processors": dict.fromkeys(processors), "exporters": exporters}
    wiring = {"pipelines": {"profiles": {kind: list(named) for kind, named in parts.items()}}}
    return [str(PROFCOL), "--config", "yaml:" + json.dumps(parts | {"service": wiring})]


def innermost(pid: int) -> int:
    """The process itself, or the one that it runs if it is `unshare`."""
    if Path(f"/proc/{pid}/comm").read_text() != "unshare\n":
        return pid
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                return int(status.parent.name)
    return pid


@contextmanager
def running(
    command: list[str], log: IO[bytes], stop: int = signal.SIGINT
) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.kill(innermost(process.pid), stop)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def await_port(port: int) -> None:
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"nothing listens on port {port}")


def cpu_ns(pid: int) -> int:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise RuntimeError("the process ended before the window did")
    return time.clock_gettime_ns(clock.value)


def status_mib(pid: int, field: str) -> float:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(field + ":"):
            return int(line.split()[1]) / 1024
    raise RuntimeError("the process ended before the window did")
