"""Oort: Lai et al. 2021 (arXiv:2010.06081), Algorithm 1."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from fedsim import Round, Strategy, Updates, Weights, Wrapper
from fedsim.toolkit.options import Count

_CLIP, _CUT_OFF = 0.95, 0.95
_DECAY, _LEAST_EXPLORATION = 0.98, 0.2
_PACE = 0.05


class Oort(Wrapper):
    """Tries new clients, and draws the rest by U_i + sqrt(0.1 ln R / L_i), times (T / t_i)^penalty if t_i > T.

    U_i is the client's examples times its mean training loss, where the paper has the root of the mean square, clipped
    and scaled to at most 1. L_i is its last round and t_i its last duration. T is a quantile of the known durations,
    which the pacer raises when utility falls. New clients are drawn uniformly, since their speeds are not known.
    """

    def __init__(
        self,
        base: Strategy,
        exploration: Annotated[
            float,
            Field(ge=0, le=1, description="The initial share of untried clients. It falls by 2% a round, to 0.2."),
        ] = 0.9,
        penalty: Annotated[
            NonNegativeFloat, Field(description="The exponent of the penalty on slow clients; 0 ignores speed.")
        ] = 2.0,
        quantile: Annotated[
            float, Field(gt=0, le=1, description="The quantile of round times above which a client is slow, at first.")
        ] = 0.3,
        window: Annotated[Count, Field(description="Rounds between adjustments of that quantile.")] = 20,
    ) -> None:
        super().__init__(base)
        self.exploration, self.penalty, self.quantile, self.window = exploration, penalty, quantile, window

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.utility, self.duration, self.last = np.zeros((3, len(round.clients)))
        self.gained: list[float] = []
        """Each round's utility, over the last two windows."""

    def select(self, round: Round) -> Sequence[str]:
        rng, wanted, free = round.rng("select"), round.clients_per_round, round.available
        tried, new = free[self.last[free] > 0], free[self.last[free] == 0]
        share = max(self.exploration * _DECAY ** (round.number - 1), min(self.exploration, _LEAST_EXPLORATION))
        # Rounding at random keeps the share when clients are chosen one at a time.
        exploring = min(max(int(share * wanted + rng.random()), wanted - len(tried)), len(new))
        chosen = rng.choice(new, exploring, replace=False)
        if exploiting := wanted - exploring:
            scores = self.scores(tried, round.number)
            good = scores >= _CUT_OFF * np.sort(scores)[-exploiting]
            chosen = np.append(chosen, rng.choice(tried[good], exploiting, False, scores[good] / scores[good].sum()))
        self.last[chosen] = round.number  # one that never replies is tried, and of no utility
        return round.named(chosen)

    def scores(self, indices: NDArray[np.int64], number: int) -> NDArray[np.float64]:
        utility, duration = self.utility[indices], self.duration[indices]
        ceiling = np.quantile(utility, _CLIP, method="higher")
        scores = np.minimum(utility / (ceiling or 1), 1) + np.sqrt(0.1 * math.log(number) / self.last[indices])
        if self.duration.any():
            preferred = np.quantile(self.duration[self.duration > 0], self.quantile)
            scores *= (preferred / np.maximum(duration, preferred)) ** self.penalty
        return np.asarray(np.maximum(scores, 1e-300))

    def aggregate(self, updates: Updates) -> Weights | None:
        round, total = updates.round, 0.0
        for client, examples, loss in zip(updates.clients, updates.examples, updates.losses, strict=True):
            index = round.index_of(client)
            self.utility[index], self.duration[index] = examples * abs(loss or 0), round.durations[client]
            total += float(self.utility[index])
        self.gained.append(total)
        if len(self.gained) == 2 * self.window:
            if sum(self.gained[: self.window]) > sum(self.gained[self.window :]):
                self.quantile = min(self.quantile + _PACE, 1)
            del self.gained[: self.window]
        return super().aggregate(updates)
