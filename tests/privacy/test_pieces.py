import math
from fractions import Fraction
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsim import InputError
from fedsim.common.parts import clip_rows
from fedsim.common.randomness import Secret, keyed_globals
from fedsim.transforms.audit import advantage_bound, measure_advantage
from fedsim.transforms.privacy import masking
from fedsim.transforms.privacy.accounting import Ledger
from fedsim.transforms.privacy.ring import DOUBLE, NARROW, WIDE, OutOfRange, add

from support import tensor


def whole(words):
    return sum(int(word) << 64 * limb for limb, word in enumerate(words[:, 0]))


def test_clipping_by_hand():
    rows = torch.stack([tensor(3, 4), tensor(0.3, 0.4), tensor(0, 0), tensor(-3e300, 4e300)])
    torch.testing.assert_close(clip_rows(rows, 2), torch.stack([tensor(1.2, 1.6), rows[1], rows[2], tensor(-1.2, 1.6)]))


@given(st.lists(st.sampled_from([0, 1, 2**63, 2**64 - 1, 2**64 - 2]), min_size=8, max_size=8), st.sampled_from([1, -1]))
def test_carries_follow_pythons_integers(limbs, sign):
    first, second = np.array(limbs, np.uint64).reshape(2, 4, 1)
    assert whole(add(first, second, sign)) == (whole(first) + sign * whole(second)) % 2**256


@pytest.mark.parametrize("ring", [NARROW, DOUBLE, WIDE], ids=str)
@settings(max_examples=40)
@given(data=st.data())
def test_encoding_rounds_to_the_nearest_step(ring, data):
    value = data.draw(st.floats(-ring.limit(3), ring.limit(3), exclude_min=True, exclude_max=True))
    words, steps = ring.encode(np.array([value]), 3), round(Fraction(value) * 2**ring.fraction_bits)
    assert whole(words) == steps % 2 ** (64 * ring.limbs)
    assert ring.decode(add(add(words, words), words))[0] == pytest.approx(3 * value, rel=1e-15, abs=3 * ring.rounding)


@pytest.mark.parametrize("value", [2.0**38 / 10, -1e30, math.inf, math.nan])
def test_a_value_out_of_range_is_an_error(value):
    with pytest.raises(OutOfRange, match=r"under 2.75e\+10 from each site"):
        NARROW.encode(np.array([0, value]), 10)


def test_any_three_of_five_shares_give_the_secret_and_two_do_not():
    assert all(pow(base, masking.PRIME - 1, masking.PRIME) == 1 for base in (2, 3, 5, 7))
    secret = b"\xff" * 32
    shares = dict(enumerate(masking.split_secret(secret, 3, range(1, 6)), start=1))
    for count in (2, 3):
        for points in combinations(shares, count):
            joined = masking.join_shares(map(shares.get, points), masking.interpolation_weights(points))
            assert (joined == secret) == (count == 3)


def test_the_secret_source_has_the_right_laws_and_ignores_every_seed():
    with keyed_globals(0, "test"):
        normal, uniform = Secret().standard_normal(100_000), Secret().random(100_000)
    with keyed_globals(0, "test"):
        assert not np.isin(Secret().standard_normal(10), normal).any()
    assert stats.kstest(normal, "norm").pvalue > 1e-9
    assert stats.kstest(uniform, "uniform").pvalue > 1e-9


def test_the_ledger_is_on_disk_at_once_and_never_starts_again_silently():
    path = Path("ledger")
    Ledger(path).charge(["a", "b"])
    Ledger(path, must_exist=True).charge(["a"])
    assert Ledger(path).rounds == {"a": 2, "b": 1}
    for spoil in (lambda: path.write_bytes(b"x" * 999), lambda: path.write_bytes(b""), path.unlink):
        spoil()
        with pytest.raises(InputError, match="epsilon would be too low"):
            Ledger(path, must_exist=True)


def test_the_audit_finds_the_distance_between_two_normal_laws():
    rng = np.random.default_rng(0)
    for shift in (0, 1):
        advantage, margin = measure_advantage(rng.normal(size=20_000), rng.normal(shift, size=20_000))
        assert abs(advantage - (2 * stats.norm.cdf(shift / 2) - 1)) < 1.5 * margin < 0.03


def test_the_bound_is_that_of_randomised_response():
    # At e^epsilon = 3 it tells the truth with the chance 3/4: 3/4 - 1/4. Two steps have odds of 9, and delta (1 + 3).
    assert advantage_bound(math.log(3), 0) == pytest.approx(0.5)
    assert advantage_bound(math.log(3), 0.01, steps=2) == pytest.approx((8 + 2 * 0.04) / 10)
    assert advantage_bound(1e9, 1e-5) == 1
