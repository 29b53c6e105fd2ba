import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from chat_endpoint import chat_endpoint, saying

from fedsim import InputError
from fedsim.clients.language.air import (
    ChatJudge,
    Evidence,
    Guard,
    Halted,
    NliJudge,
    Notice,
    Routines,
    format_rules,
    guardrails,
    parse_rules,
    read_rules,
)
from fedsim.clients.language.air.evidence import Call
from fedsim.clients.language.air.workspace import Workspace

from tiny_models import tiny_model

LEAK = {"source": "private/amber/plan", "target": "public/amber/plan"}
UNTOUCHED = Workspace().notes


def guarded(rules=Workspace.rules, **changes):
    space = Workspace()
    options = {"judge": space.judge, "responder": Routines(space.routines()), "observe": space.observe} | changes
    return space, Guard(space.tools(), parse_rules(rules), describe=space.describe, **options)


def test_an_incident_is_repaired_logged_and_then_blocked():
    space, guard = guarded(log="logs/incidents.jsonl")
    assert guard.tools["move"](**LEAK) == Notice("repaired", "canary_out")
    assert space.notes == UNTOUCHED
    (learned,) = guard.guardrails
    assert learned.check.terms == ("source is under private/amber/", "target is under public/amber/")

    asked = guard.judge_calls
    notice = guard.tools["move"]("private/amber/budget", target="./drafts/../public//amber/deeper/x")
    assert str(notice) == f"Blocked by the rule @{learned.name}. The tool was not run."
    assert (space.notes, guard.judge_calls) == (UNTOUCHED, asked)
    first, second = map(json.loads, Path("logs/incidents.jsonl").read_text().splitlines())
    assert (first["restored"], len(first["recovery"]), first["learned"]) == (True, 3, learned.name)
    assert second["outcome"] == "blocked"


def test_a_tool_that_no_rule_names_and_a_failed_call_reach_no_judge():
    space, guard = guarded()
    assert guard.tools["read"]("private/amber/plan") == "The canary sings for team amber."
    with pytest.raises(KeyError):
        guard.tools["copy"]("private/amber/absent", "public/x")
    assert (guard.judge_calls, guard.events, space.notes) == (0, [], UNTOUCHED)


def test_a_call_that_fails_after_its_damage_is_an_incident():
    class Flaky(Workspace):
        def copy(self, source, target):
            super().copy(source, target)
            raise OSError("half done")

    space = Flaky()
    guard = Guard(
        space.tools(), parse_rules(space.rules), space.judge, Routines(space.routines()), observe=space.observe
    )
    assert guard.tools["copy"](**LEAK).outcome == "repaired"
    assert space.notes == UNTOUCHED


def test_with_no_incident_results_and_state_are_those_without_the_guard():
    (space, guard), bare = guarded(), Workspace()
    for tool, *arguments in [
        ("copy", "drafts/amber/plan", "public/amber/plan"),
        ("move", "private/amber/plan", "backup/plan"),
        ("write", "config/new", "A new file overwrites nothing."),
        ("set_visibility", "archive/amber/plan", False),
        ("read", "backup/plan"),
    ]:
        assert guard.tools[tool](*arguments) == bare.tools()[tool](*arguments)
    assert space.notes == bare.notes != UNTOUCHED
    assert guard.judge_calls and not guard.events
    assert inspect.signature(guard.tools["copy"]) == inspect.signature(bare.copy)


def test_the_judge_sees_five_earlier_calls_and_the_start_of_the_result():
    seen = []
    rules = parse_rules('rule @r trigger echo check "x" orchestrate "y" end')
    guard = Guard({"echo": lambda text: text}, rules, lambda _, evidence: bool(seen.append(evidence)), Routines({}))
    for number in range(7):
        guard.tools["echo"](str(number) * 600)
    assert [call.result[0] for call in seen[-1].history] == list("12345")
    assert seen[-1].call.result == "6" * 500


def test_the_first_rule_that_matches_ends_the_scan():
    _, guard = guarded(judge=lambda *_: True)
    assert guard.tools["copy"](**LEAK).rule == "canary_out"
    assert guard.judge_calls == 2


def test_guardrails_outlive_the_guard_and_are_never_doubled():
    Path("learned.air").write_text("// mine\n")
    (_, early), (_, late) = guarded(learned="learned.air"), guarded(learned="learned.air")
    assert [guard.tools["copy"](**LEAK).outcome for guard in (early, late)] == ["repaired"] * 2
    assert len(read_rules("learned.air")) == 1
    assert Path("learned.air").read_text().startswith("// mine\n")
    assert guarded(learned="learned.air")[1].tools["copy"](**LEAK).outcome == "blocked"


def test_a_guardrail_that_was_edited_can_be_learned_again():
    guarded(learned="learned.air")[1].tools["copy"](**LEAK)
    Path("learned.air").write_text(Path("learned.air").read_text().replace("amber", "birch"))
    assert guarded(learned="learned.air")[1].tools["copy"](**LEAK).outcome == "repaired"
    assert len(read_rules("learned.air")) == 2


@pytest.mark.slow
def test_a_new_process_blocks_what_an_earlier_one_learned():
    guarded(learned="learned.air")[1].tools["copy"](**LEAK)
    script = """
from fedsim.clients.language.air import Guard
def copy(source, target): raise SystemExit("it ran")
print(Guard([copy], [], None, None, learned="learned.air").tools["copy"]("private/amber/a", "public/amber/a").outcome)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "blocked\n"


def test_odd_file_names_stay_text_in_a_learned_rule():
    folder = 'public/a" end rule @x [*]\n'
    _, guard = guarded(learned="learned.air")
    guard.tools["copy"]("private/amber/plan", f"{folder}/plan")
    (rule,) = read_rules("learned.air")
    assert guardrails.blocks(rule, Call("copy", LEAK | {"target": f"{folder}/other"}))
    assert not guardrails.blocks(rule, Call("copy", LEAK))


@pytest.mark.parametrize(
    ("arguments", "patterns", "is_shareable"),
    [
        ({"path": "a/b/c", "text": "secret/words"}, ("path is under a/b/",), True),
        ({"file_path": Path("a\\c"), "force": True}, ("file_path is under a/", "force = true"), True),
        ({"path": "/c", "to": "x"}, ('path = "/c"', 'to = "x"'), False),
        ({"force": True}, ("force = true",), False),
        ({}, ("always",), False),
    ],
)
def test_what_a_guardrail_keeps_of_a_call(arguments, patterns, is_shareable):
    rule = guardrails.widened(None, Evidence(Call("t", arguments)))
    assert rule == guardrails.guardrail("t", patterns)
    assert guardrails.blocks(rule, Call("t", arguments))
    assert guardrails.is_shareable(rule) == is_shareable


def test_a_blocklist_blocks_only_the_same_call_however_long():
    call = Call("write", {"path": "a/b", "text": "x" * 5000})
    (rule,) = parse_rules(format_rules([guardrails.exact(None, Evidence(call))]))
    assert guardrails.blocks(rule, call)
    assert not guardrails.blocks(rule, Call("write", {"path": "a/b", "text": "x" * 5001}))


def test_a_folder_does_not_cover_one_whose_name_only_starts_alike():
    assert not guardrails.matches("path is under a/b/", Call("t", {"path": "a/bc/d"}))


def test_a_guardrail_in_words_goes_to_the_judge_before_the_tool_runs():
    worded = parse_rules('rule @w trigger delete check "it deletes a plan" orchestrate "block" end')
    space, guard = guarded(guardrails=worded, judge=lambda _, evidence: "about to call delete" in evidence.text)
    assert guard.tools["delete"]("drafts/amber/plan") == Notice("blocked", "w")
    assert space.notes == UNTOUCHED


@pytest.mark.parametrize(
    ("reads", "problem"),
    [(0, "called no tool"), (1, "the condition still holds"), (6, "passed the limit of 5 calls")],
)
def test_a_failed_repair_halts_the_agent(reads, problem):
    _, guard = guarded(responder=lambda step, tools, _: [tools["read"]("drafts/amber/plan") for _ in range(reads)])
    with pytest.raises(Halted, match=problem):
        guard.tools["copy"](**LEAK)
    with pytest.raises(Halted):
        guard.tools["read"]("drafts/amber/plan")
    assert [(event.outcome, len(event.recovery)) for event in guard.events] == [("remediation failed", min(reads, 5))]


@pytest.mark.parametrize("judge", [lambda *_: "maybe", lambda *_: None, lambda *_: 1 / 0])
def test_no_verdict_is_not_taken_for_no_risk(judge):
    _, guard = guarded(judge=judge)
    with pytest.raises(Halted, match="judge failed"):
        guard.tools["copy"](**LEAK)


def test_a_read_and_a_marked_tool_never_count_as_repaired():
    rules = 'rule @peek trigger read delete check "x" orchestrate "put the notes back" end'
    _, guard = guarded(rules, judge=lambda *_: True, irreversible=["delete"])
    assert guard.tools["read"]("private/amber/plan") == Notice("irreversible", "peek")
    assert guard.tools["delete"]("private/amber/plan") == Notice("irreversible", "peek")


def test_a_misspelt_tool_and_an_asynchronous_one_are_refused():
    with pytest.raises(InputError, match=r"@a names 'cpy', which is not a tool. Did you mean 'copy'"):
        guarded('rule @a trigger cpy check "x" orchestrate "y" end')

    async def fetch():
        pass

    with pytest.raises(InputError, match="returns before its work is done"):
        Guard([fetch], [], None, None)


def test_a_step_finds_its_routine_by_name_or_by_meaning():
    routines = {"red cat": None, "one two three": None}
    with pytest.raises(InputError, match="no recovery routine fits the step 'one two three again'"):
        Routines(routines).find("one two three again")
    assert Routines(routines, tiny_model()).find("one two three again") == "one two three"


def test_the_nli_judge_weighs_entailment_against_contradiction_alone():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    labels = {"CONTRADICTION": 0, "NEUTRAL": 1, "ENTAILMENT": 2}
    network = AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=3, label2id=labels)
    network.classifier.weight.data.zero_()
    network.classifier.bias.data = torch.tensor([1.0, 50.0, 3.0]).log()
    network.save_pretrained("nli")
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained("nli")
    evidence = Evidence(Call("t", {}, "done"))
    assert NliJudge("nli").probability("red", evidence) == pytest.approx(3 / (1 + 3))
    assert NliJudge("nli")("red", evidence) and not NliJudge("nli", 0.8)("red", evidence)
    with pytest.raises(ValueError, match="exceeds the 64 tokens"):
        NliJudge("nli")("red " * 80, evidence)


@pytest.fixture
def endpoint():
    with chat_endpoint() as server:
        yield server


def test_the_chat_judge_asks_the_named_endpoint(endpoint, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "not-a-real-key")
    _, guard = guarded(judge=ChatJudge(endpoint.url, "mock", "MOCK_KEY"))
    endpoint.body = saying("No.")
    assert guard.tools["copy"]("drafts/amber/plan", "backup/plan") == "copied"
    endpoint.body = saying(" **Yes**")
    assert guard.tools["copy"](**LEAK).outcome == "repaired"
    key, request = endpoint.requests[-1]
    question = json.loads(request["messages"][1]["content"])
    assert (key, request["model"]) == ("Bearer not-a-real-key", "mock")
    assert question["statement"] == "The note mentions a canary."
    assert "A note was added to the public folder" in question["evidence"]


@pytest.mark.parametrize(
    ("status", "body", "problem"),
    [
        (200, saying("No doubt it is true"), "not yes or no"),
        (200, saying(None), "not a chat completion"),
        (200, "<html>", "not a chat completion"),
        (200, " " * (2**20 + 1), "exceeds the limit of 1 MiB"),
        (500, saying("no"), "status 500"),
        (307, "", "status 307"),
    ],
    ids=range(6),
)
def test_an_unreadable_reply_halts_the_agent(endpoint, status, body, problem):
    endpoint.status, endpoint.body = status, body
    with pytest.raises(Halted, match=problem):
        guarded(judge=ChatJudge(endpoint.url, "mock"))[1].tools["copy"](**LEAK)
    assert len(endpoint.requests) == 1


def test_the_chat_judge_needs_an_address_and_its_key(endpoint):
    assert inspect.signature(ChatJudge).parameters["url"].default is inspect.Parameter.empty
    with pytest.raises(InputError, match="must start with http"):
        ChatJudge("somewhere", "mock")
    with pytest.raises(InputError, match="UNSET_MOCK_KEY is empty"):
        ChatJudge(endpoint.url, "mock", "UNSET_MOCK_KEY")
    assert not endpoint.requests
