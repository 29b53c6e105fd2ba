"""Newton's method on a concave log-likelihood, and what it shows of a model that has no single best fit."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedsim import RunError
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.likelihoods import Likelihood
from fedsim.strategies.statistics.base import Asking

_MOST_STEPS = 200
_TOLERANCE = 1e-9
"""The fit ends when a step moves the rows' linear predictors by less than this, as a root mean square."""
_SINGULAR = 1e-10
_VANISHED = 1e-8


class NoBestFit(Exception):
    def __init__(self, sizes: Floats, least: float) -> None:
        """`sizes` says how much each term contributes to the problem."""
        self.terms: NDArray[np.intp] = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= least)]


class Constant(NoBestFit):
    """The likelihood does not depend on these terms."""


class Collinear(NoBestFit):
    """The likelihood does not depend on some combination of these terms."""


class Separated(NoBestFit):
    """The likelihood rises without bound along some combination of these terms."""


def maximise(
    evaluate: Callable[[Floats], Asking[Likelihood | None]], start: Floats
) -> Asking[tuple[Floats, Likelihood]]:
    """The best coefficients, and the likelihood there. `evaluate` gives None where the likelihood overflows."""
    coefficients, first = start, (yield from evaluate(start))
    if first is None:
        raise RunError("the likelihood overflows at its start. Rescale the label and the offset.")
    _require_identified(first)
    here, step = first, solve(first.information, first.score)
    for _ in range(_MOST_STEPS):
        size = float(step @ first.information @ step)
        if size < _TOLERANCE**2 * first.weight:
            return coefficients + step, here
        if step @ here.information @ step < _VANISHED * min(size, 1):
            sizes = np.abs(step) * np.sqrt(np.diag(first.information))
            raise Separated(sizes, 0.05 * sizes.max())
        there = yield from evaluate(coefficients + step)
        if there is None or there.value < here.value - 1e-12 * (1 + abs(here.value)):
            step = step / 2
        else:
            coefficients, here, step = coefficients + step, there, solve(there.information, there.score)
    raise RunError(f"the fit has not converged in {_MOST_STEPS} steps. Drop columns, or set strategy.ridge.")


def solve(information: Floats, right: Floats) -> Floats:
    """Solve a system after scaling it to a unit diagonal, so that the columns' units cost no precision."""
    scale = np.sqrt(np.diag(information).clip(min=1e-300))
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    inverse = (vectors / values.clip(min=1e-16)) @ vectors.T / np.outer(scale, scale)
    return np.asarray(inverse @ right)


def _require_identified(first: Likelihood) -> None:
    diagonal = np.diag(first.information)
    if (is_constant := diagonal <= _SINGULAR * first.weight).any():
        raise Constant(is_constant.astype(np.float64), 1)
    values, vectors = np.linalg.eigh(first.information / np.sqrt(np.outer(diagonal, diagonal)))
    if values[0] < _SINGULAR:
        raise Collinear(np.linalg.norm(vectors[:, values < _SINGULAR], axis=1), 1e-4)
