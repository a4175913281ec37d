"""Checks recorded stacks against the instructions of their files, with nothing of profcol's unwinder.

A return address has to follow a call. A direct call has to lead to the function of the next frame, or to
one that jumps there. Functions are those of `.eh_frame`. In code that it leaves out, a gap counts as one.
"""

import bisect
import hashlib
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import capstone  # type: ignore[import-untyped]
from processes import PROFCOL, TARGET

Verdicts = Counter[str]
Frame = tuple[str, int]
MAX_TAIL_CALLS = 4
LONGEST_CALL = 9
DECODER = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


class File:
    def __init__(self, path: str) -> None:
        self.path = path
        entries = re.findall(
            r"pc=([0-9a-f]+)\.\.([0-9a-f]+)", output("readelf", "-wN", "--debug-dump=frames", path)
        )
        self.bounds = sorted({0, 1 << 64} | {int(bound, 16) for entry in entries for bound in entry})
        loads = re.findall(r"LOAD +(\S+) (\S+) \S+ (\S+)", output("readelf", "-lW", path))
        self.segments = [[int(number, 16) for number in load] for load in loads]

    def function(self, address: int) -> tuple[int, int]:
        after = bisect.bisect(self.bounds, address)
        return self.bounds[after - 1], self.bounds[after]

    def code(self, start: int, end: int) -> bytes:
        with open(self.path, "rb") as file:
            for offset, address, size in self.segments:
                if address <= start < address + size:
                    file.seek(offset + start - address)
                    return file.read(min(end, address + size) - start)
        return b""

    def calls_before(self, address: int) -> list[str]:
        """Gives their operands. Bytes that are read backwards can have several meanings."""
        code = self.code(address - LONGEST_CALL, address)
        found = (list(DECODER.disasm_lite(code[-size:], address - size)) for size in [5, 6, 2, 3, 4, 7, 8])
        calls = (it[0] for it in found if len(it) == 1 and it[0][0] + it[0][1] == address)
        return [operand for _, _, name, operand in calls if name.split()[-1] == "call"]

    def may_reach(self, start: int, wanted: Frame, jumps: int = MAX_TAIL_CALLS) -> bool:
        first, end = self.function(start)
        if wanted[0] == self.path and first <= wanted[1] < end:
            return True
        # A PLT can be without an entry.
        targets = jumps_in(self, start, start + 10) | jumps_in(self, first, end) if jumps else set()
        return None in targets or any(
            it is not None and self.may_reach(it, wanted, jumps - 1) for it in targets
        )


@cache
def jumps_in(file: File, start: int, end: int) -> set[int | None]:
    """The targets outside a function. An indirect jump, as in a PLT, has none."""
    jumps = (
        it
        for _, _, name, it in DECODER.disasm_lite(file.code(start, end), start)
        if name.split()[-1][0] == "j"
    )
    targets = (int(it, 16) if it.startswith("0x") else None for it in jumps)
    return {it for it in targets if it is None or not start <= it < end}


@cache
def opened(path: str) -> File:
    return File(path)


@cache
def installed() -> dict[str, list[Path]]:
    paths: dict[str, list[Path]] = {}
    for root in [
        "/usr/bin",
        "/usr/sbin",
        "/usr/lib",
        "/usr/libexec",
        str(TARGET),
        output("rustc", "--print", "sysroot").strip(),
    ]:
        for directory, _, names in os.walk(root):
            for name in names:
                paths.setdefault(name, []).append(Path(directory, name))
    return paths


def htlhash(path: Path) -> str:
    with path.open("rb") as file:
        head, size = file.read(4096), path.stat().st_size
        file.seek(max(size - 4096, 0))
        return hashlib.sha256(head + file.read() + size.to_bytes(8)).hexdigest()[:32]


@cache
def find(name: str, ids: tuple[str, ...], directory: Path) -> str | None:
    """A recording has only the name of a file, and hashes of it."""
    paths = [directory / name, *installed().get(name, [])]
    return next((str(path) for path in paths if path.is_file() and htlhash(path) in ids), None)


def complete_stacks(request: Any, directory: Path) -> Iterator[list[Frame | None]]:
    """Innermost first. What has no file is `None`."""
    tables = request["dictionary"]
    strings = tables["stringTable"]

    def values(entry: Any) -> tuple[str, ...]:
        return tuple(
            tables["attributeTable"][it]["value"].get("stringValue")
            for it in entry.get("attributeIndices", [])
        )

    def name(location: Any) -> str:
        function = tables["functionTable"][location.get("lines", [{}])[0].get("functionIndex", 0)]
        return str(strings[function.get("nameStrindex", 0)])

    def frames(location: Any) -> list[Frame | None]:
        mapping, kinds = tables["mappingTable"][location.get("mappingIndex", 0)], set(values(location))
        if kinds & {"native", "go"}:
            path = find(strings[mapping.get("filenameStrindex", 0)], values(mapping), directory)
            return [(path, int(location.get("address", 0))) if path else None]
        is_in_evaluator = kinds & {"cpython", "ruby", "php", "perl"} and name(location) != "(compiled code)"
        return [] if "kernel" in kinds or is_in_evaluator else [None]

    locations = [frames(it) for it in tables["locationTable"]]
    for resource in request["resourceProfiles"]:
        for profile in (it for scope in resource["scopeProfiles"] for it in scope["profiles"]):
            for sample in profile["samples"]:
                stack = tables["stackTable"][sample.get("stackIndex", 0)].get("locationIndices", [])
                if stack and not name(tables["locationTable"][stack[-1]]).startswith("[incomplete"):
                    native = [frame for index in stack for frame in locations[index]]
                    yield from [native] * len(sample.get("timestampsUnixNano", [0]))


@cache
def verdict(callee: Frame | None, caller: Frame) -> str:
    file = opened(caller[0])
    operands = file.calls_before(caller[1] + 1)
    direct = [int(it, 16) for it in operands if it.startswith("0x")]
    if (
        callee
        and callee[0] == caller[0]
        and any(file.function(it)[0] == it == file.function(callee[1])[0] for it in direct)
    ):
        return "calls the next frame's function"
    # `clone` has several entries, one after the other.
    if (
        callee
        and callee[0] == caller[0]
        and any(0 <= callee[1] - file.function(it)[1] < 32 for it in direct)
        and "libc.so" in caller[0]
    ):
        return "calls the next frame's function"
    if callee and any(file.may_reach(it, callee) for it in direct):
        return "calls code that has no entry or that jumps on"
    return (
        "follows a call whose target is not known"
        if len(operands) > (len(direct) if callee else 0)
        else "wrong"
    )


def check(recording: Path, samples: int) -> Verdicts:
    output(str(PROFCOL), "convert", str(recording), "-o", str(text := recording.with_suffix(".json")))
    stacks = [
        it
        for line in text.read_text().splitlines()
        for it in complete_stacks(json.loads(line), recording.parent)
    ]
    chosen = random.Random(1).sample(stacks, min(samples, len(stacks)))
    verdicts = Counter({"samples": len(chosen)})
    wrong: Counter[tuple[Frame | None, Frame]] = Counter()
    # No call leaves the return address of a root such as `runtime.goexit`, or a fiber's.
    for callee, caller in (pair for stack in chosen for pair in pairwise(stack[:-1])):
        if caller:
            verdicts[verdict(callee, caller)] += 1
            wrong[callee, caller] += verdict(callee, caller) == "wrong"
    if len(verdicts) == 1:
        raise SystemExit(f"no frame of {recording} could be checked")
    for (callee, caller), count in (+wrong).items():
        print(f"{count} times, {caller[0]}+{caller[1]:#x} does not call {callee}", file=sys.stderr)
    return verdicts
