"""Reads profiles.json, and prints CPU by span name and the stacks of the costliest trace."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

FRAMES_SHOWN = 4


def frames(tables: dict[str, Any], stack: int) -> list[str]:
    names = []
    for index in tables["stackTable"][stack].get("locationIndices", []):
        location = tables["locationTable"][index]
        functions = [tables["functionTable"][line["functionIndex"]] for line in location.get("lines", [])]
        file = tables["mappingTable"][location.get("mappingIndex", 0)].get("filenameStrindex", 0)
        names += [tables["stringTable"][name] for name in [f["nameStrindex"] for f in functions] or [file]]
    return list(dict.fromkeys(names))


by_span: Counter[str] = Counter()
by_trace: defaultdict[str, Counter[str]] = defaultdict(Counter)
for line in Path("profiles.json").read_text().splitlines():
    request = json.loads(line)
    tables = request["dictionary"]
    for profile in (
        p for owner in request["resourceProfiles"] for s in owner["scopeProfiles"] for p in s["profiles"]
    ):
        for sample in profile["samples"]:
            entries = [tables["attributeTable"][index] for index in sample["attributeIndices"]]
            names = {tables["stringTable"][e["keyStrindex"]]: e["value"].get("stringValue") for e in entries}
            milliseconds = len(sample["timestampsUnixNano"]) * int(profile["period"]) // 1_000_000
            if "span.root.name" in names:
                span = " > ".join(dict.fromkeys([names["span.root.name"], names["span.name"]]))
                by_span[span] += milliseconds
                stack = " < ".join(frames(tables, sample["stackIndex"])[:FRAMES_SHOWN])
                by_trace[tables["linkTable"][sample["linkIndex"]]["traceId"]][
                    f"[{names['span.name']}] {stack}"
                ] += milliseconds

trace_id = max(by_trace, key=lambda trace: by_trace[trace].total())
for title, weights in [
    ("CPU by span", by_span),
    (f"Stacks of trace {trace_id}, innermost first", by_trace[trace_id]),
]:
    print(f"\n{title}")
    for name, milliseconds in weights.most_common(8):
        print(f"{milliseconds:6} ms  {name}")
