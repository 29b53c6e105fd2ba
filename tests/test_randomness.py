import random

import numpy as np
import pytest
import torch
from scipy import stats

from fedsim.common.randomness import borrowed_globals, globals_position, keyed_globals, stream

DRAWS = [lambda: torch.rand(1).item(), np.random.rand, np.random.randn, random.random]


def test_every_part_of_the_key_matters():
    keys = [(0, "a", "b", 0), (1, "a", "b", 0), (0, "c", "b", 0), (0, "a", "c", 0), (0, "a", "b", 1), (0, "ab", "", 0)]
    draws = [stream(*key).integers(2**62) for key in keys]
    assert len(set(draws)) == len(keys)
    assert draws == [stream(*key).integers(2**62) for key in keys]


def test_neighbouring_keys_give_uniform_first_draws():
    draws = [stream(0, "shuffle", str(client), 1).random() for client in range(2000)]
    assert stats.kstest(draws, "uniform").pvalue > 0.01


@pytest.mark.parametrize("draw", DRAWS)
def test_global_generators_are_keyed_inside_and_untouched_outside(draw):
    before, values = globals_position(), []
    for seed in (0, 0, 1):
        with keyed_globals(seed, "test"):
            inside = globals_position()
            values.append(draw())
            assert globals_position() != inside
    assert values[0] == values[1] != values[2]
    assert globals_position() == before


def test_borrowing_changes_no_draw_and_gives_the_generators_back():
    def draws():
        with keyed_globals(1, "outer"):
            first = np.random.randn()
            with keyed_globals(1, "inner"):
                inner = np.random.randn(), torch.rand(()).item()
            return first, inner, np.random.randn(), torch.rand(()).item()

    np.random.randn()  # leaves half a pair cached
    plain, position = draws(), globals_position()
    with borrowed_globals():
        assert draws() == draws() == plain
    assert globals_position() == position
