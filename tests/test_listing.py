"""Lists of names in messages."""

import pytest

from fedsim.common.errors import listed


@pytest.mark.parametrize(
    ("names", "options", "text"),
    [
        ("", {}, ""),
        ("a", {}, "a"),
        ("abc", {"most": 3}, "a, b and c"),
        ("abcde", {"most": 2}, "a, b and 3 more"),
        ("ab", {"last": "or"}, "a or b"),
    ],
)
def test_names_are_listed_as_in_a_sentence(names, options, text):
    assert listed(list(names), **options) == text
