"""A run stores absolute paths. This finds what they named after the project's folder has been moved or copied."""

import filecmp
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fedsim.scenario.document import Document
from fedsim.scenario.user_code import file_digests

Digests = Mapping[str, str]
"""By path, the digest of each of the user's files."""


def split_path(value: Any) -> tuple[Path, str] | None:
    """If a resolved setting names a file or a folder: its path, and the `:Name` of any code in it."""
    if not isinstance(value, str):
        return None
    home, _, name = value.rpartition(":")
    path, suffix = (Path(home), f":{name}") if home.endswith(".py") else (Path(value), "")
    return (path, suffix) if path.is_absolute() and path.name else None


def map_paths(value: Any, rename: Callable[[Path], Any]) -> Any:
    """A copy of resolved settings, in which every path is absolute, with each path renamed."""
    if isinstance(value, dict):
        return {key: map_paths(item, rename) for key, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, rename) for item in value]
    if (named := split_path(value)) is None:
        return value
    path, suffix = named
    return value if (renamed := rename(path)) == path else f"{renamed}{suffix}"


def paired_paths(before: Any, after: Any) -> dict[Path, Path]:
    """The old and the new paths of a setting, if its two values differ in nothing else."""
    olds, news = (list(_leaves(value)) for value in (before, after))
    if len(olds) != len(news):
        return {}
    pairs = {}
    for old, new in zip(olds, news, strict=True):
        first, second = split_path(old), split_path(new)
        if first and second and first[1] == second[1]:
            pairs[first[0]] = second[0]
        elif old != new:
            return {}
    return pairs


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value if isinstance(value, list) else chain(*value.items()):
            yield from _leaves(item)
    else:
        yield value


def followed(path: str, moves: Mapping[Path, Path]) -> str:
    """Where a file is after these moves of files and folders."""
    own = Path(path)
    home = next((each for each in (own, *own.parents) if each in moves), None)
    return path if home is None else str(moves[home] / own.relative_to(home))


def moved_folders(old: Path, new: Path) -> tuple[Path, Path]:
    """The outermost folders whose move would take the one path to the other."""
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    return old, new


def changed_files(stored: Digests, present: Digests, moves: Mapping[Path, Path]) -> list[str]:
    """Those that have been edited, added or removed. A file that no setting names, as an imported one, goes by name."""
    expected = {followed(path, moves): digest for path, digest in stored.items()}
    edited = [path for path in expected.keys() & present.keys() if expected[path] != present[path]]
    gone, new = (
        {(Path(path).name, own[path]): path for path in own.keys() - other.keys()}
        for own, other in ((expected, present), (present, expected))
    )
    unmatched = {name: path for (name, digest), path in gone.items() if (name, digest) not in new}
    unmatched |= {name: path for (name, digest), path in new.items() if (name, digest) not in gone}
    return sorted({*edited, *unmatched.values()})


def is_copy(old: Path, new: Path) -> bool:
    """For what has no digest. Once the old one has gone, only the name is left to go by."""
    if not old.exists():
        return old.name == new.name
    if not (old.is_dir() and new.is_dir()):
        return new.is_file() and filecmp.cmp(old, new, shallow=False)
    names = {path.name for folder in (old, new) for path in folder.iterdir() if not path.name.startswith(".")}
    return all((old / name).exists() and is_copy(old / name, new / name) for name in names)


def relocated(document: Document, folder: Path, code: Digests) -> Document:
    """A run's stored scenario, with each path that no longer holds replaced by one near the run's `folder`."""

    def block(values: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {name: setting(f"{prefix}{name}", value) for name, value in values.items()}

    def setting(key: str, value: Any) -> Any:
        if document.is_overridden(key):
            return value
        return block(value, f"{key}.") if isinstance(value, dict) else map_paths(value, find)

    find = partial(_find, folder=folder, code=code)
    return replace(document, values=block(document.values, ""))


def _find(path: Path, folder: Path, code: Digests) -> Path:
    """Among several copies of a file of code, one that is still as the run had it."""
    candidates = (
        candidate for candidate in _candidates(path, folder) if os.path.exists(candidate) or glob.glob(str(candidate))
    )
    if path.suffix != ".py" or str(path) not in code:
        return next(candidates, path)
    copies, trained = [candidate for candidate in candidates if candidate.is_file()], set(code.values())
    return min(copies, key=lambda copy: not trained.issuperset(file_digests(copy).values()), default=path)


def _candidates(path: Path, folder: Path) -> Iterator[Path]:
    """The path itself, and then ever shorter ends of it below the folders that hold the run and the working one."""
    yield path
    roots = dict.fromkeys([*folder.resolve().parents[:-1], Path.cwd()])
    for start in range(1, len(path.parts)):
        for root in roots:
            yield root.joinpath(*path.parts[start:])
