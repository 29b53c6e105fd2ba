"""Timing tools against each other: each in a fresh process, and in turns, so that a slow spell falls on all of them."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

Seconds = dict[str, float]
"""By the name of a row."""


def _folder_of(tool: str) -> str:
    """Where the Makefile installs a peer. Only that peer's process sees it, because it has libraries of its own."""
    return str(Path(__file__).resolve().parent.parent / ".peers" / f"for-{tool}")


def is_installed(peer: str) -> bool:
    return PathFinder.find_spec(peer, [_folder_of(peer), *sys.path]) is not None


def run_afresh(tool: str, arguments: Sequence[object], rounds: int, launcher: Sequence[str] = ()) -> dict[str, Any]:
    """Run a Python script, and return the last line of JSON that it printed."""
    path = os.pathsep.join(filter(None, [_folder_of(tool), os.environ.get("PYTHONPATH")]))
    command = [*launcher, sys.executable, *map(str, arguments)]
    environment = os.environ | {"ROUNDS": str(rounds), "PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tool} failed in `{' '.join(command)}`:\n{done.stderr[-2000:]}")
    return dict(json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1]))


def medians_in_turns(turns: Sequence[tuple[str, Callable[[], Seconds]]], repeats: int) -> Mapping[str, Seconds]:
    """By row, then by tool. A turn is a tool's name, and a function that times it on some rows."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        for tool, measure in turns:
            for row, seconds in measure().items():
                times[row][tool].append(seconds)
    return {row: {tool: statistics.median(own) for tool, own in tools.items()} for row, tools in times.items()}
