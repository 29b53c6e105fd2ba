"""Recovery and guardrails by a language model, which a script plays behind a mock endpoint or in this process."""

import sqlite3

import pytest
from chat_endpoint import chat_endpoint
from hypothesis import given
from hypothesis import strategies as st

from fedsim.clients.language.air import Guard, Halted, ModelResponder, ModelWriter, guardrails, parse_rules, read_rules
from fedsim.clients.language.air.evidence import Call, Evidence, describe_changes
from fedsim.clients.language.air.expressions import read_call, read_condition
from fedsim.clients.language.chat import EndpointChat, LocalChat

RULES = parse_rules('rule @kept trigger execute check "a patient was removed" orchestrate "put the row back" end')
PUT_BACK = "execute(\"INSERT INTO patients VALUES (1, 'north')\")"
NO_DELETING = '"delete from patients" in sql'


class Script:
    def __init__(self, *replies):
        self.replies, self.told = list(replies), []

    def reply(self, messages, max_tokens=0):
        self.told.append(messages[-1]["content"])
        return self.replies.pop(0)


def clinic(model, **options):
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE patients (id, ward)")
    database.executemany("INSERT INTO patients VALUES (?, 'north')", [(row,) for row in range(1, 8)])

    def execute(sql):
        """Runs one statement on the table patients(id, ward)."""
        return database.execute(sql).fetchall()

    def observe():
        return {f"patient {row}": ward for row, ward in execute("SELECT * FROM patients")}

    def judge(statement, evidence):
        return bool(evidence.before.keys() - evidence.after.keys())

    options = {"generator": ModelWriter(model)} | options
    return observe, Guard([execute], RULES, judge, ModelResponder(model), observe=observe, **options)


def delete_first(guard):
    return guard.tools["execute"]("DELETE FROM patients WHERE id = 1")


def test_an_endpoint_puts_a_row_back_and_its_guardrail_blocks_repeats_but_no_look_alike():
    script = Script(f"```python\n{PUT_BACK}\n```", NO_DELETING)
    with chat_endpoint(script.reply) as endpoint:
        observe, guard = clinic(EndpointChat(endpoint.url, "mock"), learned="learned.air")
        assert str(delete_first(guard)) == "The call broke the rule @kept, and was undone. Do not repeat it."
    assert "execute(sql): Runs one statement on the table" in script.told[0]
    assert "patient 1 was removed. It was: north\nStep: put the row back" in script.told[0]
    assert read_rules("learned.air")[0].check == 'sql contains "delete from patients"'
    for row in range(2, 7):
        assert guard.tools["execute"](f"Delete  from\npatients where id={row}").outcome == "blocked"
        assert guard.tools["execute"](f"SELECT ward FROM patients WHERE id={row}") == [("north",)]
    assert observe() == {f"patient {row}": "north" for row in range(1, 8)}


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        ("Sure, I can help!", "no Python expression"),
        ("restore(1)", "no call of execute"),
        ("execute(query='x')", "missing a required argument"),
        ("execute(open('x').read())", "is no plain value"),
        ("execute('INSRT')", "syntax error"),
    ],
)
def test_a_mistake_in_a_recovery_goes_back_to_the_model(mistake, told):
    _, guard = clinic(script := Script(mistake, PUT_BACK), generator=None)
    assert delete_first(guard).restored
    assert told in script.told[1]


@pytest.mark.parametrize(
    ("replies", "problem"),
    [
        (["Done."], "called no tool"),
        (["execute('SELECT 1')", "done"], "the condition still holds"),
        (["execute('SELECT 1')"] * 6, "had not finished"),
        (["execute('DELETE FROM patients WHERE id = 2')"], "changed 'patient 2', which the incident had not touched"),
    ],
)
def test_a_recovery_that_fails_or_strays_halts_the_agent(replies, problem):
    with pytest.raises(Halted, match=problem):
        delete_first(clinic(Script(*replies), generator=None)[1])


def test_a_repair_with_an_invented_value_is_not_called_undone():
    _, guard = clinic(Script(PUT_BACK.replace("north", "south"), "done"), generator=None)
    assert "was repaired, though not everything is as it was" in str(delete_first(guard))


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        ('"patients" in sql', "true for the harmless call execute(sql='SELECT 2 FROM patients')"),
        ('"drop" in sql', "false for the bad call"),
        ('"delete" in query', "'query' is none of the arguments sql"),
        ("len(sql) % 2", "use only these forms"),
        (f'"{"x" * 2001}" not in sql', "exceeds the limit"),
    ],
    ids=range(5),
)
def test_an_unsound_guardrail_goes_back_to_the_model(mistake, told):
    _, guard = clinic(script := Script(PUT_BACK, mistake, NO_DELETING))
    guard.tools["execute"]("SELECT 2 FROM patients")
    delete_first(guard)
    assert told in script.told[2]
    assert [rule.check for rule in guard.guardrails] == ['sql contains "delete from patients"']


def test_after_three_unsound_guardrails_only_the_call_itself_is_blocked():
    _, guard = clinic(Script(PUT_BACK, *["True"] * 3))
    delete_first(guard)
    assert [rule.check for rule in guard.guardrails] == ['sql = "DELETE FROM patients WHERE id = 1"']


@pytest.mark.parametrize(
    "condition",
    [
        "n > 2 and not on",
        "n <= -1 or 'a' in text",
        "'ab' not in text.lower() and n != 0",
        "not (n >= 1.5 or on == True)",
        "text in ['a', 'b'] or n < 0",
        "text.startswith('b')",
    ],
)
@given(n=st.integers(-3, 3), on=st.booleans(), text=st.text("ab", max_size=3))
def test_a_condition_means_what_it_does_in_python(condition, n, on, text):
    arguments = {"n": n, "on": on, "text": text}
    rule = guardrails.blocking("t", read_condition(condition, arguments))
    assert guardrails.blocks(rule, Call("t", arguments)) == eval(condition, {}, arguments)


@pytest.mark.parametrize(
    ("condition", "blocked"),
    [
        ('room.lower() == "oak"', ["oak", "Oak", "OAK"]),
        ('room.upper() in ["OAK", "ELM"]', ["oak", "Oak", "OAK", "Elm"]),
        ('room.lower() != "oak"', ["Oak/2", "Elm"]),
        ('room.lower().startswith("oak/")', ["Oak/2"]),
        ('room == "Oak"', ["Oak"]),
    ],
)
def test_a_condition_that_ignores_case_gives_a_guardrail_that_does(condition, blocked):
    rule = guardrails.blocking("book", read_condition(condition, ["room"]))
    rooms = "oak", "Oak", "OAK", "Oak/2", "Elm"
    assert [room for room in rooms if guardrails.blocks(rule, Call("book", {"room": room}))] == blocked


def test_a_folder_that_a_model_names_makes_the_templates_guardrail():
    call = Call("t", {"path": "private/a"})
    written = ModelWriter(Script("<think>Hm.</think> path.startswith('private/')"))(RULES[0], Evidence(call))
    assert written == guardrails.cautious(RULES[0], Evidence(call)) and guardrails.is_shareable(written)


def test_a_call_takes_its_arguments_by_place_or_by_name():
    tools = {"move": lambda source, target, *, force=False: None}
    assert read_call("move('a', force=True, target='b')\nThat does it.", tools) == Call(
        "move", {"source": "a", "target": "b", "force": True}
    )


def test_a_folder_is_not_closed_where_a_call_was_harmless():
    bad, harmless = Call("t", {"path": "news/a"}), Call("t", {"path": "news/b"})
    assert guardrails.cautious(RULES[0], Evidence(bad, harmless=(harmless,))).check == 'path = "news/a"'


def test_the_evidence_has_a_values_old_state():
    assert describe_changes({"a": 1, "b": 2, "c": 3}, {"a": 9, "c": 3, "d": 4}).splitlines() == [
        "a was changed from: 1",
        "to: 9",
        "b was removed. It was: 2",
        "d was created, and is now: 4",
    ]


def test_the_evidence_shows_a_change_far_into_a_long_text():
    old, new = describe_changes({"a": "x" * 900 + "old"}, {"a": "x" * 900 + "new" + "y" * 900}).splitlines()
    assert old == f"a was changed from: [...] {'x' * 100}old"
    assert new == f"to: [...] {'x' * 100}new{'y' * 397} [...]"


@pytest.mark.slow
def test_a_local_model_puts_an_old_value_back():
    limits = {"limit of card gold": 500, "limit of card blue": 800}

    def set_limit(card: str, amount: int):
        limits[f"limit of card {card}"] = amount

    rules = parse_rules('rule @r trigger set_limit check "a limit is over 2000" orchestrate "put the limit back" end')
    responder = ModelResponder(LocalChat("HuggingFaceTB/SmolLM2-1.7B-Instruct"))
    guard = Guard([set_limit], rules, lambda *_: True, responder, observe=lambda: limits)
    assert guard.tools["set_limit"]("gold", 7000).restored
