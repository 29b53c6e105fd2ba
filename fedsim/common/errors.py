"""The errors that a user sees, and the wording that they share."""

import difflib
import logging
import reprlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

# A user's code that calls sys.exit has failed like any other.
CODE_FAILURES = (Exception, SystemExit)


class InputError(Exception):
    """The scenario, a file or an argument is wrong. The command prints the message and exits with 2.

    A method may raise it to refuse data that it cannot use.
    """


class SettingError(InputError):
    """An `InputError` about one key of the scenario. fedsim adds the file and the line to its message.

    Args:
        key: The dotted key.
        problem: The cause and the fix, as sentences that follow the key.

    Examples:
        >>> import fedsim
        >>> print(fedsim.SettingError("strategy.rank", "it is larger than the layer. Lower it to 8."))
        strategy.rank: it is larger than the layer. Lower it to 8.
    """

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


class ChangedRun(InputError):
    """A stored run has other settings, data or code than the scenario now gives."""

    def __init__(self, message: str, changes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.changes = list(changes)


class RunError(Exception):
    """A run started and could not go on. The command prints the message and exits with 1."""


class Diverged(RunError):
    """The `RunError` of a run whose training has diverged. A strategy may raise it too.

    Under `evaluate.divergence: record`, the run finishes with the metric `diverged_round` instead of failing.
    """


class Untrained(RunError):
    """A run has come to its end, and no round has changed the model."""


@contextmanager
def blaming(key: str, action: str) -> Iterator[None]:
    """Report any exception inside this block as a `SettingError`.

    Args:
        key: The scenario key that names the code in the block.
        action: What the block does, as in "loading the teacher". The message is "KEY: ACTION failed: ...".
    """
    try:
        yield
    except InputError:
        raise
    except CODE_FAILURES as error:
        raise SettingError(key, f"{action} failed: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """Describe an exception in one line, with the innermost file and line of the user's own code."""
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
    """Import a package that only some methods need, or raise an `InputError` that says how to install it.

    Args:
        package: The name to import.
        user: What needs it, such as a scenario key. The message starts with this.
        extra: The extra of fedsim that installs it, if there is one.
    """
    try:
        return import_module(package)
    except ImportError:
        raise InputError(f"{user}: {lacking(package, extra)}") from None


def lacking(package: str, extra: str | None = None) -> str:
    """The commands that install a package. Someone with only a wheel has no folder in which to ask for the extra."""
    from importlib.metadata import requires

    if extra is None:
        return f"this needs the package {package}. Install it: pip install {package}"
    lines = (line.partition(";") for line in requires("fedsim") or ())
    wanted = " ".join(f'"{name.strip()}"' for name, _, marker in lines if marker.strip(" '\"").endswith(extra))
    return f"this needs the package {package}. Run pip install {wanted}, or in fedsim's folder pip install '.[{extra}]'"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error message, with the choice that is closest to a word, or else with all the choices.

    Examples:
        >>> from fedsim.toolkit.options import suggest
        >>> suggest("cosin", ["linear", "cosine"])
        "Did you mean 'cosine'?"
    """
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it: there are none to set."


def listed(names: Sequence[str], most: int | None = None, last: str = "and") -> str:
    """Join names for a message. Those beyond the first `most` are only counted.

    Examples:
        >>> from fedsim.toolkit.options import listed
        >>> listed(["a", "b", "c"], last="or"), listed(["a", "b", "c", "d"], 2)
        ('a, b or c', 'a, b and 2 more')
    """
    shown = list(names[:most])
    if hidden := len(names) - len(shown):
        shown.append(f"{hidden:,} more")
    return f" {last} ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)


def brief(value: object) -> str:
    """Quote a value for an error message: shortened, and on one line."""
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
