"""The JSON files of LEAF (Caldas et al. 2018), with `users`, `num_samples` and `user_data`. Each user is a site."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.common.errors import InputError
from fedsim.data.mapping import Array
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.readers.content import read_start, read_utf8, suffix_of
from fedsim.data.readers.records import column_of, refuse_half_characters
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet, Source, make_sheet
from fedsim.data.spool import spooling

USER_DATA, TEXT = "user_data", "text"
_KEY = re.compile(rb'"(users|num_samples|user_data)"\s*:\s*[\[{]')
_BYTES_EXAMINED = 2**16
_FEMNIST_SIDE = 28
_TWEET_FIELDS = 5
"""Sent140 has an id, a date, a query, the user and the text."""
_PASSAGE = 400
"""Characters in a row of running text, so that a user has several rows to split."""
Users = dict[str, tuple[Any, list[Any]]]
"""Each user's `x` and `y`, by name."""


def is_leaf(path: Path) -> bool:
    """Whether a file is one object with LEAF's keys. In JSON Lines another object would begin a line."""
    if suffix_of(path) != ".json" or not path.is_file():
        return False
    start = read_start(path, _BYTES_EXAMINED).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return start.startswith(b"{") and _KEY.search(start) is not None and not re.search(rb"\}\s*[\r\n]\s*\{", start)


def read_leaf(path: Path, reading: Reading) -> Source:
    users = _read_users(path, reading)
    if any(isinstance(x, np.ndarray) for x, _ in users.values()):
        sheets = _of_vectors(path, users, reading)
    else:
        sheets = _of_texts(path, users, reading)
    return Source([replace(sheet, shares_site=True) for sheet in sheets])  # a user may be in several files


def _read_users(path: Path, reading: Reading) -> Users:
    """Read the users that have rows."""
    try:
        content = json.loads(read_utf8(path, reading.encoding), object_hook=_with_array)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Save it again.") from None
    if not isinstance(data := content.get(USER_DATA), dict):
        raise InputError(f'{path}: it has no object "{USER_DATA}". Write it as {{"name": {{"x": [], "y": []}}}}.')
    names, counts = content.get("users", list(data)), content.get("num_samples")
    if not isinstance(names, list) or sorted(map(str, names)) != sorted(data):
        raise InputError(f'{path}: "users" does not list each name in "{USER_DATA}" once. Make the two agree.')
    if counts is not None and not (isinstance(counts, list) and len(counts) == len(names)):
        raise InputError(f'{path}: "num_samples" does not have a number for each of the "users". Make the two agree.')
    users: Users = {}
    for number, name in enumerate(map(str, names)):
        x, y = (data[name].get(key) if isinstance(data[name], dict) else None for key in "xy")
        if not (isinstance(x, list | np.ndarray) and isinstance(y, list)):
            raise InputError(
                f'{_origin(path, name)}: it lacks the list "x" or "y". Give both, with an item for each row.'
            )
        if len(x) != len(y) or (counts and counts[number] != len(y)):
            stated = f', and "num_samples" says {counts[number]!r}' if counts else ""
            raise InputError(
                f'{_origin(path, name)}: "x" has {len(x)} rows, "y" has {len(y)}{stated}. Make them agree.'
            )
        if y:
            users[name] = x, y
    if not users:
        raise InputError(f"{path}: it holds no rows of data. Save it again with its rows.")
    return users


def _with_array(value: dict[str, Any]) -> dict[str, Any]:
    """Done for each user as the file is parsed, because a number in a list takes eight times the memory."""
    if isinstance(x := value.get("x"), list) and x and not _text_of(x[0]):
        with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
            value["x"] = np.array(x, np.float32)
    return value


def _origin(path: Path, user: str) -> str:
    return f"{path}, user {user!r}"


def _of_vectors(path: Path, users: Users, reading: Reading) -> Iterator[Sheet]:
    shape = next(x.shape[1:] for x, _ in users.values() if isinstance(x, np.ndarray))
    with spooling(path) as spool:
        for name, (x, _) in users.items():
            if not isinstance(x, np.ndarray) or x.shape[1:] != shape or not x.size:
                raise _unlike(path, name)
            spool.add(x)
        shape = (_FEMNIST_SIDE,) * 2 if shape == (_FEMNIST_SIDE**2,) else shape
        rows: Array = spool.content().view(np.float32).reshape(-1, *shape)
    for name, (_, y) in users.items():
        x, rows = rows[: len(y)], rows[len(y) :]
        yield array_sheet(_origin(path, name), name, x, {ARRAY_LABEL: column_of(y, reading)})


def _of_texts(path: Path, users: Users, reading: Reading) -> Iterator[Sheet]:
    refuse_half_characters({f"user {name!r}": rows for name, rows in users.items()}, path)
    texts = {name: [text for text in map(_text_of, x) if text is not None] for name, (x, _) in users.items()}
    labels = {str(label) for _, y in users.values() for label in y}
    are_characters = all(len(label) == 1 for label in labels) and not all(map(str.isdigit, labels))
    is_running = are_characters and len({len(text) for own in texts.values() for text in own}) == 1
    for name, (_, y) in users.items():
        if len(texts[name]) < len(y):
            raise _unlike(path, name)
        columns = {TEXT: _passages(texts[name], y)} if is_running else {TEXT: texts[name], ARRAY_LABEL: y}
        named = ((header, column_of(values, reading)) for header, values in columns.items())
        yield make_sheet(_origin(path, name), name, named, len(columns[TEXT]), place="index {}".format)


def _text_of(row: Any) -> str | None:
    is_tweet = isinstance(row, list) and len(row) == _TWEET_FIELDS and all(isinstance(field, str) for field in row)
    return row[-1] if is_tweet else row if isinstance(row, str) else None


def _passages(windows: list[str], following: list[Any]) -> list[str]:
    """Shakespeare has a window at every character, with the next as its label. This is the text that they cover."""
    runs: list[list[str]] = []
    expected = None
    for window, character in zip(windows, map(str, following), strict=True):
        if window != expected:
            runs.append([window])
        runs[-1].append(character)
        expected = window[1:] + character
    return [text[start : start + _PASSAGE] for text in map("".join, runs) for start in range(0, len(text), _PASSAGE)]


def _unlike(path: Path, user: str) -> InputError:
    return InputError(
        f'{_origin(path, user)}: the rows of "x" are neither all lists of numbers of one length, as in FEMNIST, '
        "nor all texts, as in Shakespeare and Sent140. Write them in one of those forms."
    )
