#!/usr/bin/env python3
"""Java and Node.js programs from a cold start, beside their own profilers in the same run. Needs root.

A sample counts for its innermost Java or JavaScript function. The difference is the largest among the ten
functions that are hottest in either profiler.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import profilers
import services
from processes import PROFCOL, enter_namespaces

Shares = Counter[str]
LOAD = f"until curl -so /dev/null {services.LOAD[-1]}; do sleep 0.2; done; {' '.join(services.LOAD)} -d20s"
SERVE = ["sh", "-c", f'"$@" & {LOAD}; kill $!; wait', "sh"]
# V8's profiler goes by wall time, and would count that in which the load preempts the service.
APART = ["taskset", "-c", "1", *SERVE, "taskset", "-c", "0"]
CPU_PROF = ["--cpu-prof", "--cpu-prof-name=theirs"]


def beside_async_profiler() -> str:
    return (
        f"-agentpath:{services.async_profiler()}=start,event=cpu,interval=3ms,dot,ann,collapsed,file=theirs"
    )


def tsc(_: Path) -> list[str]:
    """It checks Express and all that Express imports."""
    library, sources = (
        services.LIBRARIES / "node_modules" / it for it in ["typescript/lib", "express/index.js"]
    )
    flags = [
        "--noEmit",
        "--allowJs",
        "--checkJs",
        "--maxNodeModuleJsDepth",
        "20",
        "--target",
        "esnext",
        str(sources),
    ]
    return ["sh", "-c", '"$@"; true', "sh", services.NODE, *CPU_PROF, str(library / "tsc.js"), *flags]


def of_async_profiler(text: str) -> Shares:
    shares: Shares = Counter()
    for stack, count in (line.rsplit(" ", 1) for line in text.splitlines()):
        for method in re.findall(r"([^;]+)_\[[ij01]\]", stack)[-1:]:
            shares[re.sub(r"(\$\$Lambda)\$\d+|[./]0x[0-9a-f]+", r"\1", method)] += int(count)
    return shares


def of_cpu_prof(text: str) -> Shares:
    profile = json.loads(text)
    nodes = {node["id"]: node for node in profile["nodes"]}
    parents = {child: node["id"] for node in profile["nodes"] for child in node.get("children", [])}
    shares: Shares = Counter()
    for node in profile["samples"]:
        while node and not nodes[node]["callFrame"]["url"]:
            node = parents.get(node)
        if node:
            shares[nodes[node]["callFrame"]["functionName"] or "(anonymous)"] += 1
    return shares


def is_function(kind: str, name: str) -> bool:
    """Stubs are not."""
    return "." in name if kind == "jvm" else kind == "v8js" and (name[0] != "(" or name == "(anonymous)")


def innermost(sample: profilers.Sample) -> str | None:
    # V8's profiler gives the collector's samples no stack, and has stopped when it writes its file.
    if any("Heap::CollectGarbage" in name or name == "disableCPUProfiler" for name in sample.names):
        return None
    frames = zip(sample.frame_types, sample.names, strict=True)
    return next((name for kind, name in frames if is_function(kind, name)), None)


def largest_difference(ours: Shares, theirs: Shares) -> str:
    hottest = [name for shares in [ours, theirs] for name, _ in shares.most_common(10)]
    points, name = max(
        (100 * abs(ours[it] / ours.total() - theirs[it] / theirs.total()), it) for it in hottest
    )
    return f"{points:.1f}, in `{name}`"


PROGRAMS: dict[str, tuple[str, Callable[[Path], list[str]], Callable[[str], Shares]]] = {
    "Spring Boot": (
        "jvm",
        lambda _: [*SERVE, *services.spring_boot(beside_async_profiler())],
        of_async_profiler,
    ),
    "javac": (
        "jvm",
        lambda work: services.javac(work, "java.xml", "-J" + beside_async_profiler()),
        of_async_profiler,
    ),
    "Express": ("v8js", lambda _: [*APART, *services.express(*CPU_PROF)], of_cpu_prof),
    "tsc": ("v8js", tsc, of_cpu_prof),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    options = parser.parse_args()
    enter_namespaces()
    print(
        "| Program | Samples | Complete | Named frames | Largest difference (points) |\n" + "|---" * 5 + "|"
    )
    for name in options.programs:
        kind, command, read_theirs = PROGRAMS[name]
        with tempfile.TemporaryDirectory() as directory:
            record = [str(PROFCOL), "record", "-F", "499", "-o", "ours.json", "--", *command(Path(directory))]
            subprocess.run(record, cwd=directory, capture_output=True, check=True)
            samples = list(profilers.samples_of(json.loads(Path(directory, "ours.json").read_text())))
            theirs = read_theirs(Path(directory, "theirs").read_text())
        pid = Counter(it.pid for it in samples if kind in it.frame_types).most_common(1)[0][0]
        samples = [sample for sample in samples if sample.pid == pid]
        complete = sum("abort-marker" not in sample.frame_types for sample in samples) / len(samples)
        names = [name for sample in samples for name in sample.names]
        named = sum(bool(name) and not name.startswith("[unknown") for name in names) / len(names)
        difference = largest_difference(Counter(filter(None, map(innermost, samples))), theirs)
        print(f"| {name} | {len(samples):,} | {complete:.2%} | {named:.1%} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
