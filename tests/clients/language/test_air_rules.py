import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.clients.language.air import Rule, format_rules, parse_rules, read_rules
from fedsim.clients.language.air.rules import MAX_CHARACTERS, MAX_DEPTH, MAX_STRING, Compound, holds

TEXTS = st.text(st.sampled_from('ab "\\/*\n\r\t\0\x85\u2028é😀\U000e0001&|!()'), min_size=1).filter(str.strip)
SEVERAL = st.lists(TEXTS, min_size=1, max_size=2).map(tuple)
CONDITIONS = st.recursive(
    TEXTS,
    lambda inner: (
        st.builds(Compound, st.sampled_from(["&&", "||"]), st.lists(inner, min_size=2, max_size=3).map(tuple))
        | st.builds(Compound, st.just("!"), st.tuples(inner))
    ),
    max_leaves=5,
)


def checking(condition):
    return f'rule @a trigger t check {condition} orchestrate "s" end'


@settings(max_examples=40)
@given(st.builds(Rule, st.sampled_from(["a", "no_1", "é-b.c"]), SEVERAL, CONDITIONS, SEVERAL))
def test_a_written_rule_reads_back_the_same(rule):
    assert parse_rules(format_rules([rule])) == [rule]


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*checking('! ( "x" && "y" ) ||').split(), '"', "\\", "/*", "//", "\n"])))
def test_any_text_is_rules_or_one_error_with_its_place(pieces):
    try:
        rules = parse_rules(" ".join(pieces))
    except InputError as error:
        assert str(error).startswith("the rules, line ")
    else:
        assert parse_rules(format_rules(rules)) == rules


def test_comments_bare_tools_and_several_steps():
    text = """// one
        rule @out /* two
        lines */ trigger copy "send mail" check "see http://x/*" && !("b" || "c") orchestrate "first" "then" end"""
    check = Compound("&&", ("see http://x/*", Compound("!", (Compound("||", ("b", "c")),))))
    assert parse_rules(text) == [Rule("out", ("copy", "send mail"), check, ("first", "then"))]


def test_a_condition_has_pythons_truth_table_and_stops_when_settled():
    (rule,) = parse_rules(checking('("a" && !"b") || "c"'))
    for a, b, c in itertools.product([False, True], repeat=3):
        assert holds(rule.check, {"a": a, "b": b, "c": c}.get) == ((a and not b) or c)
    assert holds(rule.check, {"a": True, "b": False}.__getitem__)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule a", "line 1, column 6: found 'a'. Write @ and the rule's name here."),
        ('rule @a\n  trigger t\n  check "x\n', "line 3, column 9: the string does not end on its line"),
        (checking('"x"').removesuffix(" end"), "found the end of the text. Write `end` here."),
        (checking('"x" && "y" || "z"'), "column 36: && and || are mixed"),
        (checking(r'"C:\data"'), "column 28: this is not a valid escape"),
        (checking('" "'), "the string is empty"),
        (checking("“x”"), "straight quotes"),
        (checking("__import__"), "Write a condition in double quotes"),
        ("\r\r/* x", "line 3, column 1: the comment never ends"),
        (checking('"x"') + "\n" + checking('"y"'), "line 2, column 7: there is already a rule @a"),
        (checking("(" * 100_000), f"column {25 + MAX_DEPTH}: brackets and ! nest deeper than the limit"),
        (checking("!" * 100_000), "nest deeper than the limit"),
        (checking(f'"{"x" * (MAX_STRING + 1)}"'), "the string exceeds the limit"),
        (" " * (MAX_CHARACTERS + 1), "exceeds the limit of 1,000,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(InputError) as caught:
        parse_rules(text)
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it(encoding):
    Path("r.air").write_bytes(("// é\r\n" + checking('"café"') + "\r\n").encode(encoding))
    assert read_rules("r.air")[0].check == "café"
