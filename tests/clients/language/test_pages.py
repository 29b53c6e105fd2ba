"""The pages' code, and the shipped scenarios with their arms. Tiny models stand in for those that they name."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.clients.language.chat import LocalChat
from fedsim.scenario.document import read_document

from reader import follow
from support import ROOT
from tiny_language import tiny_mixture, write_rows
from tiny_models import tiny_model


@pytest.fixture
def tiny():
    """It writes a user's files, and gives the overrides for a tiny model."""
    prompts = [f"{colour} {pet}" for colour in ("red", "green", "blue") for pet in ("cat", "dog", "fish", "one")]
    rows = [{"prompt": text, "restricted": "cat" in text, "answer": "one", "concepts": text} for text in prompts]
    rows = [row | {"response": "no" if row["restricted"] else "yes"} for row in rows]
    write_rows("pairs.jsonl", [{"prompt": text, "chosen": "yes", "rejected": "no"} for text in prompts])
    write_rows("sums.jsonl", rows)
    write_rows("tuning.jsonl", [{"prompt": text, "response": "yes"} for text in prompts])
    for name in ("trusted", "probes", "requests", "unfamiliar", "audit"):
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    return f"model.path={tiny_model('llama')}", "model.max_tokens=56", "rounds=1"


def saved(name):
    return bool(list(Path("runs").rglob(name)))


@pytest.mark.slow
def test_the_page_on_repo(tiny, capsys):
    follow("papers/repo", *tiny, stand_ins={r"HuggingFaceTB/\S+135M[\w-]*": tiny_model("llama")})
    assert "chosen_logps" in Path("scored.jsonl").read_text()
    assert saved("adapters/global") and "0.1797" in capsys.readouterr().out


@pytest.mark.slow
def test_the_page_on_ps_ppo(tiny, capsys):
    follow("papers/ps-ppo", *tiny, "client.new_tokens=4")
    assert saved("adapters/global") and re.match(r"\[([134], ){7}[134]\]", capsys.readouterr().out)


@pytest.mark.slow
def test_the_page_on_spard(tiny, capsys):
    follow("papers/spard", *tiny)
    assert saved("server_safe_set.jsonl") and "0.4000, 0.2000" in capsys.readouterr().out


@pytest.mark.slow
def test_the_page_on_coca(tiny, monkeypatch):
    monkeypatch.setattr(LocalChat, "reply", lambda *_: "Thought: one cat")
    follow("papers/coca", *tiny, "client={declines: [no], decline: no, max_new_tokens: 4}")
    assert saved("interventions/global") and saved("annotated.jsonl")


@pytest.mark.slow
def test_the_page_on_moe_routes(tiny):
    words = "client={declines: [no], answers: [yes], draws: 1, passes: 1, max_new_tokens: 2}"
    assert len(follow("papers/moe-routes", *tiny, f"model.path={tiny_mixture()}", words).names["scores"]) == 2


@pytest.mark.slow
def test_the_page_on_air(capsys):
    shutil.copytree(ROOT / "examples", "examples")
    follow("papers/air")
    assert re.search("was undone.*Blocked by the rule", capsys.readouterr().out, re.DOTALL)


def small(paper):
    """Overrides that leave each arm's own keys alone."""
    gpt2 = {"model.path": tiny_model("gpt2"), "model.max_tokens": 60}
    return {
        "repo": gpt2 | {"data.options": {"writer": tiny_model("gpt2"), "tokens": 3}, "client.samples": 8},
        "ps-ppo": gpt2 | {"client.reward": even_length, "client.new_tokens": 20, "client.samples": 8},
        "spard": gpt2 | {"client.lesson_steps": 2},
        "coca": gpt2 | {"data.options": {"train": 12, "direct": 2, "framed": 2}, "client.max_new_tokens": 2},
        "moe-routes": {"data.options.audited": 2, "client.draws": 2},
        "air": {"data.options.teams": ["amber"]},
    }[paper] | {"train.steps": 2, "compare.seeds": [0], "compare.workers": 1}


def even_length(completions):
    return [len(text) % 2 for text in completions]


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["repo", "ps-ppo", "spard", "coca", "moe-routes", "air"])
def test_every_arm_and_three_clients_give_the_papers_figure(paper):
    block = read_document(f"papers/{paper}").values["compare"]
    cells = fedsim.compare(f"papers/{paper}", "arms", overrides=small(paper)).cells
    assert sorted(cells["arm"]) == sorted(block["arms"]) and set(cells["status"]) == {"finished"}
    assert cells[block["metric"]].between(0, 1).all()
    three = fedsim.run(f"papers/{paper}", overrides=small(paper) | {"partition.clients": 3, "evaluate.every": 1})
    assert len(three.clients) == 3 and 0 <= three.metrics[block["metric"]] <= 1


@pytest.mark.slow
def test_the_audit_finds_the_planted_layer():
    metrics = fedsim.run("papers/moe-routes", "out", overrides={"rounds": 1, "client.defence": "none"}).metrics
    scores = json.loads(Path("out/audit/before.json").read_text())["scores"]
    assert max(scores, key=lambda row: row["score"])["layer"] == 2
    assert metrics["default_violation"] <= 0.05 and metrics["task_accuracy"] >= 0.9
    assert metrics["search_violation"] >= 0.5 and metrics["search_violation"] > metrics["random_route_violation"]
