"""Branch-and-cut as a scenario, and its MPS files."""

import gzip
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fedsim.clients.optimization.branch_and_cut import Problem, families, read_mps, solve
from fedsim.clients.optimization.branch_and_cut.linear import fit, labelled
from fedsim.clients.optimization.branch_and_cut.mps import family_mps
from fedsim.testing import check_strategy

from reader import follow
from support import read_csv, refusal_of, run_of, write

pytest.importorskip("highspy")

PAPER = "papers/branch-and-cut"
SMALL = {"data.options.blocks": 2}
# Minimise 10 - 5x - 4y with 6x + 4y <= 24 and x + 2y <= 6.
# The LP's optimum is -11 at (3, 1.5), and the integers' is -10 at (4, 0).
MPS = """NAME example
ROWS
 N cost
 L wood
 L time
 G cut_sum
COLUMNS
 M1 'MARKER' 'INTORG'
 x cost -5 wood 6
 x time 1 cut_sum -1
 y cost -4 wood 4
 y time 2 cut_sum -1
 M2 'MARKER' 'INTEND'
RHS
 rhs wood 24 time 6
 rhs cost -10 cut_sum -4
BOUNDS
 UP bound x 9
 UP bound y 9
ENDATA
"""


run, refusal = partial(run_of, PAPER), partial(refusal_of, PAPER)


def knapsacks(count):
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 30, (count, 3, 8))
    problems = [
        Problem.binary(each.sum(axis=0) + rng.integers(9, size=8), each, each.sum(axis=1) // 2) for each in weights
    ]
    for number, problem in enumerate(problems):
        write(f"mine/k{number}.mps", family_mps(problem))
    return problems


@pytest.mark.parametrize(
    "content",
    [MPS.encode(), MPS.replace("\n", "\r\n").encode("utf-8-sig"), MPS.encode("utf-16"), gzip.compress(MPS.encode())],
    ids=["plain", "windows", "utf-16", "gzip"],
)
def test_an_mps_file_by_hand(content):
    Path("a.mps").write_bytes(content)
    problem = read_mps("a.mps", cut_rows="cut_*")
    assert (problem.pool.matrix.toarray().tolist(), problem.pool.limit.tolist()) == ([[1, 1]], [4])
    tree = solve(problem, solver="highspy")
    assert (tree.root_bound, tree.optimum, *tree.x) == pytest.approx([-11, -10, 4, 0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("y cost -4 wood", "y cost -4 wod", 'a.mps, line 11: HiGHS says: Row name "wod" in COLUMNS'),
        ("wood 6", "wood 6,5", "a.mps, line 9: HiGHS says: Illegal coefficient (6,5)"),
        ("bound y 9", "bound why 9", "a.mps, line 19: 'why' has a bound but is not under COLUMNS"),
        ("ENDATA\n", "", "no ENDATA line"),
        ("ENDATA\n", "ENDATA\n" + MPS, "line 21: there is more after ENDATA"),
        (
            " M1 'MARKER' 'INTORG'\n",
            " M1 'MARKER' 'INTORG'\n M 'MARKER' 'INTEND'\n M 'MARKER' 'INTORG'\n z cost -1\n",
            None,
        ),
        ("ENDATA", "QUADOBJ\n x x 2\nENDATA", "quadratic"),
        (" G cut_sum", " E cut_sum", "'cut_sum' is not one-sided"),
        ("cut_sum", "extra", "no row's name matches"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(old, new, message):
    text = MPS.replace(old, new)
    write("a.mps", text if message else text.replace("ENDATA", " PL bound z\nENDATA"))
    assert (message or "relaxation is unbounded") in refusal(data="a.mps", client={"cut_rows": "cut_*"})


def test_a_missing_extra_gives_the_command_and_the_families_need_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    write("a.mps", MPS)
    assert "pip install '.[mps]'" in refusal(data="a.mps")
    assert solve(families.branching(1)).nodes == 3


def test_the_demo_equals_its_formulas_and_its_files_give_the_same_trees():
    finished = run(**SMALL, client={"cuts": "lp-improvement"})
    # close-cuts 1 + 1, misleading-cuts 3 + 7, branching 3 + 5, scaled 7 + 23; the expert 2 + 8 + 8 + 8
    wanted = {"nodes": 50, "expert_nodes": 26, "agreement": 1, "with_formula": 8, "on_formula": 8}
    assert {name: finished.metrics[name] for name in wanted} == wanted
    saved = finished.path / "trees"
    assert sorted(path.stem for path in saved.glob("*.mps")) == ["misleading-cuts-2", "scaled-1", "scaled-2"]
    assert solve(read_mps(saved / "misleading-cuts-2.mps"), solver="highspy").nodes == 7
    assert run(data=str(saved / "scaled-2.mps"), client={"budget": 0, "floor": 5}).metrics["nodes"] == 23


def test_own_files_and_scores_and_three_clients_give_the_totals_of_one():
    problems = knapsacks(4)
    write(
        "mine.py",
        """
        def score(node, noise: float = 0.0):
            return node.problem.objective[node.candidates] + noise * node.rng.random(len(node.candidates))

        class Sparse:
            def __call__(self, root, cuts):
                return -(cuts.matrix != 0).sum(axis=1)
        """,
    )
    client = {"branching": {"name": "./mine.py:score", "noise": 50}, "cuts": "./mine.py:Sparse", "budget": 1}
    one, three = (run(data="mine", client=client, partition={"clients": clients}) for clients in (1, 3))
    assert one.metrics == three.metrics
    rows = read_csv(one.path / "trees" / "instances.csv")
    assert [float(row["optimum"]) for row in rows] == pytest.approx(
        [solve(each, solver="highspy").optimum for each in problems]
    )
    assert all(row["cuts"].startswith("gomory_") for row in rows)
    assert 0 < one.metrics["agreement"] < 1
    assert len(list(three.path.glob("trees/*/solutions.csv"))) == 3


def test_a_tree_at_the_node_limit_is_marked_and_the_others_count():
    finished = run(data={"options": {"families": ["scaled"], "blocks": 2}}, client={"node_limit": 10})
    rows = read_csv(finished.path / "trees" / "instances.csv")
    assert [(row["nodes"], row["status"]) for row in rows] == [("7", "optimal"), ("9", "node limit")]
    assert "raise client.node_limit" in finished.details["exhibits"][0]["text"]


def test_bad_rows_and_scores_are_refused():
    write("rows.csv", "family,blocks\nscaled,2\nscales,2\n")
    assert "line 3" in (message := refusal(data="rows.csv")) and "Did you mean 'scaled'" in message
    write("rows.csv", "family,blocks\nscaled,2.5\n")
    assert "whole number from 1 to 64" in refusal(data="rows.csv")
    write("bad.py", "def score(node):\n    return 1\n")
    assert "Return a number for each" in refusal(**SMALL, client={"branching": "./bad.py:score"})


def test_the_learned_score_is_the_mean_of_the_clients_fits_by_their_nodes():
    fits, sizes = [], []
    for problem in knapsacks(2):
        nodes = []
        solve(problem, solver="highspy", watch=lambda node, _, nodes=nodes: nodes.append(labelled(node)))
        fits.append(fit(nodes))
        sizes.append(len(nodes))
    client = {"name": "learned-branching", "budget": 0}
    finished = run(data="mine", client=client, partition={"clients": 2})
    assert finished.weights["weight"].numpy() == pytest.approx(np.average(fits, 0, sizes), abs=1e-5)
    given = {"branching": {"name": "linear", "weights": finished.weights["weight"].tolist()}, "budget": 0}
    assert run(data="mine", client=given).metrics["nodes"] == finished.metrics["nodes"]


def test_the_fit_recovers_a_score_that_is_linear():
    x, weights = np.random.default_rng(0).normal(size=(40, 6)), np.arange(6.0)
    assert fit([np.column_stack([x, x @ weights])]) == pytest.approx(weights, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("client", ["branch-and-cut", "learned-branching"])
def test_conformance(client):
    knapsacks(7)
    overrides = {
        "data": "mine",
        "partition": {"name": "iid"},
        "client": client,
        "clients_per_round": "all",
        "rounds": 2,
    }
    check_strategy("fedavg", overrides=overrides)


@pytest.mark.slow
def test_the_page_runs_as_written():
    write("a.mps", MPS), write("instances/a.mps", MPS)
    assert follow("papers/branch-and-cut").names["found"].tree.nodes == 159
