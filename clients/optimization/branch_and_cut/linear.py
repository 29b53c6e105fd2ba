"""A linear branching score that imitates strong branching, from features that cost no LP."""

from collections.abc import Sequence

import numpy as np

from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Floats
from fedsim.clients.optimization.branch_and_cut.scores import most_fractional, strong

FEATURES = ("fractionality", "fraction", "objective", "rows", "tight_rows", "coefficients")
_RIDGE = 1e-6


def features(node: Node) -> Floats:
    """A row for each candidate. Each column is divided by its largest size at this node."""
    problem, variables = node.problem, node.candidates
    sizes, activity = abs(problem.matrix)[:, variables], problem.matrix @ node.x
    is_tight = np.minimum(activity - problem.row_lower, problem.row_upper - activity) < 1e-6
    present = sizes.sign()
    by_rows = present.sum(axis=0), is_tight.astype(float) @ present, sizes.sum(axis=0)
    found = np.column_stack([most_fractional(node), node.x[variables] % 1, problem.gain[variables], *by_rows])
    return np.asarray(found / np.maximum(np.abs(found).max(axis=0), 1e-12))


def labelled(node: Node) -> Floats:
    """`features`, with the root of each strong-branching score, as a share of the best, in a last column.

    A score only ranks the candidates of one node, so each column has the node's mean taken off.
    """
    scores = strong(node)
    shares = np.isinf(scores) if np.isinf(scores).any() else np.sqrt(scores / scores.max())
    rows = np.column_stack([features(node), shares])
    return np.asarray(rows - rows.mean(axis=0))


def fit(nodes: Sequence[Floats]) -> Floats:
    """Least squares on the output of `labelled`."""
    rows = np.concatenate(nodes)
    x, y = rows[:, :-1], rows[:, -1]
    return np.asarray(np.linalg.solve(x.T @ x + _RIDGE * len(y) * np.eye(len(FEATURES)), x.T @ y), float)


def linear(node: Node, weights: Sequence[float]) -> Floats:
    if len(weights) != len(FEATURES):
        raise ValueError(f"the linear score needs {len(FEATURES)} weights, for {', '.join(FEATURES)}")
    return np.asarray(features(node) @ np.asarray(weights))
