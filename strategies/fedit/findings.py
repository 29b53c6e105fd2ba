"""The outcome of a run's tests."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.independence.sample import Floats, Indices, Standing, reason
from fedsim.strategies.fedit.effect import Effect, strongest
from fedsim.strategies.fedit.question import Question


def adjusted(p_values: Floats) -> Floats:
    """Benjamini and Hochberg's q-values. NaN, for a pair that could not be tested, stays NaN and does not count."""
    q_values, is_tested = p_values.copy(), ~np.isnan(p_values)
    if is_tested.sum() > 1:
        from scipy.stats import false_discovery_control

        # Rounded, so that a q-value which is alpha on paper is not a last digit above it.
        q_values[is_tested] = [float(f"{q:.13g}") for q in false_discovery_control(p_values[is_tested])]
    return q_values


@dataclass(frozen=True)
class Findings:
    """Every array has a row for each of the question's tests."""

    question: Question
    alpha: float
    fewest: int
    """The rows that a site needs."""
    weights: Floats
    sites: list[str]
    statistics: Floats
    """The observed statistic, and then those of the shuffles if there are any. NaN where no site remained."""
    p_values: Floats
    rows: Indices
    missing: Indices
    standing: Indices
    """Whether, or why not, each site took part in each test."""
    effects: dict[int, Floats] | None = None
    """For each test that has trends, their correlations and intervals. None if the method gives no effect sizes."""

    def effect(self, test: int) -> Effect | None:
        if self.effects and test in self.effects:
            return strongest(self.effects[test], self.question.trends(test))
        return None

    @cached_property
    def q_values(self) -> Floats:
        return adjusted(self.p_values)

    @cached_property
    def is_dependent(self) -> NDArray[np.bool_]:
        return self.q_values <= self.alpha

    @cached_property
    def is_close(self) -> NDArray[np.bool_]:
        """Whether the verdict would turn if the shuffles that beat the observed value were two standard errors off."""
        pairings = self.statistics.shape[1]
        if pairings == 1:
            return np.zeros(len(self.p_values), bool)
        error = 2 * np.sqrt((self.p_values - 1 / pairings) * (1 - self.p_values) / pairings)
        low, high = (adjusted((self.p_values + shift).clip(1 / pairings, 1)) for shift in (-error, error))
        return np.asarray((low <= self.alpha) & (high > self.alpha))

    @cached_property
    def is_used(self) -> NDArray[np.bool_]:
        return np.asarray((self.standing == Standing.USED) & (self.weights > 0))

    @cached_property
    def ranking(self) -> list[int]:
        """The tests from the strongest evidence to the weakest, and then those that could not be made."""
        return list(map(int, np.lexsort((-np.abs(self.statistics[:, 0]), self.p_values))))

    @cached_property
    def left_out(self) -> dict[str, Counter[str]]:
        """For each site that was left out, the number of tests by reason."""
        reasons: dict[str, Counter[str]] = {}
        for index, test in np.argwhere(self.standing.T != Standing.USED).tolist():
            why = reason(self.standing[test, index], self.question.columns(test), self.fewest)
            reasons.setdefault(self.sites[index], Counter())[why] += 1
        return reasons

    def why_left_out(self, site: str) -> str:
        tests = len(self.p_values)
        return "; ".join(
            why if count == tests else f"{why} ({count:,} of {tests:,} pairs)"
            for why, count in self.left_out.get(site, Counter()).most_common(3)
        )
