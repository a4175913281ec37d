"""A Java and a Node.js service, and their load. `scripts/test` installs their libraries."""

import os
import re
import signal
import subprocess
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from processes import TARGET, await_port, running

SOURCES = Path(__file__).with_name("services")
LIBRARIES = TARGET / "integration/services"
JDK = TARGET / "integration/jdk25/lib/jvm"
NODE = os.environ.get("NODE", str(TARGET / "integration/node26/bin/node"))
PORT = 8080
LOAD = ["wrk", "--threads=1", "--connections=4", f"http://127.0.0.1:{PORT}/orders/7"]


def spring_boot(*flags: str) -> list[str]:
    """With the OpenTelemetry agent, whose spans are made and not sent."""
    jars, classes = f"{LIBRARIES}/lib/*", LIBRARIES / "classes"
    subprocess.run([JDK / "bin/javac", "-d", classes, "-cp", jars, SOURCES / "java/Shop.java"], check=True)
    return [
        str(JDK / "bin/java"),
        *flags,
        f"-javaagent:{LIBRARIES}/tools/opentelemetry-javaagent.jar",
        *(f"-Dotel.{kind}.exporter=none" for kind in ["traces", "metrics", "logs"]),
        *["-cp", f"{classes}:{jars}", "shop.Shop", "--server.address=127.0.0.1"],
    ]


def javac(directory: Path, module: str, *flags: str) -> list[str]:
    """It compiles a module of the JDK, whose sources are unpacked into the directory that it is to run in."""
    with zipfile.ZipFile(JDK / "lib/src.zip") as sources:
        names = [
            name for name in sources.namelist() if re.fullmatch(re.escape(module) + r"/.+/.+\.java", name)
        ]
        sources.extractall(directory, names)
    return [
        str(JDK / "bin/javac"),
        *flags,
        "-nowarn",
        "-d",
        "classes",
        "--patch-module",
        f"{module}={module}",
        *names,
    ]


def express(*flags: str) -> list[str]:
    return ["env", f"NODE_PATH={LIBRARIES}/node_modules", NODE, *flags, str(SOURCES / "node/shop.js")]


def async_profiler() -> str:
    with zipfile.ZipFile(LIBRARIES / "tools/async-profiler.jar") as jar:
        return jar.extract("linux-x64/libasyncProfiler.so", LIBRARIES)


@contextmanager
def under_load(command: list[str], log: IO[bytes]) -> Iterator[int]:
    """Gives the service's PID."""
    with running(command, log, signal.SIGTERM) as service:
        await_port(PORT)
        with running([*LOAD, "--duration=1h"], log):
            yield service.pid
