#!/usr/bin/env python3
"""Writes each parser's first inputs below a directory, from the tests, their fixtures and the manual."""

import gzip
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

WORKSPACE = Path(__file__).resolve().parents[1]
FIXTURES = WORKSPACE / "integration/fixtures"
GO_FUNCTIONS = 24
GO_TABLE_BYTES = 3000
HEAP_WORDS = 256


def made(name: str, *command: str | Path) -> bytes:
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL, env=os.environ | {"CGO_ENABLED": "0"})
    return Path(name).read_bytes()


def literals(path: str) -> list[bytes]:
    found = re.findall(r'r#"(.*?)"#|"((?:[^"\\]|\\.)*)"', (WORKSPACE / path).read_text(), re.S)
    return [
        (raw or plain.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"')).encode()
        for raw, plain in found
    ]


def small_go_program() -> bytes:
    """Only the first functions of a real table, because a whole program would make each run slow."""
    Path("main.go").write_text("package main\nfunc main() {}\n")
    made("whole", "go", "build", "-o", "whole", "main.go")
    table = made("table", "objcopy", "-O", "binary", "-j", ".gopclntab", "whole", "table")
    *starts, functions = struct.unpack_from("<5Q", table, 32)
    entries = [list(it) for it in struct.iter_unpack("<2I", table[functions:][: 8 * GO_FUNCTIONS + 8])]
    first, last = entries[0][1], entries[-1][1]
    index = b"".join(struct.pack("<2I", address, at - first + 8 * len(entries)) for address, at in entries)
    places = [72 + GO_TABLE_BYTES * number for number in range(5)]
    header = table[:8] + struct.pack("<8Q", GO_FUNCTIONS, 0, 0x401000, *places)
    parts = [table[start : start + GO_TABLE_BYTES] for start in starts]
    Path("table").write_bytes(b"".join([header, *parts, index, table[functions + first : functions + last]]))
    module = ".quad table, table + 72\n.org 176\n.quad 0x401000\n.org 320\n.quad table"
    Path("go.s").write_text(
        f'.section .gopclntab, "a"\ntable: .incbin "table"\n.section .go.module, "aw"\n{module}\n'
    )
    return made("go", "cc", "-nostdlib", "-static", "-s", "-Wl,-n", "-o", "go", "go.s")


def field(number: int, *parts: bytes) -> bytes:
    return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)


def heap(seed: int) -> bytes:
    """What BPF has found, and then memory with pointers into itself, small numbers and V8's types."""
    chance = random.Random(seed)

    def word() -> int:
        pointer, small = 8 * chance.randrange(1, HEAP_WORDS), chance.randrange(16)
        return chance.choice(
            [pointer, pointer, pointer + 1, small, small << 32, chance.randrange(128, 140) << 32]
        )

    return struct.pack(f"<2Q2I{HEAP_WORDS}Q", word(), word(), 1, seed, *(word() for _ in range(HEAP_WORDS)))


def portable_pdb() -> bytes:
    """It leaves the assembly as `a.dll`. `scripts/test` installs the compiler."""
    dotnet = WORKSPACE / os.environ.get("CARGO_TARGET_DIR", "target") / "integration/dotnet10/lib/dotnet"
    Path("a.cs").write_text("class A {\n int F(int a) {\n return a + 1; } }\n")
    [compiler], [library] = (
        list(dotnet.glob(it)) for it in ["sdk/*/Roslyn/bincore/csc.dll", "shared/*/*/*CoreLib.dll"]
    )
    os.environ["DOTNET_SYSTEM_GLOBALIZATION_INVARIANT"] = "1"
    return made(
        "a.pdb",
        dotnet / "dotnet",
        compiler,
        "-nologo",
        "-t:library",
        "-debug:portable",
        f"-r:{library}",
        "a.cs",
    )


def seeds(profcol: Path) -> Iterator[tuple[str, bytes]]:
    for flags in [
        [],
        ["-g", "-fno-asynchronous-unwind-tables"],
        ["-fno-asynchronous-unwind-tables", "-Wa,--gsframe"],
        ["-Wa,--gsframe"],
    ]:
        yield (
            "cfi",
            made(
                "tenant", "cc", "-O2", *flags, "-Wl,-z,noseparate-code", "-o", "tenant", FIXTURES / "tenant.c"
            ),
        )
    for flag in ["-gdwarf-4", "-gdwarf-5", "-gz"]:
        build = ["cc", "-O2", "-g", flag, "-Wl,-z,noseparate-code", "-o", "named"]
        yield "dwarf", made("named", *build, FIXTURES / "tenant.c")
    record: list[str | Path] = [
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        profcol,
        "record",
        "-F",
        "99",
        "-o",
        "a.otlp",
    ]
    request = made("a.otlp", *record, "--", "./tenant", "60000", "0", "1")
    yield "otlp", request
    yield "disk_queue", b"PCQ\x01" + bytes(12) + request
    yield "otlp_json", made("a.json", profcol, "convert", "a.otlp", "-o", "a.json")
    yield "folded", made("a.folded", profcol, "convert", "a.otlp", "-o", "a.folded")
    yield "speedscope", made("a.speedscope.json", profcol, "convert", "a.otlp", "-o", "a.speedscope.json")
    yield "pprof", gzip.decompress(made("a.pb.gz", profcol, "convert", "a.otlp", "-o", "a.pb.gz"))
    yield "parquet", (WORKSPACE / "history/src/version-1.parquet").read_bytes()
    for reader in WORKSPACE.glob("runtime/src/*/fuzz.rs"):
        yield from ((reader.parent.name, heap(seed)) for seed in range(200))
    yield "portable_pdb", struct.pack("<2Q2I", 0, 0, 1, 0) + portable_pdb()
    metadata = Path("a.dll").read_bytes()
    metadata = metadata[metadata.index(b"BSJB") :]
    yield "dotnet", struct.pack("<2Q2I", 64 + metadata.index(b"<Module>"), 2, 1, 3) + bytes(64) + metadata
    yield "gopclntab", small_go_program()
    tests = {
        "config": "config/src/tests.rs",
        "ottl": "processor/ottl/src/tests.rs",
        "otlp_json": "proto/src/tests.rs",
        "folded": "proto/src/folded.rs",
        "perf_script": "proto/src/foreign/perf_script.rs",
        "cpuprofile": "proto/src/foreign/cpuprofile.rs",
        "perf_map": "runtime/src/jit/records.rs",
    }
    yield from ((parser, text) for parser, path in tests.items() for text in literals(path))
    yield from (("config", path.read_bytes()) for path in WORKSPACE.glob("deploy/examples/*.yaml"))
    load = struct.pack("<2IQ2I4Q", 0, 62, 0, 1, 1, 0x1000, 0x1000, 2, 0) + b"hot\0\x90\xc3"
    yield "perf_map", struct.pack("<6I2Q", 0x4A695444, 1, 40, 62, 0, 1, 0, 0) + load
    yield "perf_map", b"1000 20 hot\n"
    attribute = field(1, b"threadlocal.schema_version") + field(2, field(1, b"tls_v1"))
    context = field(1, field(1, attribute)) + field(2, attribute)
    yield "process_context", b"OTEL_CTX" + struct.pack("<2I2Q", 2, len(context), 1, 32) + context


def main() -> None:
    profcol, corpus = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        for number, (parser, seed) in enumerate(seeds(profcol)):
            (corpus / parser).mkdir(parents=True, exist_ok=True)
            (corpus / parser / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
