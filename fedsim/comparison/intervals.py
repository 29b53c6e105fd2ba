"""Means over seeds or folds, with Student's 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedsim.core.round import as_metric
from fedsim.report import wording
from fedsim.tasks import RANGES

Range = tuple[float, float]
UNBOUNDED = -math.inf, math.inf
NOT_NEGATIVE = 0.0, math.inf


def range_of(metric: str) -> Range:
    """`metric` has no prefix for the clients. Of a method's own metrics only a p-value's range is known."""
    if metric.endswith("_std"):
        return NOT_NEGATIVE
    return (RANGES | {"p_value": (0.0, 1.0)}).get(metric.removeprefix("validation_"), UNBOUNDED)


def range_of_differences(values: Range) -> Range:
    return values[0] - values[1], values[1] - values[0]


@dataclass(frozen=True)
class Repeats:
    """How the runs of one variant differ, which decides how far their mean can be trusted."""

    folds: int = 0
    """0 where they differ only by seed."""
    are_sites: bool = False

    @property
    def noun(self) -> str:
        return "runs" if self.folds else "seeds"

    @property
    def over(self) -> str:
        return "left-out sites" if self.are_sites else "folds" if self.folds else "seeds"

    def margin(self, variance: Any, count: Any) -> Any:
        if self.are_sites:  # further seeds bring no further sites
            freedom = np.minimum(count, self.folds) - 1
            return stdtrit(freedom, 0.975) * np.sqrt(variance * (count - 1) / count / freedom)
        # Folds share most of their training rows. This is the correction of Nadeau and Bengio (2003) for that.
        overlap = variance / (self.folds - 1) if self.folds else 0
        return stdtrit(count - 1, 0.975) * np.sqrt(variance / count + overlap)


SEEDS = Repeats()


def mean_and_margin(samples: Any, repeats: Repeats = SEEDS) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Along the last axis, leaving out None and NaN. The interval is mean +- margin, and needs two samples."""
    values = np.asarray(samples, dtype=np.float64)
    count = np.isfinite(values).sum(axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(values, axis=-1) / count
        variance = np.nansum((values - mean[..., None]) ** 2, axis=-1) / (count - 1)
        return mean, repeats.margin(variance, count)


def reaches(mean: Any, margin: Any, within: Range) -> NDArray[np.float64]:
    """How far intervals reach below and above their means, once cut to the range."""
    mean, margin = np.asarray(mean, np.float64), np.asarray(margin, np.float64)
    room = np.array([mean - within[0], within[1] - mean])
    # A mean outside the range is of a method's own metric that only shares the name.
    return np.asarray(np.where((room > -1e-9).all(axis=0), np.minimum(margin, room.clip(min=0)), margin))


@dataclass(frozen=True)
class Estimate:
    mean: float | None
    margin: float | None
    within: Range = UNBOUNDED
    """Student's interval knows no range, so its ends are cut to this one."""

    @classmethod
    def of(cls, samples: Sequence[float | None], within: Range = UNBOUNDED, repeats: Repeats = SEEDS) -> "Estimate":
        mean, margin = mean_and_margin(samples, repeats)
        return cls(as_metric(mean), as_metric(margin), within)

    @property
    def ends(self) -> tuple[float, float] | None:
        if self.mean is None or self.margin is None:
            return None
        below, above = reaches(self.mean, self.margin, self.within).tolist()
        return self.mean - below, self.mean + above

    def text(self, sign: str = "") -> str:
        """`mean ± margin`, or both ends of an interval that was cut."""
        if self.mean is None or self.margin is None or (ends := self.ends) is None:
            return wording.number(self.mean, sign)
        size = max(abs(self.mean), self.margin)
        if ends == (self.mean - self.margin, self.mean + self.margin):
            return f"{wording.number(self.mean, sign, size)} ± {wording.number(self.margin, size=size)}"
        return "{} ({} to {})".format(*(wording.number(value, sign, size) for value in (self.mean, *ends)))

    def columns(self, name: str) -> dict[str, float | None]:
        low, high = self.ends or (None, None)
        return {name: self.mean, f"{name}_low": low, f"{name}_high": high}
