"""The one figure by which all the arms of a comparison are judged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas

from fedsim.comparison.design import Design
from fedsim.errors import InputError, suggest
from fedsim.report import wording
from fedsim.store.result import Run

_WITHOUT_DIRECTION = {"p_value"}
"""A test with a smaller p-value is not the better one: it may be wrong."""


@dataclass(frozen=True)
class Measure:
    name: str
    sign: int
    """1 where higher is better, and -1 where lower is."""
    by_rows: bool
    """A personalised run's `accuracy` is a mean over clients. Beside one, every arm's is taken over all test rows."""
    is_ranked: bool
    """Whether one value is better than another, so that there is a best arm and a target to reach."""

    @classmethod
    def of(cls, design: Design, runs: Sequence[Run]) -> "Measure":
        known = list(dict.fromkeys(name for run in runs for name in run.metrics))
        if design.metric and runs and design.metric not in known:
            raise InputError(
                f"compare.metric: no run has {design.metric!r}. {suggest(design.metric, known)} "
                "The runs are kept: correct it and add --resume."
            )
        name = design.metric or next(filter(None, (run.headline for run in runs)), "accuracy")
        is_lower_better = wording.is_lower_better(name) if design.better == "auto" else design.better == "lower"
        is_ranked = design.better != "auto" or name not in _WITHOUT_DIRECTION
        return cls(name, -1 if is_lower_better else 1, any(run.is_personalised for run in runs), is_ranked)

    @property
    def plain_name(self) -> str:
        """The figure as rounds.jsonl and clients.csv have it: `accuracy` for `worst_client_accuracy`."""
        return re.sub(r"^(worst_client|client|row)_", "", self.name)

    def metrics(self, run: Run) -> dict[str, Any]:
        if not self.by_rows:
            return run.metrics
        return {name: run.metrics.get(f"row_{name}", value) for name, value in run.metrics.items()}

    def value(self, run: Run) -> float | None:
        return self.metrics(run).get(self.name)

    def worst_client(self, run: Run) -> float | None:
        return run.worst_client(self.plain_name, self.sign < 0)

    def validation_name(self, run: Run) -> str | None:
        wanted = self.name.removesuffix(self.plain_name) + f"validation_{self.plain_name}"
        names = wanted, f"validation_{self.plain_name}", "validation_loss"
        return next((name for name in names if name in run.metrics), None)

    def curve(self, run: Run) -> "pandas.Series[float]":
        """The plain figure at each round that has it, by the same definition for every arm."""
        history = run.history.set_index("round")
        name = next((name for name in (f"row_{self.plain_name}", self.plain_name) if name in history), None)
        return history[name].dropna().astype(float) if name else pandas.Series(dtype=float)
