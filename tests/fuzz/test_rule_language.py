import re
from pathlib import Path

import pytest
from fuzz.inputs import clearly_refused, damaged, fuzz
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.clients.language.air.rules import MAX_DEPTH, format_rules, holds, parse_rules, read_rules, statements

SAMPLE = r"""// Two rules.
rule @copied-secret
  trigger "copy file" move_file
  check ("it holds a key" || "it is \"private\"") && !"the user asked for it" /* or implied it */
  orchestrate "Delete the copy." "Tell the user é\u00e9\n."
end
rule @b trigger shell check !!"x" orchestrate "y" end
"""
PIECES = [*b'" \\ \\u \\ud800 /* */ // ! ( ) && || @ rule end check'.split(), b"\r", b"\n", b"(" * 40, b"x" * 2001]
GAPS = st.sampled_from([" ", "\t", "\n", "\r\n", "\r", ' /* " && */ ', ' // "a" ||\n', "\N{NO-BREAK SPACE}"])


def _joined(operator, terms):
    return ["(", *[token for term in terms for token in (operator, *term)][1:], ")"]


TERMS = st.recursive(
    st.sampled_from("abc").map(lambda letter: [f'"{letter}"']),
    lambda inner: (
        inner.map(lambda term: ["!", *term])
        | st.builds(_joined, st.sampled_from(["&&", "||"]), st.lists(inner, min_size=1, max_size=3))
    ),
    max_leaves=8,
)


def checking(condition):
    return f'rule @r trigger t check {condition} orchestrate "s" end'


@fuzz(20, TERMS, GAPS)
def test_a_condition_means_what_it_would_in_python(tokens, gap):
    (rule,) = parse_rules(checking(gap.join(tokens)))
    in_python = " ".join({"!": "not", "&&": "and", "||": "or"}.get(token, token.strip('"')) for token in tokens)
    assert statements(rule.check) == [token.strip('"') for token in tokens if token.startswith('"')]
    for case in range(8):
        truths = {letter: bool(case >> place & 1) for place, letter in enumerate("abc")}
        assert holds(rule.check, truths.get) == eval(in_python, {}, truths)


@fuzz(20, st.lists(st.sampled_from(["!", '("a" && ', "("]), min_size=MAX_DEPTH - 2, max_size=MAX_DEPTH + 2))
def test_nesting_is_read_up_to_its_limit_and_can_be_written_again(openings):
    text = checking("".join(openings) + '"b"' + ")" * sum(opening != "!" for opening in openings))
    rules = None
    with clearly_refused("the rules, line 1"):
        rules = parse_rules(text)
    assert (rules is not None) == (len(openings) <= MAX_DEPTH)
    assert rules is None or parse_rules(format_rules(rules)) == rules


@fuzz(60, damaged(st.sampled_from([SAMPLE.encode(), SAMPLE.encode("utf-16")]), PIECES))
def test_a_damaged_file_gives_rules_that_read_back_or_a_message(content):
    Path("own.air").write_bytes(content)
    rules = []
    with clearly_refused("own.air"):
        rules = read_rules("own.air")
    assert parse_rules(format_rules(rules).encode().decode()) == rules
    for rule in rules:  # they go into prompts and reports
        assert not re.search("[\ud800-\udfff]", "".join([*rule.tools, *statements(rule.check), *rule.steps]))


def test_half_of_a_character_is_refused_and_a_whole_one_is_read():
    assert parse_rules(checking(r'"\ud83d\ude00"'))[0].check == "\N{GRINNING FACE}"
    with pytest.raises(InputError, match=r"line 1, column 25: .* half of a character"):
        parse_rules(checking(r'"\ud83d"'))
