"""The base class of callbacks."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, lacking


class Callback:
    """The base class for code that watches a run, such as a logger. It cannot change the run.

    If a callback raises an exception, the run warns and goes on without it.

    Examples:
        >>> import fedsim
        >>> class Printer(fedsim.Callback):
        ...     def round_ended(self, record):
        ...         print("round", record["round"], "had", record["clients"], "clients")
        >>> run = fedsim.run({"data": "wine", "rounds": 1}, callbacks=[Printer()], report=False)
        round 1 had 10 clients
    """

    def started(self, path: Path, settings: dict[str, Any], rounds_done: int) -> None:
        """Called once the run folder is ready. `rounds_done` is above 0 when the run resumes."""

    def round_ended(self, record: dict[str, Any]) -> None:
        """Called after each round, with that round's line of `rounds.jsonl`."""

    def ended(self, status: str, metrics: dict[str, Any]) -> None:
        """Called last. `status` is `finished`, `failed` or `interrupted`. Only a finished run has metrics."""


def numbers_in(record: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if isinstance(value, int | float) and name != "round"}


def require_extra(name: str) -> None:
    if find_spec(name) is None:
        raise InputError(f"callback {name}: {lacking(name, extra=name)}")
