"""The files that fedsim itself has written, which are never data."""

import json
import os
from contextlib import suppress
from pathlib import Path

OF_A_RUN = frozenset(
    {"scenario.yaml", "rounds.jsonl", "clients.csv", "curves.csv", "summary.json", "details.json", "preparation.json"}
    | {"model.safetensors", "report.html", "figures", "checkpoint"}
)
OF_A_COMPARISON = frozenset(
    {"scenario.yaml", "compare.json", "compare.csv", "table.csv", "table.md", "table.tex", "sites.csv"}
    | {"report.html", "figures", "cells"}
)
RUNS = "runs"


def written_in(folder: Path) -> frozenset[str]:
    """The names in this folder that a run or a comparison has written. Any others there are the user's."""
    if _holds(folder, "compare.json", "scenario.yaml") or _holds(folder, "cells/lock"):
        return OF_A_COMPARISON
    marks = [("checkpoint/state.sqlite",), ("checkpoint/lock",), ("scenario.yaml", "preparation.json", "rounds.jsonl")]
    if not any(_holds(folder, *names) for names in marks):
        return frozenset()
    names = OF_A_RUN | ({"sites"} if _holds(folder, "checkpoint/kits") else set())
    with suppress(OSError, ValueError, LookupError, TypeError):
        names |= set(json.loads((folder / "details.json").read_bytes())["outputs"])
    return names


def is_all_written(folder: Path) -> bool:
    """Whether it is a kit, or a folder that fedsim has made for a run."""
    return _holds(folder, "kit.json", "scenario.yaml") or (folder.parent.name == RUNS and bool(written_in(folder)))


def _holds(folder: Path, *names: str) -> bool:
    return all(os.path.exists(folder / name) for name in names)
