"""A mixed-integer linear program, and the cuts that may be added to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

INTEGRALITY = 1e-6
FLOOR = 1e-6


class Cuts(NamedTuple):
    """Inequalities `matrix @ x <= limit` that every integer solution keeps."""

    matrix: Any
    """A scipy sparse array."""
    limit: Floats
    names: tuple[str, ...]

    def take(self, indices: Sequence[int]) -> "Cuts":
        rows = list(indices)
        return Cuts(self.matrix[rows], self.limit[rows], tuple(self.names[row] for row in rows))


@dataclass(frozen=True)
class Problem:
    """A mixed-integer linear program, with an optional pool of cuts.

    It optimises `objective @ x + offset`, subject to `row_lower <= matrix @ x <= row_upper` and `lower <= x <= upper`.
    `Problem.binary`, `read_mps` and `families` create one.

    Args:
        objective: Each variable's coefficient.
        matrix: The constraints, as a scipy sparse array.
        row_lower: Each constraint's lower bound, which may be infinite.
        row_upper: Each constraint's upper bound.
        lower: Each variable's lower bound.
        upper: Each variable's upper bound.
        is_integer: Whether each variable must be an integer.
        names: The variables' names.
        maximize: Whether to maximise rather than minimise.
        offset: A constant added to the objective.
        pool: The cuts that may be added at the root.
        budget: How many cuts of the pool are added.
        floor: The smallest drop in the LP's value that strong branching counts.
    """

    objective: Floats
    matrix: Any
    """A scipy sparse array."""
    row_lower: Floats
    row_upper: Floats
    lower: Floats
    upper: Floats
    is_integer: NDArray[np.bool_]
    names: tuple[str, ...]
    maximize: bool = True
    offset: float = 0.0
    pool: Cuts | None = None
    budget: int = 0
    """How many cuts of the pool are added."""
    floor: float = FLOOR
    """The least drop that strong branching counts, eta."""

    @classmethod
    def binary(cls, objective: Any, matrix: Any, limit: Any, names: Sequence[str] = ()) -> "Problem":
        """Create the problem of maximising `objective @ x` over binary x, subject to `matrix @ x <= limit`.

        The variables are called x1, x2 and so on, unless you give `names`.
        """
        gain, rows, limit = (
            np.asarray(objective, float),
            sparse.csr_array(matrix, dtype=float),
            np.asarray(limit, float),
        )
        count = len(gain)
        if rows.shape != (len(limit), count):
            raise ValueError(f"the matrix has shape {rows.shape}, for {len(limit)} limits and {count} variables")
        names = tuple(names) or tuple(f"x{number}" for number in range(1, count + 1))
        below = np.full(len(limit), -np.inf)
        return cls(gain, rows, below, limit, np.zeros(count), np.ones(count), np.ones(count, bool), names)

    @property
    def gain(self) -> Floats:
        """The objective, negated for a minimisation so that higher is always better."""
        return self.objective if self.maximize else -self.objective

    def stated(self, gain: float) -> float:
        """Convert a value of `gain` to the problem's own objective, with its sign and offset."""
        return (gain if self.maximize else -gain) + self.offset

    def with_cuts(self, cuts: Cuts) -> "Problem":
        """A copy of the problem with these cuts as constraints, and no pool."""
        return replace(
            self,
            matrix=sparse.vstack([self.matrix, cuts.matrix], format="csr"),
            row_lower=np.append(self.row_lower, np.full(len(cuts.limit), -np.inf)),
            row_upper=np.append(self.row_upper, cuts.limit),
            pool=None,
            budget=0,
        )
