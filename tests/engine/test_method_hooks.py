"""What a method can add to a run: defaults, unlabelled rows, exhibits, files, and a model for each client."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim
from fedsim import Chart, Client, Graph, Note, Table, Tree
from fedsim.api import write_report
from fedsim.strategies import FedAvg

from support import HOSTILE, build, by_hospital, clients_csv, federation_of, read_csv, refusal, run, visits, write


class Opinionated(FedAvg):
    def defaults(self):
        return {"rounds": 7, "train.lr": 0.25, "data.test": 0.5, "model": "mlp"}


def test_a_strategys_defaults_fill_only_what_the_scenario_leaves_out():
    settings = build(strategy=Opinionated).settings
    assert (settings.rounds, settings.model.name) == (3, "linear")
    assert (settings.train.lr, settings.train.batch_size, settings.data.test) == (0.25, 100, 0.5)
    settings = federation_of({"data": "wine", "strategy": Opinionated}).settings
    assert (settings.rounds, settings.model.name) == (7, "mlp")


class Idle(Client):
    default_model = "none"

    def work(self, instruction, state, data):
        return fedsim.Reply({}, len(data.train))


class Listening(fedsim.Strategy):
    client = Idle

    def aggregate(self, updates):
        return None


def test_unlabelled_rows_keep_their_values_and_gaps():
    write("rows.csv", "site,dose,kind,day\na,1.5,tea,1970-01-03\na,,milk,1970-01-11\nb,1000,,1970-01-02\n")
    scenario = {"data": {"source": "rows.csv", "task": "none", "test": 0}, "strategy": Listening, "rounds": 1}
    scenario |= {"partition": {"name": "site", "column": "site"}, "privacy": {"min_count": 1}}
    data = federation_of(scenario).partition.dataset
    assert [feature.name for feature in data.preparation.features] == ["day", "dose", "kind"]
    assert data.preparation.features[2].categories == ["milk", "tea"]
    np.testing.assert_array_equal(data.train.x, [[2, 1.5, 1], [10, np.nan, 0], [1, 1000, np.nan]])
    assert [row["train_rows"] for row in clients_csv(fedsim.run(scenario))] == ["2", "1"]
    assert "nothing to learn" in refusal(data={"task": "none"})


class Exporting(FedAvg):
    outputs = ("sizes.csv",)

    def describe(self, round, client):
        return {"side": "left" if client < "2" else "right"}

    def export(self, round, folder):
        Table("", {"name": ["=1+1"], "round": [round.number]}).write_csv(folder / "sizes.csv")


class Signing(Client):
    outputs = ("notes",)

    def export(self, instruction, state, data, folder):
        write(folder / "notes" / data.client, f"{len(data.train)} {data.round}")


def test_outputs_are_written_and_follow_a_longer_run():
    finished = run("out", strategy=Exporting, client=Signing)
    assert [row["side"] for row in clients_csv(finished)] == ["left", "left", "right", "right"]
    assert read_csv("out/sizes.csv") == [{"name": "'=1+1", "round": "3"}]
    run("out", resume=True, strategy=Exporting, client=Signing, rounds=4)
    assert Path("out/notes/0").read_text() == f"{clients_csv(finished)[0]['train_rows']} 4"
    assert read_csv("out/sizes.csv")[0]["round"] == "4"


def test_outputs_never_replace_the_users_files():
    write("out/sizes.csv", "precious")
    with pytest.raises(fedsim.InputError, match=r"already holds sizes\.csv"):
        run("out", strategy=Exporting)
    assert Path("out/sizes.csv").read_text() == "precious"


class Showing(FedAvg):
    def report(self, round):
        return [
            Note(f"It is {HOSTILE[0]}.", conclusion=True),
            Note("An assumption."),
            Chart("Null", {"statistic": [0.1, 0.2, 0.2, 0.4]}, kind="histogram", mark=0.5),
            Chart("Error", {"round": [1, 2, 3], "error": [1, 1e-3, 0]}, log=True),
            Graph("Links", HOSTILE, [(HOSTILE[0], HOSTILE[1], 1)]),
            Tree("Family", HOSTILE[:3], [(0, 2, 0.5), (1, 3, 2)]),
        ]


def test_every_exhibit_reaches_the_report_as_text():
    html = write_report(run(strategy=Showing).path).read_text()
    assert '<p class="lead">It is &lt;script&gt;' in html
    assert "<script" not in html
    places = [html.index(text) for text in ("An assumption.", "Null", "Error", "Links", "Family", "Learning curves")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Graph("g", ["a"], [("a", "b", 1)]),
        lambda: Graph("g", ["a", "b"], [], places=[(0, 0)]),
        lambda: Tree("t", "abc", [(0, 1, 1)]),
        lambda: Tree("t", "abc", [(0, 3, 1), (1, 2, 1)]),
    ],
)
def test_exhibits_that_cannot_be_drawn_are_refused(make):
    with pytest.raises(ValueError, match="needs"):
        make()


def test_predicting_with_one_clients_model_gives_its_accuracy():
    table = visits(200)
    table.to_csv("train.csv", index=False)
    held = visits(80, seed=1)
    held.to_csv("test.csv", index=False)
    finished = fedsim.run(by_hospital("train.csv", test="test.csv") | {"strategy": "local"})
    chances = []
    for row in clients_csv(finished):
        own = held[held["hospital"] == row["client"]]
        predicted = fedsim.predict(finished.path, own, client=row["client"])
        assert (predicted["prediction"].values == own["outcome"].values).mean() == float(row["accuracy"])
        chances.append(fedsim.predict(finished, held, client=row["client"])["p_sick"].values)
    assert not torch.equal(torch.tensor(chances[0]), torch.tensor(chances[1]))
    with pytest.raises(fedsim.InputError, match=r"no client 'Nort'\. Did you mean 'North'"):
        fedsim.predict(finished, held, client="Nort")
    with pytest.raises(fedsim.InputError, match="--client"):
        fedsim.predict(finished, held)
