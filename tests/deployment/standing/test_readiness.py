"""Which sites a study waits for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.deployment.standing.readiness import Needs, Position
from fedsim.deployment.standing.study import Roster

LETTERS = {
    "+": Position.READY,
    "?": Position.UNDECIDED,
    "!": Position.CONFIRMING,
    " ": Position.ABSENT,
    "-": Position.REFUSES,
    "0": Position.ABSTAINS,
}
OPEN, CLOSED = (Roster(sites=[*"abc"], closed_because=reason) for reason in (None, "it needs the same sites"))


@pytest.mark.parametrize(
    ("letters", "needs", "roster", "expected"),
    [
        ("+++", {}, None, ("ready", "abc", "")),
        ("++?", {}, None, ("waiting", "", "")),
        ("++ ", {}, None, ("waiting", "", "")),
        ("+?-", {}, None, ("refused", "", "")),
        ("++0", {}, None, ("ready", "ab", "")),
        ("000", {}, None, ("refused", "", "")),
        ("+00", {"has_secure_sum": True}, None, ("refused", "", "")),
        # d was added after the study was submitted.
        ("++++", {}, None, ("ready", "abcd", "")),
        ("+++?", {}, None, ("waiting", "", "")),
        ("+++ ", {}, None, ("ready", "abc", "")),
        ("+++-", {}, None, ("ready", "abc", "")),
        ("++-", {"quorum": 2}, None, ("ready", "ab", "")),
        ("++ ", {"quorum": 2}, None, ("ready", "ab", "")),
        ("++?", {"quorum": 2}, None, ("waiting", "", "")),
        ("+ -", {"quorum": 2}, None, ("waiting", "", "")),
        ("+--", {"quorum": 2}, None, ("refused", "", "")),
        ("++ ", {"quorum": 2, "test_site": "c"}, None, ("waiting", "", "")),
        ("+-+", {"quorum": 2, "test_site": "c"}, None, ("refused", "", "")),
        ("++++", {}, OPEN, ("ready", "abc", "d")),
        ("+++?", {}, OPEN, ("ready", "abc", "")),
        ("+++!", {}, OPEN, ("waiting", "", "")),
        ("++!", {"quorum": 2}, None, ("waiting", "", "")),
        ("++++", {}, CLOSED, ("ready", "abc", "")),
        ("++0", {}, OPEN, ("refused", "", "")),
        ("++-", {"quorum": 2}, OPEN, ("ready", "abc", "")),
    ],
)
def test_by_hand(letters, needs, roster, expected):
    positions = dict(zip("abcd", map(LETTERS.get, letters), strict=False))
    state, sites, newcomers = Needs("abc", **needs).readiness(positions, roster)
    assert (state, "".join(sites), "".join(newcomers)) == expected


@given(st.lists(st.sampled_from(Position), min_size=3, max_size=5), st.none() | st.integers(1, 3))
def test_a_study_begins_only_with_sites_that_are_ready(listed, quorum):
    positions = dict(zip("abcde", listed, strict=False))
    state, sites, _ = Needs("abc", quorum).readiness(positions, None)
    assert {positions[site] for site in sites} <= {Position.READY}
    assert len(sites) >= (quorum or 1) if state == "ready" else not sites
