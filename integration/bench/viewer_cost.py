#!/usr/bin/env python3
"""Measures `convert` and the page beside `go tool pprof`, and a window of a million samples. Needs root."""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO

from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
)
from playwright.sync_api import Browser, sync_playwright
from processes import PROFCOL, WORKSPACE, await_port, enter_namespaces, running, status_mib
from report import Runs, print_table

LARGE = str(WORKSPACE / "../shared/testdata/pprof/large.cpu")
WINDOW_MIB = 80
ROWS = {"convert": "Convert to pprof (ms)", "draw": "From start to a drawn flame graph (ms)"}
WINDOW_ROWS = {
    "samples": "Samples in the window",
    "growth": f"Growth of resident memory, of {WINDOW_MIB} allowed (MiB)",
    "peak": "The same at its peak, while answering (MiB)",
    "open": "Opening the page (ms)",
    "filter": "Filtering by a function (ms)",
    "zoom": "Zooming (ms)",
}


def since(started: float) -> float:
    return 1000 * (time.monotonic() - started)


def with_file(
    browser: Browser, log: IO[bytes], convert: list[str], serve: list[str], path: str, frame: str
) -> dict[str, float]:
    # The browser is still busy with the last page.
    time.sleep(2)
    started = time.monotonic()
    subprocess.run(convert, stdout=log, stderr=log, check=True)
    converted, page = since(started), browser.new_page()
    started = time.monotonic()
    with running(serve, log):
        await_port(4343)
        page.goto(f"http://localhost:4343{path}")
        page.locator(frame).nth(1).wait_for()
        drawn = since(started)
    page.close()
    return {"convert": converted, "draw": drawn}


def send_a_million(recording: bytes) -> None:
    request, sent = ExportProfilesServiceRequest.FromString(recording), 0
    profiles = [
        it for owner in request.resource_profiles for scope in owner.scope_profiles for it in scope.profiles
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while sent < 1_000_000:
        for profile in profiles:
            profile.time_unix_nano += 5 * 10**9
            for sample in profile.samples:
                sample.timestamps_unix_nano[:] = [time + 5 * 10**9 for time in sample.timestamps_unix_nano]
                sent += len(sample.timestamps_unix_nano)
        headers = {"Content-Type": "application/x-protobuf"}
        url = "http://localhost:4318/v1development/profiles"
        opener.open(urllib.request.Request(url, request.SerializeToString(), headers)).read()


def with_window(browser: Browser, log: IO[bytes], recording: bytes) -> dict[str, float]:
    config = {
        "receivers": {"otlp": {"protocols": {"http": None}}},
        "exporters": {"viewer": {"max_memory_mib": WINDOW_MIB}},
        "service": {"pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["viewer"]}}},
    }
    with running([str(PROFCOL), "--config", "yaml:" + json.dumps(config)], log) as viewer:
        await_port(4318)
        before, page = status_mib(viewer.pid, "VmRSS"), browser.new_page()
        send_a_million(recording)
        run = {"growth": status_mib(viewer.pid, "VmRSS") - before}
        started = time.monotonic()
        page.goto("http://localhost:4343/")
        page.locator("#flame div").nth(10).wait_for()
        run["open"] = since(started)
        run["samples"] = int(page.inner_text("#totals").split()[-2].replace(",", ""))
        page.uncheck("#follow")
        started = time.monotonic()
        page.locator("#flame div").nth(10).dispatch_event("click")
        page.locator("#unzoom").wait_for()
        run["zoom"], started = since(started), time.monotonic()
        page.fill("#function", "alloc")
        page.press("#function", "Enter")
        page.locator("body:not(.is-loading)").wait_for()
        run["filter"], run["peak"] = since(started), status_mib(viewer.pid, "VmHWM") - before
    page.close()
    return run


def main() -> None:
    enter_namespaces()
    pprof = subprocess.run(
        ["go", "tool", "-n", "pprof"], capture_output=True, text=True, check=True
    ).stdout.strip()
    with (
        tempfile.TemporaryDirectory() as work,
        tempfile.TemporaryFile() as log,
        sync_playwright() as playwright,
    ):
        workload = str(Path(__file__).with_name("reference_workload.py"))
        record = [str(PROFCOL), "record", "--duration=5s", "-o", f"{work}/a.otlp", "--", workload]
        subprocess.run(record, stderr=log, check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        files: Runs = {"profcol": [], "go tool pprof": []}
        window: Runs = {"profcol": []}
        for _ in range(3):
            ours = [str(PROFCOL), "convert", LARGE, "-o", f"{work}/out.pb.gz"], [str(PROFCOL), "view", LARGE]
            files["profcol"].append(with_file(browser, log, *ours, "/", "#flame div"))
            theirs = (
                [pprof, "-proto", f"-output={work}/out.pb.gz", LARGE],
                [pprof, "-no_browser", "-http=localhost:4343", LARGE],
            )
            files["go tool pprof"].append(with_file(browser, log, *theirs, "/ui/flamegraph", ".boxbg"))
            window["profcol"].append(with_window(browser, log, Path(work, "a.otlp").read_bytes()))
    print_table("large.cpu", files, ROWS)
    print_table("A million samples", window, WINDOW_ROWS)


if __name__ == "__main__":
    main()
