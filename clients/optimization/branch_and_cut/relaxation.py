"""A problem's linear relaxation, solved block by block, with each answer remembered."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedsim.clients.optimization.branch_and_cut.problem import Floats, Integers, Problem
from fedsim.clients.optimization.branch_and_cut.simplex import Solver, WarmSimplex, cold_simplex

Bounds = tuple[tuple[int, float, float], ...]
"""A block's branched variables in order, each as its index in the block and its lower and upper bound."""

_MOST_BLOCKS = 64
_REMEMBERED_BYTES = 64 * 1024**2


class Optimum(NamedTuple):
    gain: float
    """Minus infinity where the block is infeasible."""
    x: Floats


class Relaxation:
    """Variables that share no row are separate programs. A branch changes one, and equal blocks share their solves."""

    def __init__(self, problem: Problem, solver: Solver = "scipy") -> None:
        self.problem, self.solver, rows = problem, solver, problem.matrix.tocsr()
        count = rows.shape[1]
        _, labels = connected_components(sparse.block_array([[None, rows.T], [rows, None]]), directed=False)
        # A row with no variable goes to the first block, where it can still make the problem infeasible.
        labels = np.where(labels <= labels[:count].max(), labels % _MOST_BLOCKS, 0)
        self.block_of: Integers = labels[:count]
        self.columns = [np.flatnonzero(self.block_of == block) for block in range(self.block_of.max() + 1)]
        self.index_in_block = np.zeros(count, np.int64)
        self.solves: list[Callable[[Bounds], Optimum]] = []
        known: dict[tuple[bytes, ...], Callable[[Bounds], Optimum]] = {}
        for block, columns in enumerate(self.columns):
            self.index_in_block[columns] = np.arange(len(columns))
            part = _part(problem, rows, np.flatnonzero(labels[count:] == block), columns)
            numbers = part.objective, part.row_lower, part.row_upper, part.lower, part.upper
            key = tuple(
                each.tobytes() for each in (*numbers, part.matrix.data, part.matrix.indices, part.matrix.indptr)
            )
            if key not in known:
                known[key] = _remembering(part, solver, _REMEMBERED_BYTES // len(self.columns))
            self.solves.append(known[key])


def _part(problem: Problem, matrix: sparse.csr_array, rows: Integers, columns: Integers) -> Problem:
    by_column = {name: getattr(problem, name)[columns] for name in ("objective", "lower", "upper", "is_integer")}
    by_row = {name: getattr(problem, name)[rows] for name in ("row_lower", "row_upper")}
    return replace(problem, matrix=matrix[rows][:, columns], **by_column, **by_row)


def _remembering(block: Problem, solver: Solver, memory: int) -> Callable[[Bounds], Optimum]:
    simplex = WarmSimplex(block) if solver == "highspy" else cold_simplex(block)
    gain, infeasible = block.gain, Optimum(-math.inf, np.full(len(block.gain), np.nan))

    @lru_cache(maxsize=max(16, memory // (8 * len(gain) + 1000)))
    def solve(bounds: Bounds) -> Optimum:
        lower, upper = block.lower.copy(), block.upper.copy()
        for index, low, high in bounds:
            lower[index], upper[index] = low, high
        x = None if (lower > upper).any() else simplex(lower, upper)
        # A solver may step over a bound by its tolerance, and a branch on that variable would change nothing.
        return infeasible if x is None else Optimum(float(gain @ x), x.clip(lower, upper))

    return solve
