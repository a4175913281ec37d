"""What the kernel counts for a BPF program that does nothing on each tick."""

import ctypes
import fcntl
import os
import struct
import time

from agent_cost import SYS_BPF, bpf_objects, bpf_time_counted, bpf_total

SYS_PERF_EVENT_OPEN = 298
BPF_PROG_LOAD = 5
PERF_EVENT_PROGRAM = 7
SET_BPF = 0x40042408
RETURN_ZERO = struct.pack("<2Q", 0xB7, 0x95)


def nanoseconds_per_run(hz: int) -> float:
    libc, others = ctypes.CDLL(None, use_errno=True), set(bpf_objects("prog"))
    code, licence = ctypes.create_string_buffer(RETURN_ZERO), ctypes.create_string_buffer(b"GPL")
    request = struct.pack("<IIQQ", PERF_EVENT_PROGRAM, 2, ctypes.addressof(code), ctypes.addressof(licence))
    program = libc.syscall(SYS_BPF, BPF_PROG_LOAD, request, len(request))
    cpu_clock = struct.pack("<IIQQ40x", 1, 64, 0, 10**9 // hz)
    event = libc.syscall(SYS_PERF_EVENT_OPEN, cpu_clock, 0, -1, -1, 0)
    if min(program, event) < 0:
        raise SystemExit(f"cannot load an empty program: {os.strerror(ctypes.get_errno())}")
    with bpf_time_counted(), open(program), open(event):
        fcntl.ioctl(event, SET_BPF, program)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            pass
        return bpf_total("prog", "run_time_ns", others) / bpf_total("prog", "run_cnt", others)
