"""Matching a scenario's cells with those that a comparison's folder already holds."""

import itertools
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, brief
from fedsim.comparison.design import Cell, Design
from fedsim.comparison.expansion import Expansion
from fedsim.data.preprocessor import Preprocessor
from fedsim.scenario.document import Document, dotted, read_document
from fedsim.store.folder import PREPARATION, SCENARIO

REPLACED = "cells/replaced"
_CHANGES_SHOWN = 3


def with_stored_defaults(expansion: Expansion, path: Path) -> Expansion:
    """New cells of a comparison that began in format 1 train by its defaults, so that one table does not mix two."""
    with suppress(InputError):
        if Design.read(path).began_in_format_1:
            documents = {name: replace(own, has_format_1_defaults=True) for name, own in expansion.documents.items()}
            return replace(expansion, design=replace(expansion.design, began_in_format_1=True), documents=documents)
    return expansion


def with_stored_names(expansion: Expansion, path: Path) -> Expansion:
    """A cell's folder is named for its grid values. If those are files that have moved, it keeps the folder it has.

    Whether they are the same files is then judged by their content, like any other change.
    """
    try:
        stored = {cell.variant: cell for cell in Design.read(path).cells}
    except InputError:  # it is about to be written anew
        return expansion
    current = {cell.variant: cell for cell in expansion.design.cells}
    names = {}
    for variant, cell in current.items():
        same = [name for name, old in stored.items() if (old.arm, old.grid) == (cell.arm, cell.grid)]
        moved = [name for name, old in stored.items() if name not in current and _has_moved(old, cell)]
        if len(found := same or moved) == 1:
            names[variant] = found[0]
    taken = list(names.values())
    renamed = {variant: name for variant, name in names.items() if name != variant and taken.count(name) == 1}
    cells = [replace(cell, stored_as=renamed.get(cell.variant)) for cell in expansion.design.cells]
    pairs = zip(expansion.design.cells, cells, strict=True)
    documents = {new.folder: expansion.documents[old.folder] for old, new in pairs}
    return replace(expansion, design=replace(expansion.design, cells=cells), documents=documents)


def _has_moved(old: Cell, new: Cell) -> bool:
    before, after = dotted(old.grid), dotted(new.grid)
    return old.arm == new.arm and before.keys() == after.keys() and all(_is_like(before[k], after[k]) for k in after)


def _is_like(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_like, old, new))
    if not isinstance(old, str) or not isinstance(new, str) or not (os.path.isabs(old) or os.path.isabs(new)):
        return bool(old == new)
    if os.path.isabs(old) and os.path.isabs(new):
        return os.path.basename(old) == os.path.basename(new)
    relative, absolute = (Path(text).parts for text in sorted((old, new), key=os.path.isabs))
    tail = tuple(part for part in relative if part != "..")
    return absolute[-len(tail) :] == tail


def stored_defaults(expansion: Expansion, path: Path) -> dict[str, Preprocessor]:
    """By variant, the preprocessing of a stored cell with two labels whose positive one the scenario leaves open."""
    found = {}
    for cell in expansion.design.cells:
        if cell.variant not in found and not _states_positive(expansion.documents[cell.folder]):
            with suppress(OSError, ValueError):
                found[cell.variant] = Preprocessor.model_validate_json((path / cell.folder / PREPARATION).read_bytes())
    return {variant: stored for variant, stored in found.items() if len(stored.classes) == 2}


def keep_positive(cell: Cell, document: Document, fresh: Preprocessor, stored: dict[str, Preprocessor]) -> None:
    """Give a new cell the positive label of the stored ones, so that one table does not mix two defaults."""
    others = [stored[cell.variant]] if cell.variant in stored else stored.values()
    alike = next((other for other in others if other.classes == fresh.classes), fresh)
    if alike.positive != fresh.positive and not _states_positive(document):
        document.override("data.positive", str(alike.positive_label))


def restate_positive(document: Document, folder: Path) -> None:
    """A stored cell goes on with the positive label that `keep_positive` gave it."""
    if not _states_positive(document) and (folder / SCENARIO).is_file():
        label = dotted(read_document(folder / SCENARIO).values).get("data.positive")
        if label is not None:
            document.override("data.positive", label)


def _states_positive(document: Document) -> bool:
    return dotted(document.values).get("data.positive") is not None


def offer_to_redo(path: Path, changed: list[tuple[Cell, list[str]]]) -> InputError:
    arms = list(dict.fromkeys(brief(cell.arm) for cell, _ in changed))
    changes = list(dict.fromkeys(change for _, own in changed for change in own))
    if more := changes[_CHANGES_SHOWN:]:
        changes[_CHANGES_SHOWN:] = [f"and {len(more):,} more"]
    return InputError(
        f"{path}: the {'arms' if arms[1:] else 'arm'} {', '.join(arms)} cannot resume, because {'; '.join(changes)}. "
        f"Undo that, or add --redo to start again the runs that it affects, {len(changed):,} in all. Every other run "
        f"is kept, and the earlier results move to {path / REPLACED}."
    )


def set_aside(path: Path, cell: Cell) -> None:
    folder = path / cell.folder
    (path / REPLACED).mkdir(exist_ok=True)
    places = (path / REPLACED / f"{folder.name}-{number}" for number in itertools.count(1))
    folder.rename(next(place for place in places if not os.path.lexists(place)))
