"""What the sites' answers about the final model add up to."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.clients.explaining.answers import AREAS
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.membership import advantage
from fedsim.clients.explaining.tables import Array, drifts
from fedsim.strategies.xfedalign.check import Check

LEAST_SHIFT, TIMES_CHANCE, TIMES_OTHERS = 0.05, 2, 2
SITE_METRICS = "agreement", *AREAS, "test_rows", "label_shift", "label_shift_by_chance"
_LONGEST_WORD = 100
_LEAST_LEANING = 0.5


def directions_of(votes: Array, layout: Layout) -> Array:
    """From summed `leanings`: 1 where a higher value speaks for a class, -1 where against, and NaN where none is known.

    It is 0 for a column whose effect depends on the row, which sites that see opposite sides of a U show too.
    """
    weights, balance = votes
    is_clear = np.abs(balance) > _LEAST_LEANING * weights * layout.is_column
    return np.where(weights > 0, np.sign(balance) * is_clear, np.nan)


@dataclass
class Findings:
    layout: Layout
    table: Array
    """The global table of importances."""
    directions: Array
    """The direction of each effect over all sites, as `directions_of` gives it."""
    own: dict[str, Array] = field(default_factory=dict)
    aligned: dict[str, Array] = field(default_factory=dict)
    own_directions: dict[str, Array] = field(default_factory=dict)
    held: dict[str, Array] = field(default_factory=dict)
    """Which classes each site has rows of."""
    sites: list[str] = field(default_factory=list)
    """The sites that sent a table, alone or in a sum."""
    check: Check = field(default_factory=Check)
    shuffled: list[int] = field(default_factory=list)
    """The features that the tables measure on the model itself."""
    is_noised: bool = False
    by_site: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    changes: dict[str, Array] = field(default_factory=dict)
    """The gains and the reversals that each site's labels bring."""
    metrics: dict[str, float] = field(default_factory=dict)
    _votes: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add_metrics(self, site: str, metrics: Any) -> None:
        for name in SITE_METRICS if isinstance(metrics, dict) else ():
            if isinstance(metrics.get(name), int | float):
                self.by_site[site][name] = metrics[name]

    def add_words(self, site: str, words: Any) -> None:
        """Sites may see different words in one input. Each votes with the importance that the input has there."""
        for entry in words if isinstance(words, list) else ():
            match entry:
                case [int(feature), str(word)] if 0 <= feature < self.layout.count and self.layout.is_word[feature]:
                    self._votes[feature][word[:_LONGEST_WORD]] += self.own[site][:, feature].sum()

    def add_membership(self, hits: int, alarms: int, pairs: int) -> None:
        if pairs > 0 and 0 <= min(hits, alarms) <= max(hits, alarms) <= pairs:
            self.metrics["membership_advantage"], self.metrics["membership_margin"] = advantage(hits, alarms, pairs)

    def sum_up(self) -> None:
        """Average each metric over the sites that have it. The two main AUCs are weighted by test rows."""
        if not self.own:
            return
        held = np.stack(list(self.held.values()))
        for stem, tables in {"drift_before": self.own, "drift": self.aligned}.items():
            stacked = np.stack(list(tables.values()))
            for site, drift in zip(tables, drifts(stacked).tolist(), strict=True):
                self.by_site[site][stem] = drift
            if held.any():  # at a small real site every class may be too rare to name
                self.metrics[f"{stem}_held"] = drifts(stacked, held)[held.any(axis=1)].mean()
        means = {}
        for name in ("drift_before", "drift", *AREAS, "agreement"):
            if having := [metrics for metrics in self.by_site.values() if name in metrics]:
                rows = [max(metrics.get("test_rows", 1), 1) for metrics in having] if name in AREAS[:2] else None
                means[name] = float(np.average([metrics[name] for metrics in having], weights=rows))
        self.metrics = means | self.metrics
        if self.shifts:
            self.metrics["sites_disagreeing"] = len(self.disagreeing)

    @property
    def rests_on_surrogate(self) -> bool:
        return "agreement" in self.metrics and len(self.shuffled) < self.layout.count

    @cached_property
    def shifts(self) -> dict[str, float]:
        """Each site's label shift, the largest first."""
        found = {site: metrics["label_shift"] for site, metrics in self.by_site.items() if "label_shift" in metrics}
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    @cached_property
    def disagreeing(self) -> list[str]:
        """The sites whose label shift is large in itself, compared with chance, and compared with the other sites'."""
        shifts = self.shifts
        return [
            site
            for site, shift in shifts.items()
            if len(shifts) > 1
            and shift > LEAST_SHIFT
            and shift > TIMES_CHANCE * self.by_site[site].get("label_shift_by_chance", 0)
            and shift > TIMES_OTHERS * np.median([theirs for other, theirs in shifts.items() if other != site])
        ]

    def word(self, feature: int) -> str | None:
        return self._votes[feature].most_common(1)[0][0] if feature in self._votes else self.layout.word(feature)

    def name(self, feature: int) -> str:
        return self.layout.name(feature, self.word(feature))
