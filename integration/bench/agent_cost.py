"""What a running profiler costs, counted the same way for every profiler.

CPU is the profiler's own time plus the time of its BPF programs, which the kernel charges to the
profiled process. Memory is resident memory plus BPF maps, which resident memory leaves out; a map
that the profiler has mapped into itself is counted twice. Nothing else may load BPF meanwhile.
"""

import ctypes
import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from processes import cpu_ns, running, status_mib

SYS_BPF = 321
BPF_ENABLE_STATS = 32


@contextmanager
def bpf_time_counted() -> Iterator[None]:
    """Unlike the sysctl, a descriptor cannot be left on by a run that is killed."""
    run_time = ctypes.c_uint32(0)
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.syscall(SYS_BPF, BPF_ENABLE_STATS, ctypes.byref(run_time), 4)
    if descriptor < 0:
        raise SystemExit(f"cannot count BPF time: {os.strerror(ctypes.get_errno())}; run as root")
    try:
        yield
    finally:
        os.close(descriptor)


def bpf_objects(kind: str) -> dict[int, dict[str, Any]]:
    listing = subprocess.run(["bpftool", "-j", kind, "show"], capture_output=True, check=True)
    return {entry["id"]: entry for entry in json.loads(listing.stdout)}


def bpf_total(kind: str, field: str, others: set[int]) -> int:
    return sum(e.get(field, 0) for i, e in bpf_objects(kind).items() if i not in others)


def measure(command: list[str], warmup: float, seconds: float, log: IO[bytes]) -> dict[str, float]:
    """Starts the profiler, lets it warm up, measures one window and stops it with SIGINT."""
    other_programs, other_maps = set(bpf_objects("prog")), set(bpf_objects("map"))
    with bpf_time_counted(), running(command, log) as agent:

        def counters() -> tuple[int, int, int, int]:
            return (
                time.monotonic_ns(),
                cpu_ns(agent.pid),
                bpf_total("prog", "run_time_ns", other_programs),
                bpf_total("prog", "run_cnt", other_programs),
            )

        time.sleep(warmup)
        before, start = counters(), time.time()
        time.sleep(seconds)
        wall, agent_ns, bpf_ns, runs = (b - a for a, b in zip(before, counters(), strict=True))
        rss = status_mib(agent.pid, "VmRSS")
        maps = bpf_total("map", "bytes_memlock", other_maps) / 2**20
        return {
            "window_start": start,
            "agent_ms_per_s": 1e3 * agent_ns / wall,
            "bpf_ms_per_s": 1e3 * bpf_ns / wall,
            "total_ms_per_s": 1e3 * (agent_ns + bpf_ns) / wall,
            "bpf_runs_per_s": 1e9 * runs / wall,
            "warmup_cpu_ms": before[1] / 1e6,
            "rss_mib": rss,
            "peak_rss_mib": status_mib(agent.pid, "VmHWM"),
            "bpf_maps_mib": maps,
            "memory_mib": rss + maps,
        }
