#!/usr/bin/env python3
"""Measures the size of a history and the time to query it, beside pprof files. Needs root.

An hour's worth of a node's samples is recorded at 50 times the rate, and its clock is stretched to match.
Files share nothing across hours, so the other hours are links to that one.
"""

import argparse
import json
import os
import signal
import struct
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

import node_cost
import profilers
import services
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
)
from processes import PROFCOL, await_port, enter_namespaces, pipeline, running, status_mib
from report import print_table

STRETCH, HOUR, WEEK_HOURS = 50, 3600, 168
SERVICE = "shop"
ROWS = {"ms": "**One service's hour** (ms)", "peak_mib": "Peak memory (MiB)"}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def record(file: Path, log: IO[bytes]) -> None:
    receiver = {"samples_per_second": 19 * STRETCH, "reporter_interval": f"{5000 // STRETCH}ms"}
    agent = pipeline({"profiling": receiver}, ["symbolize"], {"file": {"path": str(file), "format": "proto"}})
    with (
        node_cost.load(log, 1000, 200, 100),
        running([profilers.WORKLOAD], log, signal.SIGTERM),
        services.under_load(["env", f"OTEL_SERVICE_NAME={SERVICE}", *services.spring_boot()], log),
        running(agent, log),
    ):
        time.sleep(HOUR / STRETCH + 1)


def stretched(file: Path, start: int) -> Iterator[bytes]:
    """The requests that lie within the hour from `start`."""
    first = 0
    with file.open("rb") as records:
        while size := records.read(4):
            request = ExportProfilesServiceRequest.FromString(records.read(*struct.unpack(">I", size)))
            scopes = (scope for owner in request.resource_profiles for scope in owner.scope_profiles)
            profiles = [profile for scope in scopes for profile in scope.profiles]
            first = first or min(profile.time_unix_nano for profile in profiles)
            for profile in profiles:
                profile.time_unix_nano = start * 10**9 + (profile.time_unix_nano - first) * STRETCH
                profile.duration_nano *= STRETCH
                profile.period *= STRETCH
                if profile.time_unix_nano + profile.duration_nano >= (start + HOUR) * 10**9:
                    return
                for times in (sample.timestamps_unix_nano for sample in profile.samples):
                    times[:] = [start * 10**9 + max(0, it - first) * STRETCH for it in times]
            yield request.SerializeToString()


def store(work: Path, start: int, log: IO[bytes]) -> None:
    exporters: dict[str, object] = {
        "parquet": {"directory": str(work / "hour")},
        "pprof": {"directory": str(work / "pprof")},
    }
    gateway = pipeline({"otlp": {"protocols": {"http": None}}}, [], exporters)
    with running(gateway, log):
        await_port(4318)
        for body in stretched(work / "recording", start):
            url, headers = (
                "http://localhost:4318/v1development/profiles",
                {"Content-Type": "application/x-protobuf"},
            )
            HTTP.open(urllib.request.Request(url, body, headers)).read()
    # A start merges past hours at once.
    with running(gateway, log):
        for _ in range(600):
            if all(file.stem.endswith("_merged") for file in work.glob("hour/*/*/*.parquet")):
                return
            time.sleep(0.1)
    raise SystemExit("the hour was not merged")


def link_hours(work: Path, start: int, hours: int) -> Path:
    history = work / f"{hours} hours"
    for hour in range(hours):
        folder = history / f"{datetime.fromtimestamp(start - hour * HOUR, UTC):date=%F/hour=%H}"
        folder.mkdir(parents=True)
        for file in work.glob("hour/*/*/*.parquet"):
            os.link(file, folder / file.name)
    return history


def view(history: Path, start: int, log: IO[bytes]) -> dict[str, float]:
    times = [f"{datetime.fromtimestamp(it, UTC):%FT%TZ}" for it in [start, start + HOUR]]
    filters = ["--where", f"service={SERVICE}", "--from", times[0], "--to", times[1]]
    started = time.monotonic()
    with running([str(PROFCOL), "view", str(history), *filters], log) as viewer:
        await_port(4343)
        if not json.load(HTTP.open("http://localhost:4343/api/report"))["totals"][0]:
            raise RuntimeError("the service has no samples")
        return {"ms": 1000 * (time.monotonic() - started), "peak_mib": status_mib(viewer.pid, "VmHWM")}


def merge_day(pprof: str, directory: Path, log: IO[bytes]) -> dict[str, float]:
    started = time.monotonic()
    command = [pprof, "-symbolize=none", "-proto", "-output=/dev/null", *os.listdir(directory) * 24]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory, stderr=log).pid, 0)
    if status:
        raise RuntimeError("pprof failed")
    return {"ms": 1000 * (time.monotonic() - started), "peak_mib": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    enter_namespaces()
    pprof = subprocess.check_output(["go", "tool", "-n", "pprof"], text=True).strip()
    start = (int(time.time()) // HOUR - 2) * HOUR
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        work = Path(directory)
        record(work / "recording", log)
        store(work, start, log)
        subprocess.run([PROFCOL, "convert", work / "hour", "-o", work / "merged.pb.gz"], check=True)
        sizes = {
            "profcol": "hour/*/*/*.parquet",
            "pprof files": "pprof/*.pb.gz",
            "One pprof file": "merged.pb.gz",
        }
        kib = {
            name: [{"kib": sum(it.stat().st_size for it in work.glob(files)) / 1024}]
            for name, files in sizes.items()
        }
        print_table("An hour", kib, {"kib": "**Size** (KiB)"})
        rivals = {
            "A week": partial(view, link_hours(work, start, WEEK_HOURS), start),
            "Ten weeks": partial(view, link_hours(work, start, 10 * WEEK_HOURS), start),
        }
        runs = profilers.interleaved(options.rounds, rivals, lambda run, log: run(log))
        # It takes minutes, so once is enough.
        print_table("A query", runs | {"go tool pprof": [merge_day(pprof, work / "pprof", log)]}, ROWS)


if __name__ == "__main__":
    main()
