"""Kits for the user's own project, with a server that has no rows."""

import shutil
from pathlib import Path

import pytest
import torch

from deploying import SITES, Threads, make_kits, sent_by, simulate
from support import ROOT, visits, write

pytestmark = pytest.mark.slow
PROJECT = """
    import torch
    from torch import nn
    from torch.nn.utils.rnn import pad_sequence

    import fedsim


    def series(seed, rows):
        draws = torch.Generator().manual_seed(seed)
        steps = [torch.randn(2 + row % (3 + seed), 3, generator=draws) for row in range(rows)]
        return [{"steps": each, "label": int(each.sum() > 0)} for each in steps]


    def a(): return series(0, 40)
    def b(): return series(1, 30)
    def c(): return series(2, 50)
    def everyone(): return {"a": a(), "b": b(), "c": c()}


    def jitter(example, training):
        return example | {"steps": example["steps"] + 0.1 * torch.randn(3)} if training else example


    def collate(examples):
        steps = pad_sequence([each["steps"] for each in examples], batch_first=True)
        return {"steps": steps, "label": torch.tensor([each["label"] for each in examples])}


    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.gru = nn.Linear(4, 2), nn.GRU(3, 4, batch_first=True)

        def forward(self, steps):
            return self.head(self.gru(steps)[0].sum(dim=1))


    class Sign(fedsim.Task):
        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch["steps"]), batch["label"])

        def metrics(self, model, batch):
            return {"right": model(batch["steps"]).argmax(dim=1) == batch["label"]}
"""


def deploy(data):
    threads = Threads()
    for site in SITES:
        threads.site(site, data(site))
    try:
        finished = threads.server()
    finally:
        threads.join()
    assert not threads.errors
    return finished


@pytest.mark.parametrize(("task", "strategy"), [("./series.py:Sign", "fedavg"), (None, "fedper")])
def test_each_sites_own_dataset_gives_the_simulations_model(task, strategy):
    write("series.py", PROJECT)
    data = {"source": "./series.py:everyone", "transform": "./series.py:jitter", "collate": "./series.py:collate"}
    scenario = {"data": data | {"task": task}, "partition": "site", "model": "./series.py:Net", "rounds": 2}
    scenario |= {"strategy": strategy}
    make_kits(scenario)
    deployed, simulated = deploy(lambda site: f"./series.py:{site}"), simulate(scenario)
    torch.testing.assert_close(deployed.weights, simulated.weights)
    assert deployed.metrics["row_loss"] == pytest.approx(simulated.metrics["row_loss"], rel=1e-5)


def test_a_flower_app_needs_no_data_at_its_sites():
    shutil.copytree(ROOT / "examples/flower-quickstart", "app")
    client, model = "./app/quickstart/client_app.py:app", "./app/quickstart/task.py:Net"
    make_kits({"client": client, "model": model, "rounds": 3})
    shutil.rmtree("app")
    deployed = deploy(lambda site: "")
    assert deployed.metrics["eval_acc"] > 0.6
    assert deployed.clients["train_rows"].tolist() == [479] * 3
    assert {line["examples"] for line in sent_by("a") if line.get("task") == "train"} == {479}


@pytest.mark.parametrize("labels", [["cough", "fever"], ["dose", "age"]])
def test_several_columns_of_targets_give_the_simulations_model(labels):
    Path("rows").mkdir()
    for seed, site in enumerate(SITES):
        table = visits(60, seed)[["age", "dose", "smoker"]].fillna(1000.0)
        table = table.assign(cough=table["smoker"] == "yes", fever=table["age"] > 35 + 20 * seed)
        table = table.assign(weight=table["age"] % 7 + 0.5)
        table.to_csv(f"rows/{site}.csv", index=False)
    scenario = {"data": {"source": "rows/*.csv", "label": labels}, "partition": "site", "rounds": 2}
    make_kits(scenario)
    deployed, simulated = deploy(lambda site: None), simulate(scenario)
    torch.testing.assert_close(deployed.weights, simulated.weights)
    assert deployed.metrics["loss"] == pytest.approx(simulated.metrics["loss"], rel=1e-5)
