"""Numbers and names as a reader sees them."""

import os
import re
import shlex
import subprocess
from pathlib import Path

MISSING = "n/a"


def is_lower_better(metric: str) -> bool:
    from fedsim import tasks  # here, so that charts can be drawn without loading torch

    return tasks.is_lower_better(metric)


def is_count(value: float | None) -> bool:
    """Metrics are stored as floats. A share may be just 0 or 1, so only larger whole ones pass for counts."""
    return value is not None and 1 < value < 2**53 and value % 1 == 0


def number(value: float | None, sign: str = "", size: float | None = None) -> str:
    """`size` gives the digits of a value of that size, so that numbers which stand together have the same."""
    if value is None:
        return MISSING
    size = abs(value) if size is None else size
    if isinstance(value, int):
        return f"{value:{sign},}"
    if size and not 1e-4 <= size < 1e7:
        return f"{value:{sign}.2e}"
    return f"{value:{sign}z,.{4 if size < 10 else 2 if size < 1000 else 0}f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_in_bytes(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min((len(f"{count:.0f}") - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def one_line(text: object, length: int = 200) -> str:
    """A user's text without the control characters that a terminal, XML or TeX would act on."""
    plain = "".join(character if character.isprintable() else " " for character in str(text))
    return plain if len(plain) <= length else f"{plain[: length - 1]}…"


def positive_label(label: object) -> str:
    return f"The positive label is {one_line(repr(label))}."


def slug(text: str) -> str:
    """Text as part of a file name on any system. Different texts may give the same one."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")


def command(*words: str | Path) -> str:
    """A line to paste into this system's shell."""
    texts = ["fedsim", *map(str, words)]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)
