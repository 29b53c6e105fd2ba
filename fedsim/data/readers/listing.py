"""What a folder or a pattern holds, with its notes, system files and fedsim's own outputs set aside."""

import glob
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.data.readers.content import read_utf8, suffix_of
from fedsim.data.readers.leaf import USER_DATA
from fedsim.data.sheet import Reading
from fedsim.data.spelling import first_few, is_number, name_key

logger = logging.getLogger("fedsim")

_SYSTEM = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|@eaDir|Thumbs\.db|Icon\r", re.IGNORECASE | re.DOTALL)
_NOTE_SUFFIX = re.compile(
    r"\.(md|rst|names|info|pdf|docx?|odt|rtf|pptx?|html?|tex|bib|cff|svg|log|url|lnk|md5|sha\d+"  # documents
    r"|ya?ml|toml|ini|cfg|lock|py|pyc|ipynb|r|rmd|do|sas|sps|sh|bat)"  # settings and code
)
_NOTE_NAME = re.compile(
    r"(read[-_ ]?me|licen[cs]e|copying|notice|citation|authors|changelog|notes?|classes|class[-_ ]?names|index"
    r"|requirements|codebook|makefile|dockerfile|(md5|sha\d+|check)sums?)([-_ ][^.]*)?(\.txt)?"
    r"|(dataset-metadata|datapackage|croissant)\.json",
    re.IGNORECASE,
)
_LARGEST_NOTE = 2**18
_NAMES_SHOWN = 20


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    """The files that may be data. A stored Hugging Face data set counts as one file."""
    aside: list[Path] = field(default_factory=list)
    empty: list[Path] = field(default_factory=list)
    """The empty folders."""


def list_folder(folder: Path, reading: Reading) -> Listing:
    """List a folder at any depth, following links."""
    listing = Listing()

    def visit(here: Path, above: frozenset[Path]) -> None:
        try:
            entries = sorted(here.iterdir())
        except OSError as error:
            raise InputError(f"{here}: cannot be read: {error.strerror}. Check its permissions.") from None
        written, above = written_in(here), above | {here.resolve()}
        if all(_SYSTEM.fullmatch(path.name) for path in entries) and RUNS not in (here.name, here.parent.name):
            listing.empty.append(here)
        for path in entries:
            if path.name in written or _is_no_data(path, reading):
                listing.aside.append(path)
            elif not path.is_dir() or is_stored_set(path):
                listing.files.append(path)
            elif path.resolve() not in above:
                visit(path, above)

    visit(folder, frozenset())
    return _without_notes(listing, reading)


def list_pattern(pattern: Path, reading: Reading) -> Listing:
    """List what a pattern matches. The `files` of the result may be folders."""
    listing, base, outputs_in = Listing(), base_of(pattern), cache(written_in)
    for path in matches(pattern):
        steps = [path, *path.parents][: len(path.relative_to(base).parts)]
        is_written = any(step.name in outputs_in(step.parent) or is_all_written(step) for step in steps)
        is_aside = is_written or _is_no_data(path, reading) or _holds_only_notes(path, reading)
        (listing.aside if is_aside else listing.files).append(path)
    return _without_notes(listing, reading)


def _holds_only_notes(path: Path, reading: Reading) -> bool:
    if not path.is_dir() or is_stored_set(path):
        return False
    inside = list_folder(path, reading)
    return bool(inside.aside) and not (inside.files or inside.empty)


def matches(path: Path) -> list[Path]:
    """What a path or a pattern stands for."""
    if os.path.exists(path):
        return [path]
    folder = base_of(path)
    return sorted(folder / name for name in glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True))


def base_of(pattern: Path) -> Path:
    """Only the part that does not exist is a pattern."""
    return next(parent for parent in pattern.parents if os.path.isdir(parent))


def is_stored_set(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("dataset_dict.json", "dataset_info.json"))


def _is_no_data(path: Path, reading: Reading) -> bool:
    if _SYSTEM.fullmatch(path.name):
        return True
    if path.is_dir():
        return is_all_written(path) or os.path.exists(path / "pyvenv.cfg")
    if suffix_of(path) in reading.files:
        return False
    if _NOTE_NAME.fullmatch(path.name):
        first_line = (_short_text(path, reading) or "").partition("\n")[0]
        return suffix_of(path) != ".txt" or not _is_header(first_line, reading)
    return bool(_NOTE_SUFFIX.fullmatch(suffix_of(path)))


def _without_notes(listing: Listing, reading: Reading) -> Listing:
    """Tables share two suffixes with notes and settings, so the content must tell. With no other file, it is data."""
    notes = {path for path in listing.files if suffix_of(path) not in reading.files and _reads_as_note(path, reading)}
    if len(notes) == len(listing.files):
        return listing
    return Listing([path for path in listing.files if path not in notes], [*listing.aside, *notes], listing.empty)


def _reads_as_note(path: Path, reading: Reading) -> bool:
    if suffix_of(path) == ".txt":
        return _is_prose(path, reading)
    if suffix_of(path) != ".json" or (text := _short_text(path, reading)) is None:
        return False
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        return False
    if not isinstance(settings, dict) or {*reading.wanted, name_key(USER_DATA)}.intersection(map(name_key, settings)):
        return False
    return not any(
        isinstance(value, list) and value and isinstance(value[0], list | dict) for value in settings.values()
    )


def _is_prose(path: Path, reading: Reading) -> bool:
    if (text := _short_text(path, reading)) is None:
        return False
    lines = [line for line in text.splitlines() if line.strip()]
    if any(_is_header(line, reading) for line in lines):
        return False
    for separator in "\t;,|":
        widths = Counter(line.count(separator) for line in lines if separator in line)
        if max(widths.values(), default=0) > max(0.8 * len(lines), 2):
            return False
    words = text.split()
    return 2 * sum(map(is_number, words)) < len(words)


def _is_header(line: str, reading: Reading) -> bool:
    cells = re.split(r"[\t;,|]", line)
    return len(cells) > 1 and any(name_key(cell.strip('" \r')) in reading.wanted for cell in cells)


def _short_text(path: Path, reading: Reading) -> str | None:
    """None for a file that no note is like. Its reader says what is wrong with it."""
    try:
        return read_utf8(path, reading.encoding).decode() if path.stat().st_size <= _LARGEST_NOTE else None
    except (OSError, InputError):
        return None


def mention(folder: Path, aside: Sequence[Path]) -> None:
    if aside:
        logger.info("%s: not read as data: %s.", folder, some_names(folder, aside))


def some_names(folder: Path, paths: Sequence[Path], most: int = _NAMES_SHOWN) -> str:
    return first_few([path.relative_to(folder).as_posix() for path in sorted(paths)[:most]], most, len(paths))


OF_A_RUN = frozenset(
    {"scenario.yaml", "rounds.jsonl", "clients.csv", "curves.csv", "summary.json", "details.json", "preparation.json"}
    | {"unseen.csv", "model.safetensors", "report.html", "figures", "checkpoint"}
    | {"intervals.csv", "calibration.csv", "subgroups.csv", "joining.csv"}
)
OF_A_COMPARISON = frozenset(
    {"scenario.yaml", "compare.json", "compare.csv", "table.csv", "table.md", "table.tex", "sites.csv"}
    | {"folds.csv", "search.csv", "report.html", "figures", "cells"}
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
