import base64
import json
import math

import numpy as np
import pytest
from scipy import stats

from fedsim.common.randomness import keyed_globals
from fedsim.transforms.privacy.masking import PHASES, SumFailed
from fedsim.transforms.privacy.summing import Summand, secure_sum


class Wire:
    """Sites behind JSON. `lost` gives the phase from which a site no longer answers."""

    def __init__(self, vectors, threshold=0.5, lost=(), alter=lambda phase, site, reply: reply):
        self.sites = {name: Summand(name, vector, threshold) for name, vector in vectors.items()}
        self.length, self.threshold = len(next(iter(vectors.values()))), threshold
        self.lost, self.alter, self.sent, self.seen = dict(lost), alter, {}, {}

    def __call__(self, phase, messages):
        self.sent[phase] = messages = json.loads(json.dumps(messages))
        present = [site for site in messages if self.lost.get(site) != phase]
        replies = {site: self.alter(phase, site, self.sites[site].answer(phase, messages[site])) for site in present}
        self.seen[phase] = json.loads(json.dumps(replies))
        return self.seen[phase]

    def total(self):
        return secure_sum(list(self.sites), self.length, self, self.threshold)


def counting(sites):
    return {f"site {number}": [2.0**number, -0.5] for number in range(sites)}


def test_summaries_from_1e_minus_18_to_1e30_add_up_to_the_last_digit():
    rng, vectors = np.random.default_rng(0), {}
    for site in range(10):  # Adult's fnlwgt, a concentration in moles, and a time in microseconds
        columns = rng.gamma(3.2, 59_000, 3256), rng.normal(0, 1e-10, 3256), rng.uniform(1e12, 2e13, 3256)
        vectors[str(site)] = [3256, *(np.sum(column**power) for column in columns for power in (1, 2))]
    exact = [math.fsum(values) for values in zip(*vectors.values(), strict=True)]
    assert exact[2] > 1e15
    np.testing.assert_allclose(Wire(vectors, 1.0).total().values, exact, rtol=3e-16)


@pytest.mark.parametrize("phases", [*([phase] * 3 for phase in PHASES), PHASES[1:]], ids=str)
def test_three_of_ten_may_drop_out_at_any_phase(phases):
    lost = dict(zip(["site 0", "site 4", "site 9"], phases, strict=True))
    values, sites = Wire(vectors := counting(10), 0.7, lost).total()
    assert sites == [site for site in vectors if lost.get(site, "unmask") == "unmask"]
    assert values.tolist() == np.sum([vectors[site] for site in sites], axis=0).tolist()


@pytest.mark.parametrize("phase", PHASES)
def test_below_the_threshold_the_server_gets_too_few_shares_of_anything(phase):
    wire = Wire(counting(5), lost={f"site {number}": phase for number in range(3)})
    with pytest.raises(SumFailed, match=f"needs 3 sites, and has 2 after the phase '{phase}'"):
        wire.total()
    assert len(wire.seen.get("unmask", ())) == 2 * (phase == "unmask")


def test_by_default_no_site_may_be_missing():
    with pytest.raises(SumFailed, match="needs 5 sites"):
        secure_sum(list(counting(5)), 2, Wire(counting(5), lost={"site 1": "advertise"}))


def test_an_upload_of_zeros_is_uniform_and_owes_nothing_to_the_seed():
    uploads = []
    for _ in range(2):
        with keyed_globals(0, "test"):
            wire = Wire(dict.fromkeys("abc", np.zeros(8192)))
            assert not wire.total().values.any()
        uploads.append(np.frombuffer(base64.b64decode(wire.seen["mask"]["a"]["masked"]), np.uint8).reshape(-1, 8))
    for place in range(8):
        assert stats.chisquare(np.bincount(uploads[0][:, place], minlength=256)).pvalue > 1e-9
    assert (uploads[0] == uploads[1]).mean() < 0.01


def test_a_site_guards_its_own_threshold_and_answers_each_phase_once():
    (wire := Wire(counting(5))).total()
    for phase in PHASES:
        with pytest.raises(ValueError, match="repeated or out of turn"):
            wire.sites["site 0"].answer(phase, wire.sent[phase]["site 0"])
    with pytest.raises(ValueError, match="threshold does not fit"):
        secure_sum(list(counting(5)), 2, Wire(counting(5), threshold=1.0), threshold=0.5)

    wire = Wire(counting(5), lost=dict.fromkeys(counting(5), "unmask"))
    with pytest.raises(SumFailed):
        wire.total()
    with pytest.raises(ValueError, match="fewer sites remain"):
        wire.sites["site 0"].answer("unmask", {"senders": ["site 0", "site 1"]})


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("junk", [None, {"masked": "AAAA"}])
def test_a_malformed_reply_is_a_dropout(phase, junk):
    wire = Wire(counting(4), alter=lambda at, site, reply: junk if (at, site) == (phase, "site 0") else reply)
    assert wire.total().values[0] == 14 + (phase == "unmask")


def test_a_wrong_share_fails_the_sum_and_does_not_spoil_it():
    def swap(phase, site, reply):
        return reply | {"site 1": reply["site 2"]} if (phase, site) == ("unmask", "site 0") else reply

    with pytest.raises(SumFailed, match="do not fit together"):
        Wire(counting(3), alter=swap).total()
