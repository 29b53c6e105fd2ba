"""Each page's code, on files like those that it speaks of. Some papers' pages are followed among their own tests."""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from mapped import checkups, in_other_units

import fedsim

from reader import PAGES, SHORT, Reader, follow
from support import ROOT, needs_data, visits, write
from tiny_models import texts, tiny_model

slow = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def last_run(name="noniid"):
    return fedsim.load(max(Path("runs").glob(f"{name}*"), key=lambda path: (len(path.name), path.name)))


def patients(name="patients.csv"):
    (table := visits(160).drop(columns="row_id")).to_csv(name, index=False)
    return table


@slow
def test_readme(with_reports):
    table = patients()
    table.drop(columns="outcome")[:7].to_csv("new.csv", index=False)
    for site in ("North", "South"):
        table[table["hospital"] == site].to_csv(f"{site.lower()}.csv", index=False)
    printed = follow("README", *SHORT).printed
    assert fedsim.load("runs/noniid").metrics["accuracy"] > 0.93 and " passed" in printed
    assert len(re.findall(r"^(?:sick|well),", printed, re.MULTILINE)) == 7
    assert fedsim.load("runs/deployment").clients["client"].tolist() == ["north", "south"]


def test_python():
    assert follow("python").names["model"](torch.zeros(1, 1, 8, 8)).shape == (1, 10)


def test_scenario():
    follow("scenario", *SHORT)
    assert Path("scenario.schema.json").read_text() == (ROOT / "docs/scenario.schema.json").read_text()


def test_methods():
    follow("methods", *SHORT)
    fedprox = fedsim.run("noniid", overrides=[*SHORT, "strategy={name: fedprox, mu: 0.1}"])
    torch.testing.assert_close(fedsim.load("pulled").weights, fedprox.weights)
    torch.testing.assert_close(fedsim.load("own").weights, fedsim.run("noniid", overrides=SHORT).weights)
    assert fedsim.load("runs/block").metrics["training_errors"] > 0
    once = fedsim.load("own").history["bytes_up"]
    assert list(fedsim.load("twice").history["bytes_up"]) == list(2 * once)


def test_extending():
    follow("extending", *SHORT)
    assert set(fedsim.load("scaled").weights) == {"matrix", "scale"}
    signs = fedsim.load("runs/block")
    start = fedsim.run(signs.path / "scenario.yaml", overrides={"transforms": None, "train.lr": 0}).weights
    steps = [float((signs.weights[name] - start[name]).abs().max()) for name in start]
    assert 0 < max(steps) <= 0.005 * signs.rounds + 1e-6


def test_baselines():
    follow("baselines", *SHORT)
    assert last_run().settings["server"]["name"] == "adam" and Path("mine.yaml").exists()


@slow
def test_recipes():
    np.savez("images.npz", x=np.zeros((1300, 3, 8, 8), np.uint8), y=np.arange(1300) % 10)
    follow("recipes", "rounds=1", "train.epochs=1", stand_ins={"source: cifar10": "source: images.npz"})
    assert fedsim.load("runs/block").history["clients"].tolist() == [10]
    assert fedsim.load("runs/block-2").metrics["unseen_accuracy"] > 0.3


def test_fedit():
    visits().rename(columns={"hospital": "clinic", "dose": "blood_pressure"}).to_csv("survey.csv", index=False)
    assert follow("fedit").names["result"].pvalue < 0.01
    assert fedsim.load("runs/block").metrics["sites"] == 4


def test_statistics():
    follow("statistics")
    hazards = pd.read_csv("hazards/coefficients.csv").set_index("term").loc["arm=drug"]
    assert hazards["low"] < -0.5 < hazards["high"] and fedsim.load("curves").metrics["p_value"] < 0.01
    assert "days" not in pd.read_csv("odds/coefficients.csv")["term"].tolist()


@slow
def test_validation():
    patients()
    assert "joining clearly helps" in follow("validation", *SHORT).printed
    assert fedsim.load("study").table("subgroups.csv")["column"].unique().tolist() == ["(all)", "smoker", "age"]
    assert [len(fedsim.load(name).cells) for name in ("folds", "sites")] == [5, 4]


def test_tables():
    is_american = np.arange(160) % 4 == 0
    table = patients().assign(
        weight=np.where(is_american, "200 lb", [f"{60 + row % 30} kg" for row in range(160)]),
        cholesterol=np.where(is_american, 0, 180 + np.arange(160) % 41),
        smoker=np.resize(["no", "yes", "9", "refused"], 160),
    )
    table.to_csv("visits.csv", index=False)
    Path("sites").mkdir()
    for site in ("north", "south", "west"):
        (in_other_units if site == "south" else lambda own: own)(checkups(site)).to_csv(
            f"sites/{site}.csv", index=False
        )
    assert len(re.findall(r"^(?:sick|well),", follow("tables", *SHORT).printed, re.MULTILINE)) == 80
    means = {feature.name: feature.mean for feature in fedsim.load("runs/block-2").preparation.features}
    assert 100 < means["glucose"] < 120 and 36 < means["temperature"] < 38
    features = {feature.name: feature for feature in fedsim.load("runs/block").preparation.features}
    assert 60 < features["weight"].mean < 200 * 0.4536 and features["cholesterol"].mean > 180
    assert sorted(features["smoker"].categories) == ["no", "yes"]


def test_topologies():
    follow("topologies", *SHORT)
    torch.testing.assert_close(last_run().weights, fedsim.load("runs/noniid").weights)  # the page's own is dsgd


def test_scale():
    np.save("x.npy", np.random.default_rng(0).normal(size=(4000, 3))), np.save("y.npy", np.arange(4000) % 2)
    follow("scale", *SHORT, stand_ins={"clients: 1000000": "clients: 1200"})
    assert fedsim.load("runs/block").history["clients"].tolist() == [1000, 1000]


@slow
def test_compare(monkeypatch):
    patients(), monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    comparison = follow("compare", *SHORT, stand_ins={'"rounds": 150': '"rounds": 2, "compare.seeds": [0]'}).names[
        "comparison"
    ]
    assert len(comparison.table) == 4 and 0 < len(fedsim.load("results").runs) < len(comparison.runs)


@slow
def test_deployment():
    Path("sample").mkdir()
    for seed, site in enumerate(["north", "south"]):
        visits(60, seed).rename(columns={"row_id": "patient_id"}).to_csv(f"{site}.csv", index=False)
        shutil.copy(f"{site}.csv", "sample")
    assert "None of this was sent" in follow("deployment", *SHORT).printed
    assert fedsim.load("run").model_sha256 == fedsim.load("runs/study").model_sha256


@slow
def test_studies():
    for seed, site in enumerate(["north", "south"]):
        visits(60, seed).rename(columns={"row_id": "patient_id"}).to_csv(f"{site}.csv", index=False)
    assert "Study study is approved" in follow("studies", *SHORT).printed
    results = [fedsim.load(f"kits/{machine}/studies/study") for machine in ("server", "sites/north")]
    assert results[0].model_sha256 == results[1].model_sha256


@slow
def test_devices():
    patients()
    follow("devices", *SHORT)
    assert fedsim.load("runs/block").history["clock"].iloc[-1] > 0


@slow
def test_privacy():
    follow("privacy", *SHORT)
    assert 3.9 < fedsim.load("runs/block").metrics["epsilon"] <= 4


@slow
def test_robustness():
    follow("robustness", *SHORT)
    assert fedsim.load("runs/robustness-2").metrics["loss"] < fedsim.load("runs/robustness").metrics["loss"]


@slow
def test_report(with_reports, capsys):
    fedsim.run("noniid", overrides=SHORT, report=False)
    follow("report", *SHORT)
    assert Path("runs/noniid/report.html").exists() and "Of the final model." in Path("counted/report.html").read_text()
    assert re.search(r"^200 \d", capsys.readouterr().out, re.MULTILINE)


@slow
def test_klevel():
    patients("visits.csv")
    follow("klevel", *SHORT)
    assert last_run("klevel").settings["strategy"]["problem"]["name"].endswith("ridge.py:Ridge")


@slow
@needs_data("heart_disease")
def test_xfedalign():
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(Path(os.environ["FEDSIM_DATA"], "heart_disease/processed.va.data"), "new.csv")
    assert "importance_3" in follow("xfedalign", "rounds=10").printed


def tickets():
    table = texts().rename(columns={"site": "office"}).replace("s0", "Lyon")
    table.to_csv("tickets.csv", index=False)
    return {"data.source": "tickets.csv", "model.path": tiny_model(), "rounds": 4}


@slow
def test_pretrained(capsys):
    fedsim.run("papers/fedtreelora", overrides=tickets())
    follow("pretrained", *SHORT, stand_ins={MINILM: tiny_model()})
    assert capsys.readouterr().out.split()[-1] in ("yes", "no")


@slow
def test_fedtreelora():
    follow("fedtreelora", *(f"{key}={value}" for key, value in tickets().items()))
    assert Path("runs/fedtreelora/adapters/Lyon").is_dir() and len(fedsim.load("runs/fedtreelora-2").runs) == 8


@slow
def test_shampoo():
    patients("mine.csv")
    assert follow("papers/shampoo", *SHORT).names["optimizer"].state


@slow
def test_float_networks():
    follow("papers/float-networks")
    assert fedsim.load("compiled").status == "finished"


def test_inverse_optimization():
    follow("papers/inverse-optimization")
    assert fedsim.load("runs/inverse-optimization").clients["train_rows"].tolist() == [3]


@slow
def test_sarl():
    write("mine.py", "def policy(seen):\n    return 0 * seen.own[:, :3]\n")
    little = "client={episodes: 1, updates_per_episode: 2, batch_size: 16, test_aircraft: []}"
    names = follow("papers/sarl", "rounds=1", little, stand_ins={"episodes=10": "episodes=1"}).names
    assert len(names["info"]["rewards"]) == 8


def commands_in_sentences():
    """Those that name a shipped scenario. tests/clients/language/test_pages.py has the language papers'."""
    found = set()
    for path in PAGES.values():
        found |= set(re.findall(r"`fedsim ((?:run|compare) (?![A-Z]|papers/NAME)[a-z][^`]*)`", path.read_text("utf-8")))
    language = ("air", "coca", "moe-routes", "ps-ppo", "repo", "spard")
    return sorted(command for command in found if command.split()[1].removeprefix("papers/") not in language)


LEAST = {
    "devices": ("rounds=1",),
    "papers/align-ti": ("rounds=1", "train.steps=1", "client.rollouts=2"),
    "papers/align-ti-text": ("train.steps=1", "client.rollouts=2"),
    "papers/audio-watermark": ("strategy.clips=2",),
    "papers/fedit": (),
    "papers/fedtreelora": ("rounds=4", "train.steps=1"),
    "papers/klevel": ("rounds=2",),
    "papers/xfedalign": ("rounds=10",),
    "published/niid-bench": ("rounds=1", "train.epochs=1"),
}
DATA = {"baselines": "fashion_mnist", "papers/shampoo-mnist": "mnist", "published/niid-bench": "mnist"}


@slow
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=[needs_data(DATA[name])] if (name := command.split()[1]) in DATA else [])
        for command in commands_in_sentences()
    ],
)
def test_a_command_in_a_sentence(command):
    verb, name, *overrides = shlex.split(command)
    shorter = LEAST.get(name, ("rounds=1", "train.steps=1"))
    printed = Reader(shorter).fedsim(verb, name, *overrides)
    assert printed.startswith("Finished") if verb == "run" else pd.read_csv(next(Path("runs").glob("*/table.csv"))).size


def test_running():
    follow("running")
    assert fedsim.load("first").rounds == 20


def test_performance():
    follow("performance")
    assert (last_run().history["seconds"] > 0).sum() == 20


@slow
def test_flower():
    shutil.copytree(ROOT / "examples/flower-quickstart", ".", dirs_exist_ok=True)
    follow("flower", *SHORT, scenario={})  # the app loads its own data
    assert fedsim.load("runs/block").metrics["eval_acc"] > 0.3 and fedsim.load("runs/block-2").status == "finished"


def test_pytorch():
    follow("pytorch", *SHORT)
    built_in, own_task, own_loop = (fedsim.load(f"runs/{name}") for name in ("run", "run-2", "run-3"))
    assert built_in.metrics["dice"] > 0.8 and own_task.metrics["right"] > 0.6 and own_loop.metrics["dice"] > 0.8
    assert fedsim.load("runs/run-4").settings["strategy"]["name"] == "local"
