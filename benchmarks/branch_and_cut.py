"""Every family's tree size beside its formula, and its optimum beside HiGHS's: python benchmarks/branch_and_cut.py"""

import sys
from functools import partial

from scipy.optimize import LinearConstraint, milp

from fedsim.clients.optimization.branch_and_cut import families, scores, solve
from fedsim.clients.optimization.branch_and_cut.formulas import known_size

BLOCKS = range(1, 8)
STRONG, NUDGED, CAPPED = (
    {"name": "strong"},
    {"name": "nudged", "by": 1e-6, "prefix": "y"},
    {"name": "capped", "at": 0.25},
)
ROWS = [
    ("close-cuts", STRONG, "efficacy", "lowest"),
    ("close-cuts", STRONG, "least-efficacy", "lowest"),
    ("misleading-cuts", STRONG, "efficacy", "lowest"),
    ("misleading-cuts", STRONG, "lp-improvement", "lowest"),
    ("branching", STRONG, "efficacy", "lowest"),
    ("scaled", STRONG, "efficacy", "lowest"),
    ("scaled", NUDGED, "efficacy", "lowest"),
    ("branching", CAPPED, "efficacy", "lowest"),
    ("branching", CAPPED, "efficacy", "highest"),
    *(("branching", {"name": "deviating", "blocks": k}, "efficacy", "lowest") for k in range(8)),
]


def by_highs(problem):
    rows = LinearConstraint(problem.matrix, ub=problem.row_upper)
    return -milp(-problem.objective, constraints=rows, bounds=(0, 1), integrality=1, options={"mip_rel_gap": 0}).fun


def main():
    problems = {(name, n): family(n) for name, family in families.FAMILIES.items() for n in BLOCKS}
    optima, misses = {key: by_highs(problem) for key, problem in problems.items()}, 0
    for family, branching, cuts, ties in ROWS:
        options = {name: value for name, value in branching.items() if name != "name"}
        policy = partial(getattr(scores, branching["name"]), **options), getattr(scores, cuts.replace("-", "_"))
        trees = {n: solve(problems[family, n], *policy, ties=ties) for n in BLOCKS}
        for n, tree in trees.items():
            is_on_formula = tree.nodes == known_size(family, n, branching, cuts, ties)
            misses += not is_on_formula or abs(tree.optimum - optima[family, n]) > 1e-6
        print(family, *branching.values(), cuts, ties, [tree.nodes for tree in trees.values()])
    print(f"{misses} of {len(ROWS) * len(BLOCKS)} trees miss their formula or the optimum.")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
