"""Branching scores and cut scores. The highest wins, and a tie goes to the lowest index."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Cuts, Floats
from fedsim.clients.optimization.branch_and_cut.relaxation import Relaxation

BranchingScore = Callable[[Node], ArrayLike]
"""Gives a number for each of `node.candidates`."""
CutScore = Callable[[Node, Cuts], ArrayLike]
"""Gives a number for each cut, from the root."""
Ties = Literal["lowest", "highest"]


class BadScore(ValueError):
    """A score gave something other than a number for each choice."""


def rounded(values: Any, count: int, of: str) -> Floats:
    """Check scores and round them to 9 decimals, so that a solver's last digit cannot break a tie."""
    try:
        scores = np.asarray(values.detach() if hasattr(values, "detach") else values, float)
    except (TypeError, ValueError):
        raise BadScore(f"the score gave a {type(values).__name__}. Return a number for each of {of}") from None
    if scores.shape != (count,):
        raise BadScore(f"the score gave shape {scores.shape}. Return a number for each of {of}, here {count}")
    if np.isnan(scores).any():
        raise BadScore(f"the score gave NaN. Return a number for each of {of}")
    with np.errstate(over="ignore"):
        return np.where(np.abs(scores) < 1e7, scores.round(9), scores)


def strong(node: Node) -> Floats:
    """Strong branching: max(down, eta) * max(up, eta), which is infinite where a child is infeasible."""
    return np.asarray(np.maximum(node.drops, node.problem.floor).prod(axis=1))


def most_fractional(node: Node) -> Floats:
    """Each candidate's distance from the nearest integer."""
    return np.asarray(0.5 - np.abs(node.x[node.candidates] % 1 - 0.5))


def random(node: Node) -> Floats:
    """A random score for each candidate, fixed by the seed and the node."""
    return node.rng.random(len(node.candidates))


def nudged(node: Node, by: float = 1e-6, prefix: str = "y") -> Floats:
    """Strong branching with a tiny error on the variables whose names start with `prefix`."""
    return strong(node) + np.array([by * name.startswith(prefix) for name in node.names], np.float64)


def capped(node: Node, at: Annotated[float, Field(gt=0)] = 0.25) -> Floats:
    """Strong branching with scores capped at `at`, so that large scores tie."""
    return np.minimum(strong(node), at)


def deviating(node: Node, blocks: Annotated[int, Field(ge=0)] = 3) -> Floats:
    """On the `branching` family: strong branching's choice, except for a y in each of the first `blocks` blocks."""
    variables = [name.rpartition("_") for name in node.names]
    if not all(block.isdecimal() for _, _, block in variables):
        raise BadScore("the score `deviating` needs variables that are named as in the families. Choose another")
    first = variables[0][2]
    wanted = "y" if int(first) <= blocks else "z"
    return np.array([(block == first) * (1.0 + kind.startswith(wanted)) for kind, _, block in variables])


def efficacy(root: Node, cuts: Cuts) -> Floats:
    """The distance by which a cut removes the root's optimum: (a.x - b) / |a|."""
    norms = np.sqrt(cuts.matrix.power(2).sum(axis=1))
    return np.asarray((cuts.matrix @ root.x - cuts.limit) / np.maximum(norms, 1e-300))


def least_efficacy(root: Node, cuts: Cuts) -> Floats:
    """Minus the efficacy. It picks the looser of two nearly equal cuts, as a score with a small error might."""
    return -efficacy(root, cuts)


def lp_improvement(root: Node, cuts: Cuts) -> Floats:
    """The drop in the LP's value when each cut alone is added."""
    alone = (root.problem.with_cuts(cuts.take([index])) for index in range(len(cuts.limit)))
    return np.array([root.gain - Node(Relaxation(each, root.relaxation.solver)).gain for each in alone])
