"""A learner that recommends, sees what was chosen, and keeps the comparisons that the choice implies."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

import numpy as np

from fedsim.clients.optimization.inverse import estimates
from fedsim.clients.optimization.inverse.sets import Action, FeasibleSet
from fedsim.toolkit.randomness import stream

Rule = Literal["centroid", "topological", "gradient"]
OnCycle = Literal["restart", "skip"]
MAX_ITEMS = 200


def mistake_bound(items: int, rule: Rule = "centroid", corruptions: int = 0) -> float:
    """The most mistakes in any run. Each mistake of the exact centroid removes at least 1/e of the orders."""
    if rule == "gradient":
        return math.inf
    clean = math.lgamma(items + 1) / -math.log(1 - 1 / math.e) if rule == "centroid" else items * (items - 1) / 2
    return (corruptions + 1) * math.floor(clean) + 2 * corruptions


def difference(chosen: Action, recommended: Action) -> dict[str, int]:
    return {item: chosen.get(item, 0) - recommended.get(item, 0) for item in {**chosen, **recommended}}


class Learner:
    """Learns a hidden ranking of items from choices (Oki and Sakaue 2026, arXiv:2602.01682).

    Args:
        items: The items' names, at most 200. Among equal estimates, an earlier item ranks higher.
        rule: The paper's `centroid` or `topological` learner, or online `gradient` descent as a baseline.
        on_cycle: What to do when comparisons contradict each other. The paper's `restart` forgets them all, and `skip`
            ignores the latest choice.
        seed: The seed for sampling the centroid, when over 16 items are linked.

    Attributes:
        worth: The estimate for each item. Only its order is meaningful.

    Examples:
        >>> from fedsim.clients.optimization.inverse import Learner, Subsets
        >>> learner, offer = Learner(["tea", "coffee"]), Subsets(["tea", "coffee"])
        >>> learner.observe(offer, {"coffee": 1})
        >>> learner.ranking, learner.recommend(offer)
        (['coffee', 'tea'], {'coffee': 1})
    """

    def __init__(
        self, items: Iterable[str], rule: Rule = "centroid", on_cycle: OnCycle = "restart", seed: int = 0
    ) -> None:
        self.items, self.rule, self.on_cycle, self.seed = list(dict.fromkeys(items)), rule, on_cycle, seed
        if rule not in get_args(Rule) or on_cycle not in get_args(OnCycle):
            raise ValueError(f"choose `rule` from {get_args(Rule)}, and `on_cycle` from {get_args(OnCycle)}")
        if len(self.items) > MAX_ITEMS:
            raise ValueError(f"there are {len(self.items):,} items, and the limit is {MAX_ITEMS}. Merge or drop some")
        self.above = np.zeros((len(self.items),) * 2, bool)
        self.worth = np.zeros(len(self.items))
        self.steps = self.cycles = self.last_cycle = 0
        self._estimate()

    @property
    def ranking(self) -> list[str]:
        """The items, best first."""
        return [self.items[index] for index in np.argsort(-self.worth.round(12), kind="stable")]

    def recommend(self, offer: FeasibleSet) -> Action:
        """The best action on offer under the current ranking, as an amount for each chosen item."""
        return offer.best(self.ranking)

    def observe(self, offer: FeasibleSet, chosen: Action) -> None:
        """Learn from one choice.

        Args:
            offer: The actions that were available.
            chosen: The action that the agent took, as an amount for each chosen item.

        Raises:
            ValueError: If the action was not on offer, or the offer has an item that the learner lacks.
        """
        if unknown := [item for item in offer.items if item not in self.items]:
            raise ValueError(f"the offer has the unknown item {unknown[0]!r}. Give the learner all items at the start")
        if chosen not in offer:
            raise ValueError(f"{dict(chosen)} is not one of the actions on offer")
        self.learn(offer.comparisons(chosen), difference(chosen, self.recommend(offer)))

    def learn(self, comparisons: Iterable[Sequence[str]], push: Mapping[str, float]) -> None:
        """Learn from pairs of (better, worse) items. Only `gradient` uses `push`: choice minus recommendation."""
        self.steps += 1
        if self.rule == "gradient":
            moved = self.worth + np.array([push.get(item, 0) for item in self.items]) / math.sqrt(self.steps)
            self.worth = moved / max(float(np.linalg.norm(moved)), 1)
            return
        above, indices = self.above.copy(), {item: index for index, item in enumerate(self.items)}
        for better, worse in ((indices[first], indices[second]) for first, second in comparisons):
            if not above[better, worse]:
                higher, lower = above[:, better].copy(), above[worse].copy()
                higher[better] = lower[worse] = True
                above |= np.outer(higher, lower)
        if above.diagonal().any():
            self.cycles, self.last_cycle = self.cycles + 1, self.steps
            above = np.zeros_like(above) if self.on_cycle == "restart" else self.above
        if not np.array_equal(above, self.above):
            self.above = above
            self._estimate()

    def _estimate(self) -> None:
        if self.rule == "topological":
            self.worth = estimates.topological(self.above)
        elif self.rule == "centroid":
            self.worth = estimates.centroid(self.above, stream(self.seed, "centroid", round=self.steps))
