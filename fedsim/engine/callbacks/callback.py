"""The base class of callbacks."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, lacking


class Callback:
    """It watches a run and cannot change it. One that raises is reported, and is not called again in that run."""

    def started(self, path: Path, settings: dict[str, Any], rounds_done: int) -> None:
        """The run folder is ready. `rounds_done` is above 0 when the run resumes."""

    def round_ended(self, record: dict[str, Any]) -> None:
        """`record` is the round's line of rounds.jsonl."""

    def ended(self, status: str, metrics: dict[str, Any]) -> None:
        """`status` is `finished`, `failed` or `interrupted`. Only a finished run has metrics."""


def numbers_in(record: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if isinstance(value, int | float) and name != "round"}


def require_extra(name: str) -> None:
    if find_spec(name) is None:
        raise InputError(f"callback {name}: {lacking(name, extra=name)}")
