"""The shipped K-level problems, and a user's own."""

import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from jsonschema import Draft202012Validator
from scipy.optimize import minimize
from torch import nn

import fedsim
from fedsim.clients.klevel import Level, Problem, demos
from fedsim.common import exhibits
from fedsim.scenario.json_schema import scenario_schema

from reader import blocks
from support import ROOT, by_hospital, federation_of, needs_data, refusal, run, sites, visits, write

EXAMPLE = ROOT / "examples/three-levels"


def variables(finished):
    return safetensors.torch.load_file(finished.path / "variables.safetensors")


@cache
def validator():
    return Draft202012Validator(scenario_schema())


def problem(*levels):
    class Own(Problem):
        def levels(self):
            return levels

    return {"name": "klevel", "problem": Own}


def test_the_example_is_short_learns_and_is_batched(caplog):
    assert len((EXAMPLE / "pipeline.py").read_text().splitlines()) < 40
    finished = fedsim.run(EXAMPLE / "scenario.yaml", overrides={"rounds": 40})
    assert finished.metrics["accuracy"] > 0.5
    assert variables(finished)["log_decay"].mean() < -2
    torch.testing.assert_close(variables(finished)["tuned.head.weight"], finished.weights["head.weight"])
    assert not caplog.messages


def test_the_documented_problem_lowers_a_penalty_that_is_too_high():
    write("ridge.py", next(block.text for block in blocks("klevel") if block.file))
    finished = fedsim.run("papers/klevel", overrides=["strategy.problem=./ridge.py:Ridge", "rounds=20"])
    assert variables(finished)["log_ridge"] < -2.1


def test_a_problems_file_is_found_from_any_folder_and_must_not_change_before_a_resume():
    shutil.copytree(EXAMPLE, "study")
    finished = fedsim.run("study/scenario.yaml", "out", overrides={"rounds": 2})
    assert finished.settings["strategy"]["problem"] == {"pull": 1, "name": f"{Path.cwd()}/study/pipeline.py:Pipeline"}
    assert fedsim.run("out/scenario.yaml").model_sha256 == finished.model_sha256
    fedsim.compare("study/scenario.yaml", "both", overrides={"rounds": 1, "compare": {"seeds": [0]}})
    assert f"{Path.cwd()}/study/pipeline.py:Pipeline" in Path("both/scenario.yaml").read_text()
    write("study/pipeline.py", Path("study/pipeline.py").read_text().replace("0.01", "0.02"))
    with pytest.raises(fedsim.InputError, match=r"pipeline\.py has changed"):
        fedsim.run("study/scenario.yaml", "out", resume=True, overrides={"rounds": 3})


def test_ridge_regression_over_ragged_nodes_finds_the_best_penalty():
    """A module under a tensor, on whole batches of unequal sizes. The reference solves the normal equations."""
    scenario, rng = sites(6, 9, 9), np.random.default_rng(0)
    x = rng.normal(size=(24, 2))
    np.savez("sites.npz", x=x, y=x @ [1, -1] + rng.normal(size=24))

    def fit(v, batch):
        return (v.line(batch.x)[:, 0] - batch.y).square() / 2

    strategy = problem(
        Level("log_ridge", torch.zeros(()), lambda v, batch: fit(v, batch) + v.log_ridge.square() / 4),
        Level(
            "line",
            nn.Linear(2, 1, bias=False),
            lambda v, b: fit(v, b) + v.log_ridge.exp() * v.line.weight.norm() ** 2 / 2,
        ),
    )
    scenario |= {"strategy": strategy | {"lr_y": 0.4, "lr_z": 0.4}, "train": {"batch_size": "full", "lr": 0.5}}
    finished = run(**scenario, rounds=60, runtime={"precision": "float64"})
    partition = federation_of(scenario, runtime={"precision": "float64"}).partition
    nodes = [partition.data_of(node, 1).train for node in partition.clients]

    def objective(log_ridge):
        gram, moment = (np.mean([(n.x.T @ getattr(n, side) / len(n)).numpy() for n in nodes], axis=0) for side in "xy")
        line = np.linalg.solve(gram + np.exp(log_ridge[0]) * np.eye(2), moment)
        return np.mean([np.mean((n.x.numpy() @ line - n.y.numpy()) ** 2) for n in nodes]) / 2 + log_ridge[0] ** 2 / 4

    best = minimize(objective, [0.0], tol=1e-10)
    assert variables(finished)["log_ridge"].item() == pytest.approx(best.x[0], abs=1e-5)
    assert finished.metrics["objective"] == pytest.approx(best.fun, abs=1e-6)


def test_both_evaluations_of_a_round_meet_the_same_dropout_mask():
    """The gradient is the mask alone. With one mask m' = a D + (1 - a) m, so at a tiny `a` the first mask stays."""
    level = Level("x", torch.zeros(40), lambda v, batch: nn.functional.dropout(v.x, 0.5).sum(), rows=None)
    finished = run(strategy=problem(level) | {"a": 1e-9}, rounds=5, partition={"clients": 1}, train={"lr": 0.1})
    assert set(variables(finished)["x"].round(decimals=4).tolist()) == {0, -1}


def square(v, batch):
    return v.x.square().sum()


X = Level("x", torch.zeros(2), square)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy": {"name": "klevel", "problem": "quadratc"}}, "there is no problem 'quadratc'. Did you mean"),
        ({"strategy": {"name": "klevel", "problem": {"name": "maml", "step": 2}}}, "problem.step: maml has no such"),
        ({"strategy": {"name": "klevel", "problem": {"name": "maml", "steps": 0}}}, "problem.steps: it is 0"),
        ({"strategy": {"name": "klevel", "problem": "./gone.py:P"}}, "strategy.problem: there is no file"),
        ({"strategy": {"name": "klevel", "problem": dict}}, "dict is not a Problem"),
        ({"strategy": {"name": "klevel", "problem": {"corrupt": [9]}}}, "names '9', which is no client"),
        ({"strategy": {"name": "klevel", "variant": "plugin"}}, "plugin is for compositions"),
        ({"strategy": {"name": "klevel", "lr_y": [0.1]}}, "lr_y: it lists 1, but the problem has 2 levels"),
        ({"strategy": "klevel", "train": {"optimizer": "adam"}}, "train.optimizer: a round of klevel is one plain"),
        ({"strategy": "klevel", "model": "sklearn.linear_model:SGDClassifier"}, "model: klevel takes second deriv"),
        ({"strategy": {"name": "klevel", "problem": [1]}}, "Make it a name, such as weighting"),
        ({"strategy": "klevel", "model": "none"}, "'pretrained' has nothing to train"),
        ({"strategy": problem()}, "`levels` must return a list"),
        ({"strategy": problem(X, X)}, "needs a name of its own"),
        ({"strategy": problem(Level("x", 1.0, square))}, "starts from a float"),
        ({"strategy": problem(X, Level("y", torch.zeros(1)))}, "needs a `loss`"),
        ({"strategy": problem(Level("x", torch.zeros(1), square, rows="test"))}, "has rows='test'"),
        ({"strategy": problem(Level("x", nn.BatchNorm1d(2), square))}, "keeps running statistics"),
    ],
    ids=range(18),
)
def test_bad_problems_are_refused(overrides, message):
    assert message in refusal(**overrides)


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        ({"problem": "./mine.py:Mine"}, True),
        ({"problem": {"name": "./mine.py:Mine", "anything": 1}}, True),
        ({"problem": {"name": "weighting", "corrupt": [0, "East"]}}, True),
        ({"problem": {"name": "maml", "step": 2}}, False),
        ({"problem": {"name": "maml", "steps": 0}}, False),
        ({"problem": 3}, False),
    ],
    ids=str,
)
def test_an_editor_knows_the_problems_options(change, is_valid):
    scenario = {"data": "digits", "topology": [[0, 1]], "strategy": {"name": "klevel"} | change}
    assert validator().is_valid(scenario) == is_valid


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([Level("x", torch.zeros(2), square, rows="validation")], "node . has no validation rows for the level 'x'"),
        ([Level("x", torch.zeros(2), lambda v, batch: 1.0)], "the loss of 'x' returned a float"),
        ([Level("x", torch.zeros(2), lambda v, batch: v.x.log())], r"level 1 \(x\) is -inf at the start"),
        ([Level("x", torch.zeros(2), lambda v, batch: v.x.sqrt())], "no finite derivatives at the start"),
        ([X, Level("y", torch.zeros(3), value=lambda v, batch: v.x)], r"shapes \[\(2,\)\], but its start has"),
        ([X, Level("y", torch.zeros(2), value=lambda v, batch: v.y)], "no variable 'y' here; this function may use x"),
    ],
    ids=range(6),
)
def test_faults_in_a_loss_stop_the_first_round(levels, message):
    with pytest.raises(fedsim.RunError, match=f"round 1.*{message}"):
        run(strategy=problem(*levels))


@pytest.mark.parametrize(("label", "loss"), [("outcome", "task"), ("outcome", "squared"), ("age", "task")])
def test_weighting_ranks_a_tables_site_with_wrong_labels_last(label, loss):
    """Its judging rows are wrong too."""
    table = visits(600)
    table["dose"] = table["age"] + np.random.default_rng(0).normal(0, 5, len(table))
    east = table["hospital"] == "East"
    wrong = {"outcome": table["outcome"].map({"sick": "well", "well": "sick"}), "age": 100 - table["age"]}
    table[label] = table[label].mask(east, wrong[label])
    table.to_csv("visits.csv", index=False)
    strategy = {"name": "klevel", "problem": {"loss": loss}}
    finished = fedsim.run(by_hospital("visits.csv", label=label) | {"strategy": strategy, "rounds": 75})
    ranked = finished.clients.sort_values("rank")
    assert ranked["client"].iloc[-1] == "East"
    assert ranked["weight"].is_monotonic_decreasing
    assert ranked["weight"].iloc[-1] < min(0.5, ranked["weight"].iloc[-2] - 0.1)
    assert ranked["named"].tolist() == [0, 0, 0, 1]
    assert len(fedsim.predict(finished.path, table)) == 600


@pytest.mark.parametrize(("judge", "objective"), [("error", 2 / 3), ("loss", np.log(3))])
def test_what_the_judge_makes_of_a_model_that_knows_nothing(judge, objective):
    def blank():
        line = nn.Linear(5, 3, bias=False)
        nn.init.zeros_(line.weight)
        return line

    finished = run(**sites(9, 9), model=blank, strategy={"name": "klevel", "problem": {"judge": judge}}, rounds=1)
    assert finished.metrics["objective"] == pytest.approx(objective)


@pytest.mark.slow
def test_the_shipped_comparison_finds_the_corrupt_nodes():
    comparison = fedsim.compare("papers/klevel", "out")
    cells = comparison.cells.set_index(["arm", "seed"])
    for seed in range(3):
        assert comparison.runs[f"cells/vr-seed{seed}"].clients["named"].tolist() == [1, 0] * 4
    assert cells.loc["vr", "highest_corrupt_weight"].max() < 0.2
    assert cells.loc["vr", "lowest_clean_weight"].min() > 0.8
    assert (cells.loc["vr", "accuracy"] - cells.loc["frozen", "accuracy"]).min() >= 0.1


def test_maml_follows_the_gradient_through_its_adaptation_steps():
    """On whole batches `plugin` is plain MAML, and the tracked levels rest where it does."""
    scenario = {"data": "diabetes", "partition": {"clients": 2}, "model": "linear", "rounds": 1}
    scenario |= {"train": {"batch_size": "full", "lr": 0.2}, "runtime": {"precision": "float64"}}
    scenario["strategy"] = {"name": "klevel", "variant": "plugin", "problem": {"name": "maml", "steps": 2, "lr": 0.1}}
    federation = federation_of(scenario)
    hierarchy, start = federation.client._hierarchy, federation.client.model.initial_weights()
    w = torch.cat([start["head.weight"][0], start["head.bias"]]).requires_grad_()
    total = 0
    for node in "01":
        data = federation.partition.data_of(node, 1)
        query, support = (hierarchy.problem.sample(level, data, None, None) for level in hierarchy.levels[:2])
        (xq, yq), (xs, ys) = ((nn.functional.pad(rows["x"], (0, 1), value=1), rows["y"]) for rows in (query, support))
        assert len(yq) + len(ys) == len(data.train) == len(torch.cat([xq, xs]).unique(dim=0))
        adapted = w
        for _ in range(2):
            adapted = adapted - 0.1 * xs.T @ (xs @ adapted - ys) / len(ys)
        total = total + (xq @ adapted - yq).square().mean() / 4
    finished = fedsim.run(scenario)
    assert finished.metrics["objective"] == pytest.approx(total.item())
    expected = w - 0.2 * torch.autograd.grad(total, w)[0]
    torch.testing.assert_close(variables(finished)["start.head.weight"][0], expected[:-1])
    assert finished.is_personalised
    assert not finished.weights


def test_each_maml_node_predicts_with_its_adapted_model():
    finished, rows = fedsim.run("papers/klevel-maml", overrides={"rounds": 4}), demos.sines()[:20]
    first, second = (fedsim.predict(finished.path, rows, client=node)["prediction"] for node in "01")
    assert not np.allclose(first, second)


def trade_off(returns, shares):
    earned = returns @ shares
    return earned.std() - earned.mean()


def shortfall(finished):
    """The share of the possible gain on an equal split that a run misses, on its training rows."""
    federation = federation_of(finished.path / "scenario.yaml")
    columns = [feature.kind == "numeric" for feature in federation.partition.dataset.preparation.features]
    returns = federation.partition.dataset.train.x[:, columns].double().numpy()
    returns, equal = returns / returns.std(), np.full(sum(columns), 1 / sum(columns))
    whole = {"type": "eq", "fun": lambda shares: shares.sum() - 1}
    best = minimize(lambda shares: trade_off(returns, shares), equal, bounds=[(0, 1)] * len(equal), constraints=whole)
    found = trade_off(returns, variables(finished)["logits"].softmax(dim=0).numpy())
    return (found - best.fun) / (trade_off(returns, equal) - best.fun)


def test_the_portfolio_nears_the_pooled_optimum_in_any_unit():
    table = demos.returns()[::4].assign(day=pd.date_range("2020-01-01", periods=1000))
    table.to_csv("percent.csv", index=False)
    table.assign(**table.drop(columns="day") / 100).to_csv("fractions.csv", index=False)
    scenario = {"strategy": {"name": "klevel", "problem": "portfolio"}, "partition": {"clients": 4, "shuffle": False}}
    finished = fedsim.run(scenario | {"data": "percent.csv", "rounds": 100})
    assert shortfall(finished) < 0.25
    early = fedsim.run(scenario | {"data": "fractions.csv", "rounds": 10}).metrics["objective"]
    assert 100 * early == pytest.approx(finished.history["objective"][9], rel=1e-4)


def test_the_report_is_given_the_graph_and_each_curve_on_both_axes():
    finished = fedsim.run("papers/klevel-quadratic", overrides={"rounds": 3, "evaluate.every": 1})
    shown = {exhibit.title: exhibit for exhibit in map(exhibits.restore, finished.details["exhibits"])}
    assert len(shown.pop("The graph").edges) == 8
    names = {
        "Objective": "objective",
        "Consensus error": "consensus_error",
        "Distance to the optimum": "relative_error",
    }
    for title, name in names.items():
        for axis, places in {"round": [1, 2, 3], "gradient evaluations": [8, 24, 40]}.items():
            x, y = shown[f"{title} by {axis}"].columns.values()
            assert (list(x), list(y)) == (places, pytest.approx(finished.history[name].tolist()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(B=100 + table["B"].cumsum()), "column 'B' holds numbers around .*, not returns"),
        (lambda table: table.assign(note="calm"), "column 'note' holds words"),
        (lambda table: table[["A"]], "two or more assets"),
        (
            lambda table: table.assign(C=table["C"].mask(table.index == 3)),
            "node 0: column 'C' is empty in 1 of its rows",
        ),
    ],
)
def test_a_table_that_is_not_returns_is_refused(change, message):
    change(demos.returns()[:80]).to_csv("returns.csv", index=False)
    with pytest.raises((fedsim.InputError, fedsim.RunError), match=message):
        fedsim.run("papers/klevel-portfolio", overrides={"data.source": "returns.csv"})


@pytest.mark.slow
@needs_data("returns")
@pytest.mark.parametrize("name", ["industry10", "sp500_20"])
def test_the_portfolio_on_real_returns(name):
    source = Path(os.environ["FEDSIM_DATA"], "returns", f"{name}_daily.csv.gz")
    assert shortfall(fedsim.run("papers/klevel-portfolio", overrides={"data.source": source})) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arms"), [("-quadratic", 6), ("-maml", 7), ("-portfolio", 7)])
def test_every_variant_of_every_shipped_problem_compares(name, arms):
    overrides = {"rounds": 6, "compare": {"seeds": [0], "workers": 1}}
    comparison = fedsim.compare(f"papers/klevel{name}", "out", overrides=overrides)
    assert not comparison.failures
    assert len(comparison.table) == arms
    assert comparison.cells["objective"].nunique() > 2
