"""What the fuzz tests share: their two lengths, damage to valid samples, and what counts as a clear refusal."""

import copy
from contextlib import contextmanager

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fedsim import InputError

_LONGER = 20
_LONGEST_MESSAGE = 3000

NUMBERS = st.sampled_from([0, 1, 2, 3, -1, 0.5, 1.0, -0.5, 1e-320, 1e308, 2**63, 10**29, float("inf"), float("nan")])


def fuzz(examples, *strategies):
    """Makes a check into a short test, and a `slow` one with another seed and many more examples."""

    def as_test(check):
        lengths = [pytest.param(1, id="short"), pytest.param(_LONGER, id="long", marks=pytest.mark.slow)]

        @pytest.mark.parametrize("length", lengths)
        def test(length):
            seed(length)(settings(max_examples=examples * length)(given(*strategies)(check)))()

        return test

    return as_test


@contextmanager
def clearly_refused(*starts):
    """Takes an InputError whose message is fit to show. Any other exception passes."""
    try:
        yield
    except InputError as error:
        message = str(error)
        assert 10 < len(message.encode()) < _LONGEST_MESSAGE
        assert message.startswith(starts or "")


@st.composite
def damaged(draw, samples, pieces=()):
    """One of these byte strings, with up to three stretches overwritten, inserted, repeated, removed or cut off."""
    content = draw(samples)
    inserts = st.binary(min_size=1, max_size=3) | st.sampled_from([b"\0", b"\xff\xff\xff\x7f", *pieces])
    random = draw(st.randoms(use_true_random=True))  # drawn places would crowd at the start
    for _ in range(draw(st.integers(1, 3))):
        start, insert = random.randint(0, len(content)), draw(inserts)
        before, after, span = content[:start], content[start:], random.randint(1, 12)
        edits = [insert + after[len(insert) :]] * 4 + [insert + after] * 3 + [after[:span] + after, after[span:], b""]
        content = before + random.choice(edits)
    return content


def nests(leaves, keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=5
    )


@st.composite
def altered(draw, samples, values):
    """One of these nests of lists and dicts, with one or two of its values replaced or removed."""
    nest = copy.deepcopy(draw(samples))
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(nest)):
            holder, key = draw(st.sampled_from(places))
            if draw(st.integers(0, 5)) == 5:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(draw(values))
    return nest


def _places(nest):
    for key in nest if isinstance(nest, dict) else range(len(nest)) if isinstance(nest, list) else ():
        yield nest, key
        yield from _places(nest[key])
