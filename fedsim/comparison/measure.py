"""The one metric by which all the arms of a comparison are judged."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas

from fedsim.common.errors import InputError, suggest
from fedsim.comparison.design import Design
from fedsim.comparison.intervals import Range, range_of
from fedsim.core.round import as_metric
from fedsim.core.scores import PREFIXES
from fedsim.report import wording
from fedsim.scenario.compare import BEST, FINAL, LAST
from fedsim.store.result import Run
from fedsim.tasks import RANKING
from fedsim.tasks.within_sites import WITHIN_SITE, WITHIN_SITE_METRICS, within_sites

_WITHOUT_DIRECTION = {"p_value"}
"""A test with a smaller p-value is not the better one: it may be wrong."""


def has_natural_sites(run: Run) -> bool:
    """Whether a client is the same site at every seed."""
    return bool(run.settings["partition"]["name"] == "site")


@dataclass(frozen=True)
class Measure:
    name: str
    sign: int
    """1 where higher is better, and -1 where lower is."""
    by_rows: bool
    """A personalised run's `accuracy` is a mean over clients. Beside one, every arm's is taken over all test rows."""
    is_ranked: bool
    """Whether one value is better than another, so that there is a best arm and a target to reach."""
    has_pooled_arm: bool
    """Whether some run has one model for all rows."""
    round: str
    """The value of `compare.round`."""

    @classmethod
    def of(cls, design: Design, runs: Sequence[Run], by_rows: bool = False) -> "Measure":
        """`by_rows` says that some arm is personalised, though none of these runs may be."""
        known = list(dict.fromkeys(name for run in runs for name in run.metrics))
        derived = [WITHIN_SITE + name for name in WITHIN_SITE_METRICS if name in known]
        if design.metric and runs and design.metric not in known + derived:
            hint = suggest(design.metric, known) if known else "They ended with no metrics, so check `rounds`."
            raise InputError(
                f"compare.metric: no run has {design.metric!r}. {hint} The runs are kept: correct it and add --resume."
            )
        name = design.metric or next(filter(None, (run.headline for run in runs)), "accuracy")
        by_rows, bare = by_rows or any(run.is_personalised for run in runs), name.removeprefix("row_")
        are_sites = bool(runs) and all(has_natural_sites(run) and len(run.clients) > 1 for run in runs)
        is_given = any(
            _within_sites(run).get(WITHIN_SITE + bare) is not None for run in runs if bare in WITHIN_SITE_METRICS
        )
        if is_given and ((name in WITHIN_SITE_METRICS and are_sites) or (bare in RANKING and by_rows)):
            name = WITHIN_SITE + bare
        is_lower_better = wording.is_lower_better(name) if design.better == "auto" else design.better == "lower"
        is_ranked = design.better != "auto" or name not in _WITHOUT_DIRECTION
        has_pooled_arm = not all(run.is_personalised for run in runs)
        measure = cls(name, -1 if is_lower_better else 1, by_rows, is_ranked, has_pooled_arm, design.round)
        for run in runs if design.round != FINAL else ():
            if measure.metrics(run).get(name) is not None and measure._by_round(run, name).empty:
                raise InputError(
                    f"compare.round: {name} is known only for the final model. Remove compare.round, or choose a "
                    "compare.metric that rounds.jsonl has. The runs are kept: correct it and add --resume."
                )
        return measure

    @property
    def when(self) -> str:
        """Say in words which round the metric is from."""
        words = {FINAL: "of the final model", LAST: "at the last round", BEST: "at the best round on validation rows"}
        return words.get(self.round, f"averaged over the evaluations of the last {self.round.partition('-')[2]} rounds")

    @property
    def plain_name(self) -> str:
        """The metric as rounds.jsonl and clients.csv have it: `accuracy` for `worst_client_accuracy`."""
        return re.sub(r"^(worst_client|client|row|within_site)_", "", self.name)

    @property
    def is_within_sites(self) -> bool:
        return self.name.startswith(WITHIN_SITE)

    @property
    def range(self) -> Range:
        return range_of(self.plain_name)

    @property
    def curve_scope(self) -> str:
        """What the values of `curve` are taken over."""
        if self.plain_name not in RANKING or not self.by_rows:
            return "over all test rows"
        return "over all test rows, which needs a global model" if self.has_pooled_arm else "as a mean over clients"

    def metrics(self, run: Run) -> dict[str, Any]:
        metrics = run.metrics
        if self.by_rows:
            metrics = {name: metrics.get(f"row_{name}", value) for name, value in metrics.items()}
        if not self.by_rows and not self.is_within_sites:
            return metrics
        within = _within_sites(run)
        if self.by_rows and run.preparation.classes:
            ranking = [prefix + name for prefix in PREFIXES for name in RANKING]
            metrics |= {name: within.get(WITHIN_SITE + name) for name in ranking if name in metrics}
            # Format 1 stored a personalised run's as one ranking of all the clients' scores.
            metrics |= {f"row_{name}": metrics[name] for name in ranking if name in metrics and run.is_personalised}
        return metrics | within if self.is_within_sites else metrics

    def pooled(self, run: Run) -> float | None:
        """Give the metric over all test rows, which is shown beside a within-site value."""
        if run.is_personalised:
            return None if self.plain_name in RANKING else run.metrics.get(f"row_{self.plain_name}")
        return run.metrics.get(self.plain_name)

    def value(self, run: Run) -> float | None:
        return self._taken(run, self.name)

    def worst_client(self, run: Run) -> float | None:
        return run.worst_client(self.plain_name, self.sign < 0)

    def validation(self, run: Run) -> tuple[str | None, float | None]:
        """The metric by which a run's settings are chosen, and its value."""
        metrics = self.metrics(run)
        name = next((name for name in self._validation_names if name in metrics), None)
        return name, self._taken(run, name) if name else None

    def validation_curve(self, run: Run) -> "pandas.Series[float]":
        """The nearest metric to that one which the rounds have, under its name."""
        curves = (self._by_round(run, name).rename(name) for name in self._validation_names)
        return next((curve for curve in curves if not curve.empty), pandas.Series(dtype=float))

    def sign_of(self, validation_name: str | None) -> int:
        return -1 if validation_name == "validation_loss" else self.sign

    @property
    def _validation_names(self) -> tuple[str, ...]:
        wanted = self.name.removesuffix(self.plain_name) + f"validation_{self.plain_name}"
        return wanted, f"validation_{self.plain_name}", "validation_loss"

    def _taken(self, run: Run, name: str) -> float | None:
        """A metric at the round or rounds that the comparison reports."""
        if self.round == FINAL:
            return self.metrics(run).get(name)
        values = self._by_round(run, name)
        if self.round != BEST:
            return as_metric(values[values.index > run.rounds - int(self.round.partition("-")[2] or 1)].mean())
        if (curve := self.validation_curve(run)).empty:
            return None
        best = (self.sign_of(str(curve.name)) * curve).idxmax()
        return as_metric(values.get(best, math.nan))

    def _by_round(self, run: Run, name: str) -> "pandas.Series[float]":
        return _first_column(run, [f"row_{name}", name] if self.by_rows else [name])

    def curve(self, run: Run) -> "pandas.Series[float]":
        """The plain metric at each round that has it, by the same definition for every arm."""
        names = [f"row_{self.plain_name}", self.plain_name]
        if run.is_personalised and self.plain_name in RANKING:
            names = [] if self.has_pooled_arm else [self.plain_name]
        return _first_column(run, names)


def _first_column(run: Run, names: list[str]) -> "pandas.Series[float]":
    """The first of these metrics that rounds.jsonl has, by round."""
    history = run.history.set_index("round")
    name = next((name for name in names if name in history), None)
    return history[name].dropna().astype(float) if name else pandas.Series(dtype=float)


def _within_sites(run: Run) -> dict[str, float | None]:
    """Compute within-site metrics from clients.csv. A summary lacks them under a random partition or format 1."""
    columns = {str(name): values for name, values in run.clients.items()}
    found: dict[str, float] = {}
    for prefix, rows in zip(PREFIXES, ("test_rows", "validation_rows"), strict=True):
        if rows in columns:
            found |= within_sites(columns, columns[rows], prefix)
    return {name: as_metric(value) for name, value in found.items()}
