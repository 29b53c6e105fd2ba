"""A mean over seeds with its 95% interval, as the papers' experiments print it."""

from typing import Any, NamedTuple

from fedsim.comparison.intervals import mean_and_margin


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Any) -> "Interval":
        mean, margin = map(float, mean_and_margin(samples))
        return cls(mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"


def verdict(*gains: Interval) -> str:
    """On a claim that every one of the gains is above 0."""
    if all(gain.low > 0 for gain in gains):
        return "shown"
    return "refuted at this size" if any(gain.high < 0 for gain in gains) else "not settled"
