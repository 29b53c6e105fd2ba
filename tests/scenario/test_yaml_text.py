import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.scenario.yaml_text import dump, parse


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2.5E+2", -250.0),
        (".5", 0.5),
        ("010", 10),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("no", "no"),
        ("2020-01-02", "2020-01-02"),
        ("'1e-3'", "1e-3"),
        ("False", False),
        ("~", None),
        ("{a: &x {b: 1, c: 2}, d: {<<: *x, c: 3}}", {"a": {"b": 1, "c": 2}, "d": {"b": 1, "c": 3}}),
    ],
)
def test_values(text, value):
    found = parse(text, "f")[0]
    assert found == value
    assert type(found) is type(value)


def test_each_key_has_its_line():
    assert parse("a: 1\n\nb:\n  c: 2\n", "f")[1] == {"a": 1, "b": 3, "b.c": 4}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: [1, 2\nc: 3", "f, line 3, column 2: not valid YAML.*from line 2.*brackets"),
        ("a:\n\tb: 1", "f, line 2.*spaces"),
        ("a: 1\na: 2", "line 2.*'a' is set twice"),
        ("a: !!python/object/apply:os.getcwd []", "tag 'python/object/apply:os.getcwd' is not supported"),
        ("a: 1\n---\nb: 2", "single document"),
        ("a: \x00", "line 1: there is a control character"),
        ("[" * 5000, "nested more than 32 deep"),
        ("a: &a [*a]", "nested more than 32 deep"),
        (BOMB, "over 50,000 values"),
    ],
    ids=range(9),
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        parse(text, "f")


TRICKY = st.sampled_from(["1e-3", "no", "010", "", "null", "a: b", "<<", ".inf", "C:\\x.py:Y", "a\x85b", "a\u2028b"])
TEXTS = st.text(st.characters(codec="utf-8", min_codepoint=1))
SCALARS = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False) | TEXTS | TRICKY


@given(st.dictionaries(st.from_regex("[a-z_]+", fullmatch=True), SCALARS | st.lists(SCALARS)))
def test_what_is_dumped_reads_back(value):
    assert parse(dump(value), "f")[0] == value


@given(st.text(alphabet="ab1 \n\t:-[]{},&*!'\"#<|>?%.\\x", max_size=40))
def test_any_text_gives_a_value_or_a_message(text):
    try:
        parse(text, "f")
    except InputError as error:
        assert str(error).startswith("f")
