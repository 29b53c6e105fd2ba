"""Instances whose tree sizes are known exactly. Each is independent copies of one block of binary variables.

`close-cuts` follows Theorem 4.3 of Cheng and Basu 2026. The others are our own, and show the paper's separations.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from fedsim.clients.optimization.branch_and_cut.problem import Cuts, Problem

MOST_BLOCKS = 64

Terms = Mapping[str, float]
Row = tuple[Terms, float]

_Y = {"y1": 1.0, "y2": 1.0, "y3": 1.0}
_TRIANGLE: list[Row] = [({"y1": 1, "y2": 1}, 1), ({"y1": 1, "y3": 1}, 1), ({"y2": 1, "y3": 1}, 1)]


def close_cuts(blocks: int, epsilon: float = 0.01) -> Problem:
    """A problem with two sets of cuts whose LP values differ by at most `epsilon`.

    One set solves the root, and the other prunes nothing. `blocks` is the number of copies, from 1 to 64.
    """
    slack = min(0.25, epsilon / max(blocks, 1))
    if slack < 1e-5:
        raise ValueError("epsilon / blocks must be at least 1e-5, or the loose cuts' vertices pass as integral")
    return _copies(blocks, _Y, _TRIANGLE, {"tight": (_Y, 1), "loose": (_Y, 1 + slack)})


def misleading_cuts(blocks: int) -> Problem:
    """A problem of `blocks` copies, where the cuts that improve the LP most give the larger tree.

    Those cuts leave bare triangles. The weaker ones let one branching solve a block.
    """
    pool: dict[str, Row] = {"bound": ({"z": 1}, 0), "link": (_Y | {"z": -1}, 1)}
    return _copies(blocks, {"z": 10} | _Y, [*_TRIANGLE, ({"z": 10}, 1)], pool)


def branching(blocks: int) -> Problem:
    """A problem of `blocks` copies, where branching on z solves a block, but branching on a y keeps both children."""
    weight = 2 * blocks
    rows: list[Row] = [*_TRIANGLE, ({"z": 2, "p": 1}, 2), (_Y | {"z": 1}, 2)]
    return _copies(blocks, {"z": 2 * weight, "p": weight + 1} | _Y, rows, {})


def scaled(blocks: int) -> Problem:
    """The family `branching`, with every drop below strong branching's floor, so that all scores tie.

    The floor is raised instead of shrinking the objective, which would upset the LP solver.
    """
    return replace(branching(blocks), floor=2 * blocks + 1)


FAMILIES: dict[str, Callable[[int], Problem]] = {
    "close-cuts": close_cuts,
    "misleading-cuts": misleading_cuts,
    "branching": branching,
    "scaled": scaled,
}


def _copies(blocks: int, objective: Terms, rows: Sequence[Row], pool: Mapping[str, Row]) -> Problem:
    if not 1 <= blocks <= MOST_BLOCKS:
        raise ValueError(f"a family has 1 to {MOST_BLOCKS} blocks, not {blocks}")

    def repeated(rows: Sequence[Row]) -> tuple[sparse.csr_array, np.ndarray]:
        block = sparse.csr_array([[float(terms.get(name, 0)) for name in objective] for terms, _ in rows])
        return sparse.block_diag([block] * blocks, format="csr"), np.tile([float(limit) for _, limit in rows], blocks)

    def numbered(names: Mapping[str, object]) -> tuple[str, ...]:
        return tuple(f"{name}_{block}" for block in range(1, blocks + 1) for name in names)

    problem = Problem.binary(np.tile(list(objective.values()), blocks), *repeated(rows), numbered(objective))
    return (
        replace(problem, pool=Cuts(*repeated(list(pool.values())), numbered(pool)), budget=blocks) if pool else problem
    )
