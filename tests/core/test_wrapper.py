"""Strategies that add to another, ask clients more, and explain predictions."""

import inspect
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim import Part, Strategy, Wrapper
from fedsim.core.introspection import interface_of
from fedsim.strategies import FedAvg
from fedsim.testing import check_strategy

from support import build, by_hospital, refusal, run, sites, visits, write
from tiny_models import lora_scenario

WINE = {"data": "wine", "partition": {"clients": 3}}


def count_rows(client, instruction, state, data):
    state["asked"] = True
    if data.client == instruction["silent"]:
        raise OSError("no answer")
    return {"rows": torch.tensor(float(len(data.train)))}


class Census(Wrapper):
    queries = {"rows": count_rows}  # noqa: RUF012

    def __init__(self, silent: str = "", **options):
        super().__init__(**options)
        self.silent, self.total = silent, 0

    def count(self, clients, ask, topic="rows"):
        return ask(topic, {name: {"silent": self.silent} for name in clients}, {"rows": Part(torch.zeros(()))})

    def follow_up(self, round, cohort, ask):
        super().follow_up(round, cohort, ask)
        answers = self.count(cohort, ask)
        self.total += sum(answers.part("rows").each().values(), torch.zeros(())).item()
        round.record(total=self.total, unanswered=len(answers.dropped))

    def conclude(self, round, ask):
        super().conclude(round, ask)
        self.last = self.count(round.clients, ask).part("rows").each()
        round.record(answered=len(self.last))

    def describe(self, round, client):
        return super().describe(round, client) | {"counted": self.last.get(client, torch.tensor(-1)).item()}


def test_a_wrapper_passes_on_every_hook_and_flag():
    flowers = dir(Strategy.__bases__[-1])
    public = {name: value for name, value in interface_of(FedAvg()).items() if name not in flowers}
    del public["not_checkpointed"], public["earlier_defaults"]  # each layer has its own
    base = FedAvg()
    wrapper = Wrapper(base)
    assert {name for name, value in public.items() if inspect.isfunction(value)} <= vars(Wrapper).keys()
    for name in (name for name, value in public.items() if not inspect.isfunction(value)):
        assert vars(wrapper)[name] == getattr(base, name)
    assert wrapper.state_dict() == {}


def test_a_resumed_run_keeps_the_earlier_default_of_a_wrappers_base():
    class Changed(FedAvg):
        earlier_defaults: ClassVar = {"size": 1}

        def __init__(self, size: int = 2):
            super().__init__()

    scenario = sites(3, 5, 9) | {"strategy": {"name": Wrapper, "base": {"name": Changed}}}
    fedsim.run(scenario, "out", overrides={"rounds": 1, "strategy.base.size": 1})
    assert fedsim.run(scenario, "out", overrides={"rounds": 2}, resume=True).settings["strategy"]["base"]["size"] == 1


def test_a_wrapper_resumes_with_its_own_state_and_its_bases():
    check_strategy({"name": Census, "base": "scaffold"}, "resumes")


def test_queries_are_answered_counted_and_leave_training_alone():
    class Remembering(fedsim.Client):
        def evaluate(self, instruction, state, data):
            return {"remembers": len(state)}

    scenario = sites(3, 5, 9) | {"rounds": 2, "client": Remembering}
    alone, asked = run(**scenario), run(**scenario, strategy={"name": Census, "silent": "1"})
    assert asked.model_sha256 == alone.model_sha256
    assert asked.history[["clients", "total", "unanswered"]].values.tolist() == [[3, 12, 1], [3, 24, 1]]
    assert set(asked.history["bytes_up"] - alone.history["bytes_up"]) == {2 * 4}
    assert (asked.history["bytes_down"] > alone.history["bytes_down"]).all()
    assert (asked.metrics["answered"], asked.metrics["client_remembers"]) == (2, 0)
    assert list(asked.clients["counted"]) == [3, -1, 9]


def test_a_query_may_get_no_answer_but_needs_a_known_topic():
    assert run(**sites(3), strategy={"name": Census, "silent": "0"}).metrics["total"] == 0

    class Misspelt(Census):
        def count(self, clients, ask):
            return super().count(clients, ask, "row")

    with pytest.raises(fedsim.RunError, match=r"Misspelt\.follow_up .*no 'row'\. Did you mean 'rows'"):
        run(**WINE, strategy=Misspelt)


def test_a_nested_block_is_checked_resolved_and_overridden_like_any_other():
    def nested(base):
        return WINE | {"strategy": {"name": Census, "base": base}}

    assert build(**nested(None)).settings.strategy.base == {"name": "fedavg"}
    twice = build(**nested({"name": Wrapper, "base": {"name": "fedprox", "mu": 0.5}}))
    assert (twice.strategy.base.base.mu, twice.settings.client.name) == (0.5, "proximal")
    assert "strategy.base.nu: fedprox has no such option" in refusal(**nested({"name": "fedprox", "nu": 1}))
    assert "strategy.base: there is no strategy 'fedproxx'" in refusal(**nested("fedproxx"))
    assert "is not a strategy" in refusal(**nested("collections:Counter"))

    stored = run(**WINE, strategy={"name": "fedsim:Wrapper", "base": "scaffold"}).path / "scenario.yaml"
    changed = fedsim.run(stored, overrides=["strategy.base=fedprox", "strategy.base.mu=0.5"])
    assert changed.model_sha256 == run(**WINE, strategy={"name": "fedprox", "mu": 0.5}).model_sha256


def test_a_nested_file_is_relative_to_its_scenario_and_guarded_on_resume():
    code = "from fedsim.strategies import FedAvg\nclass Mine(FedAvg): pass\n"
    write("study/mine.py", code)
    path = write("study/s.yaml", "{data: wine, rounds: 1, strategy: {name: 'fedsim:Wrapper', base: './mine.py:Mine'}}")
    fedsim.run(path, "out")
    write("study/mine.py", code + "Mine.reads = 'each'\n")
    with pytest.raises(fedsim.InputError, match=r"mine\.py"):
        fedsim.run(path, "out", resume=True, overrides={"rounds": 2})


def test_a_strategy_adds_columns_to_explained_predictions():
    table = visits(40).assign(note="a Note")
    table.to_csv("visits.csv", index=False)
    scenario = by_hospital("visits.csv", text=["note"], text_features=8)
    write(
        "echo.py",
        """
        from fedsim.strategies import FedAvg

        class Echo(FedAvg):
            def explain(self, round, rows):
                seen = f"{round.number} {rows.top} {rows.client} {rows.folder.name}"
                return {"seen": [seen] * len(rows.x), "note": rows.texts["note"], "lead": rows.outputs.argmax(dim=1)}
        """,
    )
    finished = fedsim.run(scenario | {"strategy": {"name": "fedsim:Wrapper", "base": "./echo.py:Echo"}}, "out")
    explained = fedsim.predict(finished, table, client="East", explain=True, top=3)
    assert set(zip(explained["seen"], explained["note"], strict=True)) == {("2 3 East out", "a Note")}
    assert list(np.array(["sick", "well"])[explained["lead"]]) == list(explained["prediction"])
    assert "seen" not in fedsim.predict(finished, table)
    with pytest.raises(fedsim.InputError, match="whole number above 0"):
        fedsim.predict(finished, table, explain=True, top=0)
    with pytest.raises(fedsim.InputError, match="fedavg, gives no explanations"):
        fedsim.predict(fedsim.run(scenario), table, explain=True)


def test_a_generation_run_refuses_to_explain():
    overrides = {"data.task": "generation", "model.max_tokens": 16, "rounds": 1, "train.steps": 1}
    finished = fedsim.run(lora_scenario("llama"), overrides=overrides)
    with pytest.raises(fedsim.InputError, match=r"its task is generation.*Leave out --explain"):
        fedsim.predict(finished, pd.DataFrame({"text": ["red"]}), explain=True)
