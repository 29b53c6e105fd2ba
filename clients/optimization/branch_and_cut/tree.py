"""Branch-and-cut as Cheng and Basu 2026 count it: cuts at the root only, and the best bound first."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Floats, Problem
from fedsim.clients.optimization.branch_and_cut.relaxation import Bounds, Relaxation
from fedsim.clients.optimization.branch_and_cut.scores import BranchingScore, CutScore, Ties, efficacy, rounded, strong
from fedsim.clients.optimization.branch_and_cut.simplex import Solver

NODE_LIMIT = 100_000
_DOMINATED = 1e-7


@dataclass(frozen=True)
class Tree:
    nodes: int
    """The root, and two for each branching."""
    optimum: float | None
    """None where no integer solution was found."""
    x: Floats | None
    root_bound: float | None
    """The LP's value after the cuts."""
    cuts: tuple[str, ...]

    @property
    def branchings(self) -> int:
        return self.nodes // 2


class NodeLimit(RuntimeError):
    """The search stopped early. `tree` has its size and its best solution so far."""

    def __init__(self, tree: Tree, limit: int) -> None:
        super().__init__(f"the tree needs more than {limit:,} nodes. Raise node_limit, or try a smaller instance")
        self.tree = tree


def choose(node: Node, score: BranchingScore, ties: Ties = "lowest") -> int:
    """The index in `node.candidates` of the variable to branch on."""
    scores = rounded(score(node), len(node.candidates), "node.candidates")
    return int(np.flatnonzero(scores == scores.max())[0 if ties == "lowest" else -1])


def add_cuts(problem: Problem, score: CutScore = efficacy, solver: Solver = "scipy") -> tuple[Problem, tuple[str, ...]]:
    """The problem with the best cuts of its pool, and their names."""
    if problem.pool is None or not problem.budget or not problem.pool.names:
        return problem, ()
    root = Node(Relaxation(problem, solver))
    if root.gain == -math.inf:
        return problem, ()
    scores = rounded(score(root, problem.pool), len(problem.pool.names), "the cuts")
    chosen = problem.pool.take(sorted(np.argsort(-scores, kind="stable")[: problem.budget].tolist()))
    return problem.with_cuts(chosen), chosen.names


def solve(
    problem: Problem,
    branching: BranchingScore = strong,
    cuts: CutScore = efficacy,
    *,
    ties: Ties = "lowest",
    node_limit: int = NODE_LIMIT,
    seed: int = 0,
    solver: Solver = "scipy",
    watch: Callable[[Node, int], None] | None = None,
) -> Tree:
    """Solve a problem by branch-and-cut, with cuts only at the root and the best bound first.

    Args:
        problem: The problem to solve.
        branching: A function of a node that scores each of `node.candidates`. The highest score is branched on.
        cuts: A function of the root and the pool that scores each cut. The best `problem.budget` are added.
        ties: Whether the `lowest` or `highest` index wins among equal branching scores.
        node_limit: The most nodes in the tree.
        seed: The seed of each node's `rng`.
        solver: `scipy`, or `highspy`, which uses warm starts and needs the extra `mps`.
        watch: Called at each branching with the node and the chosen index in its candidates.

    Returns:
        The tree's `nodes`, the `optimum` and its solution `x`, the `root_bound`, and the names of the `cuts`.

    Raises:
        NodeLimit: If the tree needs more nodes. The exception's `tree` has the result so far.

    Examples:
        >>> from fedsim.clients.optimization.branch_and_cut import Problem, solve
        >>> tree = solve(Problem.binary(objective=[3, 2], matrix=[[2, 2]], limit=[3]))
        >>> tree.optimum, tree.x.tolist()
        (3.0, [1.0, 0.0])
    """
    tightened, added = add_cuts(problem, cuts, solver)
    root = Node(Relaxation(tightened, solver), seed=seed)
    best, x, nodes, age = -math.inf, None, 1, count()
    # An open node is kept as its bounds alone, since a hundred thousand solutions would fill the memory.
    open_nodes: list[tuple[float, int, float, int, tuple[Bounds, ...]]] = []

    def admit(node: Node) -> None:
        nonlocal best, x
        if node.gain <= best + _DOMINATED:
            return
        if len(node.candidates):
            heapq.heappush(open_nodes, (-round(node.gain, 9), next(age), node.gain, node.depth, node.bounds))
        else:
            best, x = node.gain, np.where(problem.is_integer, np.rint(node.x), node.x) + 0.0

    def so_far() -> Tree:
        optimum, bound = (None if gain == -math.inf else problem.stated(gain) for gain in (best, root.gain))
        return Tree(nodes, optimum, x, bound, added)

    admit(root)
    while open_nodes:
        _, _, gain, depth, bounds = heapq.heappop(open_nodes)
        if gain <= best + _DOMINATED:
            continue
        if nodes + 2 > node_limit:
            raise NodeLimit(so_far(), node_limit)
        node = Node(root.relaxation, bounds, seed, depth)
        chosen = choose(node, branching, ties)
        if watch:
            watch(node, chosen)
        nodes += 2
        for child in node.children(int(node.candidates[chosen])):
            admit(child)
    return so_far()
