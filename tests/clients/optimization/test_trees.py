"""The branch-and-cut engine, its families and its scores."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from fedsim.clients.optimization.branch_and_cut import (
    Node,
    NodeLimit,
    Problem,
    appraise,
    families,
    gomory_cuts,
    scores,
    solve,
)
from fedsim.clients.optimization.branch_and_cut.relaxation import Relaxation

# The family, the options of `solve`, and the nodes at 1, 2 and 3 blocks.
ROWS = {
    "tight cuts": ("close-cuts", {}, [1, 1, 1]),
    "loose cuts": ("close-cuts", {"cuts": scores.least_efficacy}, [3, 7, 15]),
    "loose cuts, at random": ("close-cuts", {"cuts": scores.least_efficacy, "branching": scores.random}, [3, 7, 15]),
    "efficacy": ("misleading-cuts", {}, [3, 5, 7]),
    "lp improvement": ("misleading-cuts", {"cuts": scores.lp_improvement}, [3, 7, 15]),
    "strong": ("branching", {}, [3, 5, 7]),
    "scaled": ("scaled", {}, [3, 5, 7]),
    "scaled and nudged": ("scaled", {"branching": scores.nudged}, [7, 23, 63]),
    "capped": ("branching", {"branching": scores.capped}, [3, 5, 7]),
    "capped, highest": ("branching", {"branching": scores.capped, "ties": "highest"}, [7, 19, 43]),
}


def by_highs(problem):
    rows = LinearConstraint(problem.matrix, problem.row_lower, problem.row_upper)
    bounds, options = Bounds(problem.lower, problem.upper), {"mip_rel_gap": 0}
    found = milp(-problem.gain, constraints=rows, bounds=bounds, integrality=problem.is_integer, options=options)
    return problem.stated(-found.fun) if found.success else None


def root_of(problem, solver="scipy"):
    return Node(Relaxation(problem, solver))


def integer_points(problem):
    ranges = [range(int(low), int(high) + 1) for low, high in zip(problem.lower, problem.upper, strict=True)]
    points = np.array(list(itertools.product(*ranges)), float)
    activity = points @ problem.matrix.T
    return points[((activity >= problem.row_lower) & (activity <= problem.row_upper)).all(axis=1)]


def random_problem(seed, continuous):
    """Five variables in [-1, 2] under three rows, of which some are ranges or equations."""
    rng = np.random.default_rng(seed)
    matrix = sparse.csr_array(rng.integers(-4, 8, (3, 5)) * (rng.random((3, 5)) < 0.8), dtype=float)
    upper = rng.integers(0, 12, 3).astype(float)
    lower, is_integer = upper - rng.choice([0, 3, np.inf, np.inf], 3), np.arange(5) >= continuous
    objective, names = rng.integers(-9, 10, 5).astype(float), tuple("abcde")
    return Problem(objective, matrix, lower, upper, -np.ones(5), np.full(5, 2.0), is_integer, names, seed % 2 == 0, 1.5)


@pytest.mark.parametrize("row", ROWS)
def test_tree_sizes_and_optima(row):
    family, options, sizes = ROWS[row]
    for blocks, size in enumerate(sizes, start=1):
        problem = families.FAMILIES[family](blocks)
        tree = solve(problem, **options)
        assert tree.nodes == size
        assert tree.optimum == pytest.approx(blocks if "cuts" in family else blocks * (4 * blocks + 1))
        assert problem.objective @ tree.x == pytest.approx(tree.optimum)
    assert tree.optimum == pytest.approx(by_highs(problem))


@pytest.mark.parametrize(("k", "size"), [(0, 7), (1, 15), (2, 27), (3, 43)])
def test_k_deviations_differ_from_strong_branching_at_k_nodes(k, size):
    found = appraise(families.branching(3), partial(scores.deviating, blocks=k))
    assert (found.tree.nodes, found.expert.nodes, found.deviations) == (size, 7, k)
    assert found.agreement == pytest.approx(1 - k / 3)


def test_a_policy_that_always_has_the_top_score_builds_the_large_tree():
    found = appraise(families.scaled(3), scores.nudged)
    assert (found.agreement, found.deviations, found.tree.nodes) == (1, 3, 63)


def test_scores_by_hand():
    problem = families.misleading_cuts(1)
    root = root_of(problem)
    assert (root.gain, *root.x) == pytest.approx([2.5, 0.1, 0.5, 0.5, 0.5])
    assert scores.lp_improvement(root, problem.pool) == pytest.approx([1.0, 0.4])
    assert scores.efficacy(root, problem.pool) == pytest.approx([0.1, 0.4 / 2])
    assert scores.most_fractional(root) == pytest.approx([0.1, 0.5, 0.5, 0.5])
    assert scores.strong(root)[0] == np.inf

    root = root_of(families.branching(2))  # W = 4: z drops 4 and 1.5, and a y one half each way
    assert root.names[:4] == ["z_1", "y1_1", "y2_1", "y3_1"]
    assert scores.strong(root)[:4] == pytest.approx([6, 0.25, 0.25, 0.25])


def test_the_better_bound_gives_the_larger_tree():
    close, misleading = families.close_cuts(2), families.misleading_cuts(2)
    assert [solve(close, cuts=cuts).root_bound for cuts in (scores.efficacy, scores.least_efficacy)] == pytest.approx(
        [2, 2.01]
    )
    assert solve(misleading, cuts=scores.lp_improvement).root_bound == pytest.approx(3)
    assert solve(misleading).root_bound == pytest.approx(4.2)


@pytest.mark.parametrize("family", [families.close_cuts, families.misleading_cuts])
def test_no_cut_of_a_family_removes_an_integer_point(family):
    problem = family(1)
    points = integer_points(problem)
    assert len(points) == 4
    assert (points @ problem.pool.matrix.T <= problem.pool.limit).all()


@settings(max_examples=15)
@given(
    st.integers(0, 10**6), st.integers(0, 2), st.sampled_from([scores.strong, scores.most_fractional, scores.random])
)
def test_any_problem_has_the_optimum_of_highs_with_gomory_cuts_too(seed, continuous, branching):
    pytest.importorskip("highspy")
    problem = random_problem(seed, continuous)
    optimum = by_highs(problem)
    expected = None if optimum is None else pytest.approx(optimum, abs=1e-5)
    assert solve(problem, scores.most_fractional).optimum == expected
    assert solve(replace(problem, pool=gomory_cuts(problem), budget=3), branching, solver="highspy").optimum == expected


def test_gomory_cuts_remove_the_vertex_and_no_integer_point():
    pytest.importorskip("highspy")
    made = 0
    for problem in map(partial(random_problem, continuous=0), range(30)):
        cuts = gomory_cuts(problem)
        assert (integer_points(problem) @ cuts.matrix.T <= cuts.limit + 1e-9).all()
        assert (scores.efficacy(root_of(problem, "highspy"), cuts) > 1e-6).all()
        made += len(cuts.names)
    assert made > 20


def test_a_warm_solve_does_not_depend_on_the_solves_before_it():
    pytest.importorskip("highspy")
    pairs = np.array([np.isin(range(7), pair) for pair in itertools.combinations(range(7), 2) if sum(pair) % 3])
    problem = Problem.binary(np.ones(7), pairs, np.ones(len(pairs)))  # many vertices tie

    def vertices(branching):
        seen = []
        solve(problem, branching, solver="highspy", watch=lambda node, _: seen.append(node.x.tolist()))
        return seen

    def after_looking_ahead(node):
        scores.strong(node)
        return scores.most_fractional(node)

    assert vertices(after_looking_ahead) == vertices(scores.most_fractional) != []


def test_the_node_limit_stops_with_the_tree_so_far():
    with pytest.raises(NodeLimit, match=r"more than 10 nodes\. Raise node_limit") as caught:
        solve(families.scaled(2), scores.nudged, node_limit=10)
    assert caught.value.tree.nodes == 9
    assert solve(families.branching(2), node_limit=5).nodes == 5


def test_a_row_with_no_variable_can_make_a_problem_infeasible():
    assert solve(Problem.binary([1, 1], [[1, 0], [0, 0]], [1, -1])).optimum is None
    assert solve(Problem.binary([1, 1], [[2, 0], [0, 0]], [1, 0])).x.tolist() == [0, 1]


@pytest.mark.parametrize(("given", "message"), [([1.0], "shape"), ([np.nan] * 4, "NaN"), ("high", "a str")])
def test_a_bad_score_is_refused(given, message):
    with pytest.raises(ValueError, match=f"gave {message}.*Return a number for each of node.candidates"):
        solve(families.branching(1), lambda node: given)
