#!/usr/bin/env python3
"""Takes the README's picture of `profcol demo`. Needs root."""

import shutil
import signal
import sys
import tempfile
import time

from playwright.sync_api import sync_playwright
from processes import PROFCOL, WORKSPACE, await_port, enter_namespaces, running
from profilers import WORKLOAD

SOURCE = str(WORKSPACE / "integration/fixtures/chain/threads.rs")
BUILDS = """while :; do
    timeout 4 sh -c "while rustc --edition 2024 -O --emit obj -o $1/o $0; do :; done"; sleep 5
done"""


def main() -> None:
    enter_namespaces()
    with tempfile.TemporaryDirectory() as work, running([str(PROFCOL), "demo"], sys.stderr.buffer):
        await_port(4343)
        service = ["env", "OTEL_SERVICE_NAME=checkout", WORKLOAD]
        builds = ["env", "OTEL_SERVICE_NAME=builder", "sh", "-c", BUILDS, SOURCE, work]
        with (
            running(service, sys.stderr.buffer, signal.SIGKILL),
            running(builds, sys.stderr.buffer, signal.SIGKILL),
        ):
            time.sleep(30)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1400, "height": 820})
            page.goto("http://localhost:4343/")
            page.locator("#flame div").nth(10).wait_for()
            page.screenshot(path=WORKSPACE / "docs/viewer.png")


if __name__ == "__main__":
    main()
