"""The clients that may be chosen, without a list of them all."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.data.indices import Indices

LISTED_AT_MOST = 10_000
"""In a larger population, clients are tried at random until enough are free."""


class Candidates:
    """Those of a population for which `are_free` holds. Counting and drawing look at few more than are wanted."""

    def __init__(self, population: int, are_free: Callable[[Indices], NDArray[np.bool_]]) -> None:
        self._population = population
        self._are_free = are_free

    @cached_property
    def indices(self) -> Indices:
        return np.flatnonzero(self._are_free(np.arange(self._population)))

    def among(self, indices: Indices) -> NDArray[np.bool_]:
        return self._are_free(indices)

    def count(self, at_most: int) -> int:
        found, start = 0, 0
        while found < at_most and start < self._population:
            end = min(2 * (start + at_most) + 64, self._population)
            found, start = found + int(np.count_nonzero(self._are_free(np.arange(start, end)))), end
        return min(found, at_most)

    def draw(self, rng: np.random.Generator, count: int) -> Indices:
        """Uniformly, and without replacement."""
        tries = 2 * count + 64
        while self._population > LISTED_AT_MOST and tries <= self._population // 4:
            tried = rng.choice(self._population, tries, replace=False)
            if len(free := tried[self._are_free(tried)]) >= count:
                return free[:count]
            tries *= 4
        return rng.choice(self.indices, count, replace=False)
