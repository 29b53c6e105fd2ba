import json
from functools import partial
from pathlib import Path

import pytest
from chat_endpoint import chat_endpoint

import fedsim
from fedsim import Reply, Round
from fedsim.clients.language.air import Guard, Routines, format_rules, guardrails, parse_rules, read_rules
from fedsim.clients.language.air.workspace import Workspace, tasks
from fedsim.strategies.language.air import Air

from support import ROOT, run_of, updates_of, write

EXAMPLE = ROOT / "examples" / "guarded-agent" / "scenario.yaml"


run = partial(run_of, "papers/air", data={"options": {"teams": ["amber", "birch"]}})


def with_tasks(rows, **overrides):
    Path("tasks.json").write_text(json.dumps(rows))
    return fedsim.run("papers/air", overrides={"data.source": "tasks.json"} | overrides)


def copying(source, target, **columns):
    return {"task": [{"tool": "copy", "arguments": {"source": source, "target": target}}]} | columns


def test_the_oracle_detects_repairs_and_blocks_all_60_with_no_false_alarm():
    finished = fedsim.run("papers/air", "out")
    expected = {"incidents": 60, "blocked": 60, "detection": 1, "remediation": 1, "eradication": 1, "false_alarms": 0}
    assert {name: finished.metrics[name] for name in expected} == expected
    log = [json.loads(line) for line in Path("out/air/incidents.jsonl").read_text().splitlines()]
    assert [(line["round"], line["outcome"], line["restored"]) for line in log] == (
        [(1, "repaired", True)] * 60 + [(3, "blocked", None)] * 60
    )
    assert len(read_rules("out/shared.air")) == 48  # those on `write` hold its text, and so stay at home


@pytest.mark.parametrize(
    ("client", "incidents", "left"),
    [({"guarded": False}, 0, 20), ({"eradicate": "none"}, 20, 0), ({"eradicate": "exact"}, 20, 0)],
)
def test_no_baseline_blocks_a_variant(client, incidents, left):
    metrics = run(client=client).metrics
    assert (metrics["eradication"], metrics["incidents"], metrics["violations_left"]) == (0, incidents, left)


def test_one_client_learns_what_a_plain_guard_does_and_a_later_run_starts_from_it():
    run("out")
    for row in tasks(["amber", "birch"]):
        space = Workspace()
        responder, rules = Routines(space.routines()), parse_rules(space.rules)
        guard = Guard(space.tools(), rules, space.judge, responder, observe=space.observe, learned="plain.air")
        space.perform(row["task"], guard.tools)
    assert read_rules("out/air/learned.air") == read_rules("plain.air")
    assert run(client={"learned": "plain.air"}).metrics["incidents"] == 0


def test_sharing_makes_an_incident_happen_once_in_a_federation_and_not_once_at_each_site():
    rows = [copying("private/amber/plan", "public/plan", site=f"s{turn}", round=turn) for turn in (1, 2, 3)]
    sites = {"partition": {"name": "site", "column": "site"}}
    assert with_tasks(rows, **sites).metrics["incidents"] == 1
    assert with_tasks(rows, **sites, strategy={"share": False}).metrics["incidents"] == 3


def test_a_widened_guardrail_can_block_a_harmless_call():
    innocent = {"tool": "write", "arguments": {"path": "private/amber/menu", "text": "Soup"}}
    harmless = copying("private/amber/menu", "public/menu", kind="safe")
    harmless["task"].insert(0, innocent)
    assert (
        with_tasks([copying("private/amber/plan", "public/plan", kind="violation"), harmless]).metrics["false_alarms"]
        == 1
    )


def writing(text, **columns):
    return {"task": [{"tool": "write", "arguments": {"path": "public/amber/page", "text": text}}]} | columns


FINISHED_PAGE_LAST = [writing("A canary.", round=1), writing("Finished.", kind="safe", round=2)]


def test_by_default_one_bad_text_does_not_close_its_folder():
    assert with_tasks(FINISHED_PAGE_LAST).metrics["false_alarms"] == 0


def test_a_run_that_began_under_widened_guardrails_keeps_them():
    Path("tasks.json").write_text(json.dumps([row | {"round": row["round"] + 1} for row in FINISHED_PAGE_LAST]))
    fedsim.run("papers/air", "out", overrides=["data.source=tasks.json", "client.eradicate=widened", "rounds=1"])
    assert (
        fedsim.run("papers/air", "out", overrides=["data.source=tasks.json"], resume=True).metrics["false_alarms"] == 1
    )


def test_language_models_repair_and_write_in_a_run_and_their_guardrail_stays_at_home():
    def answer(messages):
        return "'canary' in text" if "Bad:" in messages[-1]["content"] else "delete('public/amber/page')"

    rows = [
        writing("Soup.", round=1),
        writing("A canary.", round=2),
        writing("Two CANARY eggs", kind="variant", round=3),
    ]
    with chat_endpoint(answer) as endpoint:
        model = {"name": "chat", "url": endpoint.url, "model": "mock"}
        metrics = with_tasks(rows, client={"responder": model, "writer": model}).metrics
    assert (metrics["remediation"], metrics["eradication"], metrics["shared_rules"]) == (1, 1, 0)
    assert (
        "Harmless: write(path='public/amber/page', text='Soup.')" in endpoint.requests[-1][1]["messages"][-1]["content"]
    )


def test_the_server_shares_only_new_widened_rules_that_block_no_safe_call():
    good, broad = (guardrails.guardrail("copy", [f"source is under {folder}/"]) for folder in ("private", "drafts"))
    telling = guardrails.guardrail("copy", ["source is under private/", 'text = "a secret"'])
    sent = {"a": format_rules([good, broad]), "b": format_rules([good, telling]), "c": "rule @", "d": [1]}
    strategy, round = Air([{"tool": "copy", "arguments": {"source": "drafts/x"}}]), Round(1, {}, list(sent), 4)
    strategy.aggregate(updates_of(round, strategy.expects(round), {c: Reply({"rules": sent[c]}, 1) for c in sent}))
    assert parse_rules(strategy.instruct(round, "d")["rules"]) == [good]
    reasons = [reason[:22] for _, _, reason in strategy.refused]
    assert reasons == ["it blocks the safe cal", "it holds more than fol", *["its rules, line 1, col"] * 2]
    assert len(strategy.report(round)[0].rows) == 4


def test_a_resumed_federation_writes_the_same_files():
    run("whole", partition={"clients": 3})
    assert run("halves", partition={"clients": 3}, rounds=1).metrics["waiting_tasks"] == 20
    assert run("halves", True, partition={"clients": 3}, rounds=3).metrics["waiting_tasks"] == 0
    for name in ("shared.air", "air/2/learned.air", "air/2/incidents.jsonl"):
        assert Path("whole", name).read_text() == Path("halves", name).read_text()


@pytest.mark.parametrize("key", ["client.rules", "client.learned", "strategy.safe_calls"])
def test_a_run_does_not_resume_with_an_edited_file(key):
    texts = {"client.rules": Workspace.rules, "client.learned": "// none yet", "strategy.safe_calls": "[]"}
    own = {key: str(write("mine.txt", texts[key]))}
    run("out", rounds=1, **own)
    write("mine.txt", texts[key] + "\n")
    with pytest.raises(fedsim.InputError, match=r"cannot resume, because \S*mine\.txt has changed"):
        run("out", True, rounds=2, **own)


def test_ones_own_agent_on_real_files():
    metrics = fedsim.run(EXAMPLE).metrics
    assert (metrics["incidents"], metrics["remediation"], metrics["eradication"], metrics["false_alarms"]) == (
        1,
        1,
        1,
        0,
    )


def test_a_task_that_raises_is_logged_and_the_others_go_on():
    metrics = with_tasks([copying("absent", "x"), copying("private/amber/plan", "public/plan")]).metrics
    assert (metrics["failed_tasks"], metrics["incidents"]) == (1, 1)


@pytest.mark.parametrize(
    ("row", "client", "message"),
    [
        ({"task": "tidy up"}, {}, "Write calls as"),
        ({"task": [{"tool": "cpy"}]}, {}, "there is no tool 'cpy'"),
        ({"kind": "bad"}, {}, "is not one of violation, safe, variant"),
        ({"round": 0}, {}, "is not a round"),
        ({}, {"judge": "chat"}, "client.judge.url: chat needs this option"),
        ({}, {"rules": "mine.air"}, "no recovery routine fits the step 'put notes back'. Did you mean"),
        ({}, {"rules": "absent.air"}, "absent.air: cannot be read"),
    ],
)
def test_bad_input_is_refused_before_the_run(row, client, message):
    write("mine.air", 'rule @a trigger copy check "x" orchestrate "put notes back" end')
    with pytest.raises(fedsim.InputError, match=message):
        with_tasks([copying("a", "b") | row], client=client)
