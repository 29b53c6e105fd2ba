"""A policy's tree beside the expert's, and how well the policy imitates the expert."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Problem
from fedsim.clients.optimization.branch_and_cut.scores import BranchingScore, CutScore, Ties, efficacy, rounded, strong
from fedsim.clients.optimization.branch_and_cut.tree import NodeLimit, Tree, choose, solve


@dataclass(frozen=True)
class Appraisal:
    tree: Tree
    expert: Tree
    """The tree of efficacy and strong branching."""
    is_complete: bool
    """False where a tree stopped at the node limit, so that its size is only a lower bound."""
    agreed: int
    """The expert's branchings at which the policy picks a variable with the top strong-branching score."""
    deviations: int
    """The expert's branchings at which it picks another variable than the expert, also one that ties with it."""

    @property
    def agreement(self) -> float | None:
        """Imitation accuracy. None where the expert never branches."""
        return self.agreed / self.expert.branchings if self.expert.branchings else None


def appraise(
    problem: Problem, branching: BranchingScore, cuts: CutScore = efficacy, *, ties: Ties = "lowest", **options: Any
) -> Appraisal:
    """Compare a policy's tree with the expert's, and measure how well the policy imitates the expert.

    The expert selects cuts by efficacy and uses strong branching. Agreement is counted on the expert's nodes, as in
    imitation learning.

    Args:
        problem: The problem to solve.
        branching: The policy's branching score.
        cuts: The policy's cut score.
        ties: Whether the `lowest` or `highest` index wins among the policy's equal scores.
        **options: Further arguments of `solve`.

    Returns:
        The policy's `tree`, the `expert` tree, `agreement` and `deviations`. `is_complete` is False if a tree stopped
        at the node limit.

    Examples:
        >>> from fedsim.clients.optimization.branch_and_cut import appraise, families, scores
        >>> found = appraise(families.scaled(2), scores.nudged)
        >>> found.tree.nodes, found.expert.nodes, found.agreement
        (23, 5, 1.0)
    """
    picks: list[tuple[bool, bool]] = []

    def ask_policy(node: Node, experts: int) -> None:
        scores, own = rounded(strong(node), len(node.candidates), ""), choose(node, branching, ties)
        picks.append((scores[own] == scores[experts], own != experts))

    def grown(**settings: Any) -> tuple[Tree, bool]:
        try:
            return solve(problem, **settings, **options), True
        except NodeLimit as limit:
            return limit.tree, False

    expert, is_whole = grown(watch=ask_policy)
    is_expert = (branching, cuts, ties) == (strong, efficacy, "lowest")
    tree, is_complete = (expert, is_whole) if is_expert else grown(branching=branching, cuts=cuts, ties=ties)
    agreed, deviations = np.reshape(picks, (-1, 2)).sum(axis=0)
    return Appraisal(tree, expert, is_whole and is_complete, int(agreed), int(deviations))
