"""Tuning with Optuna: for each arm and condition, a search on validation rows with the same budget of training.

A search keeps no state of its own. Its sampler is seeded, so a resumed one proposes the same trials and finds their
results in their folders.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, held_warnings, import_optional
from fedsim.common.randomness import stream
from fedsim.comparison.design import Attempt, Cell, describe_values
from fedsim.comparison.expansion import Expansion
from fedsim.comparison.job import Outcome
from fedsim.comparison.measure import Measure
from fedsim.comparison.space import Dimension
from fedsim.engine.build import build_federation
from fedsim.report import wording
from fedsim.scenario.document import Document
from fedsim.store.checkpoint import DIVERGED_ROUND
from fedsim.store.folder import holds_checkpoint
from fedsim.store.result import Run

logger = logging.getLogger("fedsim")

_RUNGS = 0.25, 0.5
"""The shares of its rounds after which a trial may be pruned. No trial costs less than the first."""
_SPREAD_TRIALS = 4
"""The first trials form a Latin hypercube, because so few random ones may all fall close together."""
_UNPRUNED_TRIALS = 3


@dataclass(frozen=True)
class Step:
    """Training that a search waits for."""

    cell: Cell
    document: Document
    pause_within: range = range(0)
    """The run pauses after the first of these rounds that is evaluated."""


def require_optuna() -> Any:
    return import_optional("optuna", "compare.search", "search")


@dataclass
class Search:
    """The search of one arm under one condition. Its trials run in turn, at the comparison's first seed."""

    expansion: Expansion
    probe: Cell
    """A cell that has been built, and from which the trials differ only in their points."""
    path: Path
    is_finished: Callable[[Step], bool]
    """Whether a stored run is whole. It refuses one whose settings, data or code have changed, or sets it aside."""
    by_rows: bool
    """As in `Measure`, so that the trials are judged as the table will judge the arm."""
    attempts: list[Attempt] = field(default_factory=list)
    _measure: Measure | None = None
    _best: tuple[float, dict[str, Any]] | None = None

    @property
    def chosen(self) -> dict[str, Any]:
        return self._best[1] if self._best else self.attempts[0].cell.point

    def steps(self) -> Generator[Step, Outcome]:
        optuna, settings = require_optuna(), self.expansion.settings.search
        space = self.expansion.spaces[self.probe.arm]
        distributions = {key: self._distribution(optuna.distributions, key, own) for key, own in space.items()}
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_SPREAD_TRIALS, seed=self.probe.seed % 2**32),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
        )
        orders = {key: stream(self.probe.seed, "search", key).permutation(_SPREAD_TRIALS) for key in space}
        for number in range(_SPREAD_TRIALS):
            shares = {key: (order[number] + 0.5) / _SPREAD_TRIALS for key, order in orders.items()}
            study.enqueue_trial({key: _at(distributions[key], share) for key, share in shares.items()})
        spent = 0.0
        while spent + 1 <= settings.budget + 1e-9:
            trial = study.ask(distributions)
            point = {key: _setting(space[key], value) for key, value in trial.params.items()}
            is_new = all(attempt.cell.point != point for attempt in self.attempts)
            may_prune = settings.pruning and sum(t.state.name == "COMPLETE" for t in study.trials) >= _UNPRUNED_TRIALS
            attempt, merit = yield from self._attempt(trial, Step(*self.expansion.at(self.probe, point)), may_prune)
            # The sampler steers clear of pruned trials, and would take no notice of failed ones.
            study.tell(trial, merit, state=optuna.trial.TrialState.PRUNED if merit is None else None)
            # A failure may come at the very end, and then in every trial.
            share = 1 if attempt.status == "failed" else attempt.rounds / self.probe.rounds
            spent += max(is_new * share, _RUNGS[0])
            if merit is not None and (self._best is None or merit > self._best[0]):
                self._best = merit, attempt.cell.point
            if is_new:
                self.attempts.append(attempt)
                _log(attempt, spent, settings.budget)

    def _distribution(self, kinds: Any, key: str, dimension: Dimension) -> Any:
        if not dimension.is_range:  # by position, because Optuna takes no block for a choice
            return kinds.CategoricalDistribution(range(len(dimension.values)))
        low, high = dimension.values
        # `{low: 0, high: 1}` means any number between, unless the setting counts something.
        is_whole = isinstance(low, int) and isinstance(high, int) and not self._accepts(key, low + 0.5)
        return (kinds.IntDistribution if is_whole else kinds.FloatDistribution)(low, high, log=dimension.is_log)

    def _accepts(self, key: str, value: float) -> bool:
        try:
            with held_warnings():
                build_federation(self.expansion.at(self.probe, {key: value})[1])
        except InputError:
            return False
        return True

    def _attempt(
        self, trial: Any, step: Step, may_prune: bool
    ) -> Generator[Step, Outcome, tuple[Attempt, float | None]]:
        """Train a trial until it ends or is pruned. Its merit is None unless it ended well."""
        cell, folder = step.cell, self.path / step.cell.folder
        is_finished = holds_checkpoint(folder) and self.is_finished(step)
        for rung, share in enumerate(_RUNGS):
            rounds = range(math.ceil(share * cell.rounds), cell.rounds)
            if not is_finished and not (may_prune and self._first_within(rounds, folder)):
                outcome = yield replace(step, pause_within=rounds) if may_prune else step
                if outcome.error is not None:
                    return Attempt(cell, "failed", 0, error=outcome.error), None
                is_finished = Run(folder).status == "finished"
            if found := self._first_within(rounds, folder):
                round, name, value, merit = found
                trial.report(merit, rung)
                if may_prune and trial.should_prune():
                    return Attempt(cell, "pruned", round, name, value), None
        if not is_finished and (error := (yield step).error) is not None:
            return Attempt(cell, "failed", 0, error=error), None
        run = Run(folder)
        if DIVERGED_ROUND in run.metrics:
            return Attempt(cell, "diverged", run.rounds), None
        measure = self._measure_of(run)
        attempt = Attempt(cell, "finished", run.rounds, *measure.validation(run))
        return attempt, None if attempt.value is None else measure.sign_of(attempt.metric) * attempt.value

    def _first_within(self, rounds: range, folder: Path) -> tuple[int, str, float, float] | None:
        """The first evaluation among these rounds: its round, its metric's name and value, and that as a merit."""
        if not holds_checkpoint(folder) or not (run := Run(folder)).rounds:
            return None
        measure = self._measure_of(run)
        curve = measure.validation_curve(run)
        if (curve := curve[curve.index.isin(rounds)]).empty:
            return None
        name, value = str(curve.name), float(curve.iloc[0])
        return int(curve.index[0]), name, value, measure.sign_of(name) * value

    def _measure_of(self, run: Run) -> Measure:
        """It is first asked of a finished run, because no trial pauses until some have finished."""
        self._measure = self._measure or Measure.of(self.expansion.design, [run], self.by_rows)
        return self._measure


def _at(distribution: Any, share: float) -> float:
    """The value with this share of the distribution below it."""
    if hasattr(distribution, "choices"):
        return int(share * len(distribution.choices))
    low, high = distribution.low, distribution.high
    value = float(low * (high / low) ** share if distribution.log else low + (high - low) * share)
    return round(value) if isinstance(low, int) else value


def _setting(dimension: Dimension, sampled: Any) -> Any:
    """A number keeps three digits, so that a table can state it exactly."""
    if not dimension.is_range:
        return dimension.values[sampled]
    low, high = dimension.values
    return sampled if isinstance(sampled, int) else float(min(max(float(f"{sampled:.3g}"), low), high))


def _log(attempt: Attempt, spent: float, budget: int) -> None:
    cell = attempt.cell
    result = f"{attempt.metric} {wording.number(attempt.value)}" if attempt.metric else attempt.error or ""
    status = f"pruned after round {attempt.rounds}" * (attempt.status == "pruned") or attempt.status
    name = f"{wording.one_line(cell.arm)}, {describe_values(cell.grid)}"
    logger.info("Search %.1f/%d  %s: %s", spent, budget, name, ", ".join(filter(None, [status, result])))


def run_searches(searches: list[Search], train: Callable[[list[Step]], list[Outcome]]) -> None:
    """The searches go side by side, a step of each at a time."""
    with _quiet(require_optuna()):
        running: list[tuple[Generator[Step, Outcome], Any]] = [(search.steps(), None) for search in searches]
        while waiting := [(steps, step) for steps, outcome in running if (step := _next(steps, outcome))]:
            outcomes = train([step for _, step in waiting])
            running = [(steps, outcome) for (steps, _), outcome in zip(waiting, outcomes, strict=True)]


def _next(steps: Generator[Step, Outcome], outcome: Outcome) -> Step | None:
    try:
        return steps.send(outcome)
    except StopIteration:
        return None


@contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
