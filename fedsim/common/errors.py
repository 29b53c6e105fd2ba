"""The errors that a user sees, and the wording that they share."""

import difflib
import logging
import reprlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

# A user's code that calls sys.exit has failed like any other.
CODE_FAILURES = (Exception, SystemExit)


class InputError(Exception):
    """The scenario, a file or an argument is wrong, and nothing was run. The command exits with 2."""


class SettingError(InputError):
    """Bad input that belongs to one scenario key. `Document.locating` adds the file and the line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


class ChangedRun(InputError):
    """A stored run has other settings, data or code than the scenario now gives."""

    def __init__(self, message: str, changes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.changes = list(changes)


class RunError(Exception):
    """A run started and could not go on. The command exits with 1."""


class Diverged(RunError):
    """Training has blown up. Under `evaluate.divergence: record` that is a run's result, and no failure."""


class Untrained(RunError):
    """A run has come to its end, and no round has changed the model."""


@contextmanager
def blaming(key: str, action: str) -> Iterator[None]:
    """Report a failure of the code that a scenario key names as bad input at that key."""
    try:
        yield
    except InputError:
        raise
    except CODE_FAILURES as error:
        raise SettingError(key, f"{action} failed: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """One line for an exception, with the innermost place in the user's own code."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def is_users_file(filename: str) -> bool:
    """Whether a source file belongs to neither fedsim, Python nor an installed package."""
    return not filename.startswith("<") and not any(map(_holds_libraries, Path(filename).parents))


@cache
def _holds_libraries(folder: Path) -> bool:
    if folder in (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))):
        return True
    # Packages are also installed outside site-packages, by `pip install --target` and by cluster modules.
    return folder.name in ("site-packages", "dist-packages") or (
        str(folder) in sys.path and any(folder.glob("*.dist-info"))
    )


def import_optional(package: str, user: str, extra: str | None = None) -> Any:
    """A package that only some data or some method needs. `extra` is the one of ours that brings it."""
    try:
        return import_module(package)
    except ImportError:
        raise InputError(f"{user}: {lacking(package, extra)}") from None


def lacking(package: str, extra: str | None = None) -> str:
    """The commands that install it. One who has installed a wheel has no folder in which to ask for the extra."""
    from importlib.metadata import requires

    if extra is None:
        return f"this needs the package {package}. Install it: pip install {package}"
    lines = (line.partition(";") for line in requires("fedsim") or ())
    wanted = " ".join(f'"{name.strip()}"' for name, _, marker in lines if marker.strip(" '\"").endswith(extra))
    return f"this needs the package {package}. Run pip install {wanted}, or in fedsim's folder pip install '.[{extra}]'"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the closest choice, or with all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it: there are none to set."


def brief(value: object) -> str:
    """A value as a message quotes it: short, and on one line."""
    quoter = reprlib.Repr()
    quoter.maxstring = 80
    return "empty" if value is None else quoter.repr(value)


def wording_of(error: BaseException) -> str:
    return str(error) if isinstance(error, RunError | InputError) else describe(error)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Keep warnings back, from work that is repeated and would give the same ones each time."""
    held, logger = list[str](), logging.getLogger("fedsim")

    def hold(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record.getMessage())
        return False

    logger.addFilter(hold)
    try:
        yield held
    finally:
        logger.removeFilter(hold)
