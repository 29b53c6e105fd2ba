"""A node of the tree, as a score sees it."""

import math
from functools import cached_property

import numpy as np

from fedsim.clients.optimization.branch_and_cut.problem import INTEGRALITY, Floats, Integers
from fedsim.clients.optimization.branch_and_cut.relaxation import Bounds, Relaxation


class Node:
    """A solved relaxation. What a score reads is computed when it first asks."""

    def __init__(self, relaxation: Relaxation, bounds: tuple[Bounds, ...] = (), seed: int = 0, depth: int = 0) -> None:
        self.relaxation, self.problem, self.seed, self.depth = relaxation, relaxation.problem, seed, depth
        self.bounds = bounds or ((),) * len(relaxation.solves)
        self._optima = [solve(each) for solve, each in zip(relaxation.solves, self.bounds, strict=True)]
        self.gain = math.fsum(optimum.gain for optimum in self._optima)
        """The LP's value, turned so that more is better. It is minus infinity where the node is infeasible."""

    @cached_property
    def x(self) -> Floats:
        """The LP's optimal vertex."""
        x = np.empty(len(self.problem.names))
        for columns, optimum in zip(self.relaxation.columns, self._optima, strict=True):
            x[columns] = optimum.x
        x.flags.writeable = False
        return x

    @cached_property
    def candidates(self) -> Integers:
        """The integer variables that are fractional in `x`. A branching score gives a number for each."""
        found = np.flatnonzero(self.problem.is_integer & (np.abs(self.x - np.rint(self.x)) > INTEGRALITY))
        found.flags.writeable = False
        return found

    @property
    def names(self) -> list[str]:
        """The names of the candidates."""
        return [self.problem.names[variable] for variable in self.candidates]

    @cached_property
    def drops(self) -> Floats:
        """For each candidate, how much the LP loses in the down and in the up child. Two solves a candidate."""
        drops = np.empty((len(self.candidates), 2))
        for row, variable in enumerate(self.candidates.tolist()):
            block, sides = self._split(variable)
            drops[row] = [self._optima[block].gain - self.relaxation.solves[block](side).gain for side in sides]
        drops.flags.writeable = False
        return drops

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that depends only on the seed and on this node's bounds."""
        branched = [(block, *bound) for block, bounds in enumerate(self.bounds) for bound in bounds]
        return np.random.default_rng([self.seed, *np.array(branched, float).view(np.uint32).ravel().tolist()])

    def children(self, variable: int) -> list["Node"]:
        block, sides = self._split(variable)
        before, after = self.bounds[:block], self.bounds[block + 1 :]
        return [Node(self.relaxation, (*before, side, *after), self.seed, self.depth + 1) for side in sides]

    def _split(self, variable: int) -> tuple[int, list[Bounds]]:
        block, index = int(self.relaxation.block_of[variable]), int(self.relaxation.index_in_block[variable])
        others = {each[0]: each for each in self.bounds[block]}
        _, low, high = others.pop(index, (index, self.problem.lower[variable], self.problem.upper[variable]))
        below = float(math.floor(self.x[variable]))
        sides = (index, float(low), below), (index, below + 1, float(high))
        return block, [tuple(sorted([*others.values(), side])) for side in sides]
