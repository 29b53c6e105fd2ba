"""Vertex solutions of one linear program under changing bounds. Nothing here rounds, tightens or adds a cut."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from fedsim.clients.optimization.branch_and_cut.problem import Floats, Problem
from fedsim.toolkit.options import import_optional

Solver = Literal["scipy", "highspy"]
Simplex = Callable[[Floats, Floats], Floats | None]
"""From lower and upper bounds to an optimal vertex, or to None where there is no feasible point."""

UNBOUNDED = "its linear relaxation is unbounded. Give the variables bounds"


class Unsolvable(ValueError):
    """A linear program has no finite optimum, or the solver gave up on it."""


def load_highspy() -> Any:
    return import_optional("highspy", "branch-and-cut on MPS files", extra="mps")


def cold_simplex(problem: Problem) -> Simplex:
    """SciPy's dual simplex, from scratch each time."""
    sides, limits = (
        sparse.vstack([problem.matrix, -problem.matrix]).tocsr(),
        np.append(problem.row_upper, -problem.row_lower),
    )
    rows = np.flatnonzero(np.isfinite(limits))
    sides, limits = sides[rows], limits[rows]

    def solve(lower: Floats, upper: Floats) -> Floats | None:
        bounds = np.column_stack([lower, upper])
        found = linprog(-problem.gain, sides, limits, bounds=bounds, method="highs-ds", options={"presolve": False})
        if found.status not in (0, 2):
            raise Unsolvable(UNBOUNDED if found.status == 3 else f"the LP solver stopped: {found.message}")
        return None if found.status else np.asarray(found.x)

    return solve


class WarmSimplex:
    """HiGHS, always from the root's basis: with any other start, an answer would depend on the solves before it."""

    def __init__(self, problem: Problem) -> None:
        highspy = load_highspy()
        self.status, self.highs = highspy.HighsModelStatus, highspy.Highs()
        for option, value in {"output_flag": False, "presolve": "off", "solver": "simplex"}.items():
            self.highs.setOptionValue(option, value)
        program, rows = highspy.HighsLp(), problem.matrix.tocsc()
        program.num_row_, program.num_col_ = rows.shape
        program.col_cost_, program.col_lower_, program.col_upper_ = -problem.gain, problem.lower, problem.upper
        program.row_lower_, program.row_upper_ = problem.row_lower, problem.row_upper
        program.a_matrix_.start_, program.a_matrix_.index_, program.a_matrix_.value_ = (
            rows.indptr,
            rows.indices,
            rows.data,
        )
        if self.highs.passModel(program) == highspy.HighsStatus.kError:
            raise Unsolvable("the LP solver refuses its numbers. Look for a huge or missing coefficient")
        self.columns = np.arange(rows.shape[1], dtype=np.int32)
        self.root = self._run()
        self.basis = self.highs.getBasis()

    def __call__(self, lower: Floats, upper: Floats) -> Floats | None:
        if self.root is None:
            return None
        self.highs.clearSolver()
        self.highs.changeColsBounds(len(self.columns), self.columns, lower, upper)
        self.highs.setBasis(self.basis)
        return self._run()

    def _run(self) -> Floats | None:
        self.highs.run()
        status = self.highs.getModelStatus()
        if status == self.status.kOptimal:
            return np.array(self.highs.getSolution().col_value)
        if status == self.status.kInfeasible:
            return None
        stopped = f"the LP solver stopped: {self.highs.modelStatusToString(status)}"
        raise Unsolvable(UNBOUNDED if status == self.status.kUnbounded else stopped)
