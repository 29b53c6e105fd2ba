"""A pool of cuts for any problem: Gomory's mixed-integer cuts at the root's optimal basis."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from fedsim.clients.optimization.branch_and_cut.problem import Cuts, Floats, Problem
from fedsim.clients.optimization.branch_and_cut.simplex import WarmSimplex, load_highspy

MOST_CUTS = 200
_LEAST_FRACTION = 0.01
_ZERO = 1e-11
_WIDEST_RANGE = 1e6
"""The largest ratio between a cut's coefficients. Beyond it, rounding can cut off an integer point."""


def gomory_cuts(problem: Problem) -> Cuts:
    """One cut for each clearly fractional basic variable, named after it, the most fractional first."""
    rows, count = problem.matrix.shape
    simplex, made = WarmSimplex(problem), {}
    if simplex.root is not None and rows:
        # With the rows' activities as further variables, the program reads [A, -I] v = 0 within bounds.
        system = sparse.hstack([problem.matrix, -sparse.eye_array(rows)], format="csc")
        value = np.append(simplex.root, problem.matrix @ simplex.root)
        lower, upper = np.append(problem.lower, problem.row_lower), np.append(problem.upper, problem.row_upper)
        statuses = [*simplex.basis.col_status, *simplex.basis.row_status]
        is_basic = np.array([status == load_highspy().HighsBasisStatus.kBasic for status in statuses])
        side = np.where(np.abs(value - lower) <= np.abs(value - upper), 1.0, -1.0)
        bound = np.where(side > 0, lower, upper)
        is_integer = np.append(problem.is_integer, np.zeros(rows, bool))
        is_whole = is_integer & (bound == np.rint(bound))
        basic = np.flatnonzero(is_basic)
        factors, off = splu(system[:, basic]), np.abs(value - np.rint(value))[basic] * is_integer[basic]
        for index in np.argsort(-off, kind="stable")[: min(MOST_CUTS, (off >= _LEAST_FRACTION).sum())]:
            tableau = system.T @ factors.solve(np.eye(1, rows, index)[0], trans="T")
            tableau[is_basic | (lower == upper) | (np.abs(tableau) < _ZERO)] = 0
            if not np.isfinite(bound[tableau != 0]).all():
                continue
            weights = side * _mixed_integer(side * tableau, is_whole, value[basic[index]] % 1)
            limit = -1 - float(weights @ np.where(tableau != 0, bound, 0))
            if cut := _cleaned(-weights[:count] - problem.matrix.T @ weights[count:], limit, problem):
                made[f"gomory_{problem.names[basic[index]]}"] = cut
    matrix = np.reshape([terms for terms, _ in made.values()], (len(made), count))
    return Cuts(sparse.csr_array(matrix), np.array([limit for _, limit in made.values()], float), tuple(made))


def _mixed_integer(row: Floats, is_whole: np.ndarray, fraction: float) -> Floats:
    """For x + row @ t = b with t >= 0 and x whole, the g of the valid g @ t >= 1. `fraction` is that of b."""
    of_whole = np.minimum(row % 1 / fraction, (1 - row % 1) / (1 - fraction))
    return np.where(is_whole, of_whole, np.maximum(row / fraction, -row / (1 - fraction)))


def _cleaned(terms: Floats, limit: float, problem: Problem) -> tuple[Floats, float] | None:
    """Scale a cut to 1, move its tiny terms to their variables' bounds, and add a little slack against rounding."""
    if (scale := np.abs(terms).max()) < _ZERO:
        return None
    terms, limit = terms / scale, limit / scale
    terms[np.abs(terms) < _ZERO] = 0
    tiny = np.flatnonzero((terms != 0) & (np.abs(terms) < 1 / _WIDEST_RANGE))
    limit -= terms[tiny] @ np.where(terms > 0, problem.lower, problem.upper)[tiny]
    terms[tiny] = 0
    return (terms, limit + 1e-10 * max(1, abs(limit))) if np.isfinite(limit) else None
