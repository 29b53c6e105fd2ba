import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsim import Part, Reply, Round
from fedsim.core.low_rank import Factored
from fedsim.core.replies import PartialAggregate, aggregate_in_turn, aggregate_stacks
from fedsim.core.round import Op, Request

from support import tensor, updates_of

ROUND = Round(1, {"w": tensor(10, 20)}, ["a", "b", "c"], 3)
EXPECTED = {"weights": Part(ROUND.weights), "size": Part(torch.zeros(()), weighted=False), "note": Part()}


def reply(w, examples, size=1.0, note=None, loss=None):
    return Reply({"weights": {"w": tensor(*w)}, "size": torch.tensor(size), "note": note}, examples, loss)


def test_each_way_of_reading():
    updates = updates_of(ROUND, EXPECTED, {"b": reply((14, 20), 1, 2.0, {"k": 1}), "a": reply((18, 16), 3, 4.0, "x")})
    assert (updates.clients, updates.examples) == (["b", "a"], [1, 3])
    # The updates are (4, 0) and (8, -4), so the mean is (4 + 24, 0 - 12) / 4.
    assert updates.mean()["w"].tolist() == [7, -3]
    assert updates.stacked()["w"].tolist() == [[4, 0], [8, -4]]
    size = updates.part("size")
    assert (size.sum(), size.mean(), size.stacked().tolist()) == (6, 3, [2, 4])
    assert updates.part("note").each() == {"b": {"k": 1}, "a": "x"}


def test_large_replies_are_added_up_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("fedsim.core.replies._GROUP_BYTES", 2 * ROUND.weights["w"].nbytes)
    made, held = [], []

    def replies():
        for name, w in zip("abcde", [(11, 20), (math.nan, 20), (10, 23), (14, 24), (5, 20)], strict=True):
            held.append(sum(one() is not None for one in made))
            made.append(weakref.ref(trained := tensor(*w)))
            yield name, Reply({"weights": {"w": trained}}, 1 + len(made) % 2)
            del trained

    total = aggregate_in_turn(replies(), {"weights": Part(ROUND.weights, "sum")}, lambda name: ROUND.weights)
    # 2 (1, 0) + 2 (0, 3) + (4, 4) + 2 (-5, 0)
    assert total.sums["weights"]["w"].tolist() == [-4, 10]
    assert (total.examples, list(total.dropped)) == ({"a": 2, "c": 2, "d": 1, "e": 2}, ["b"])
    assert held == [0, 1, 0, 1, 0]


def test_a_sum_keeps_no_single_client():
    expected = EXPECTED | {"weights": Part(ROUND.weights, "sum")}
    updates = updates_of(ROUND, expected, {"a": reply((11, 20), 1)})
    assert "weights" not in updates._replies.each
    with pytest.raises(ValueError, match="declare it as 'each'"):
        updates.stacked()
    with pytest.raises(LookupError, match="Did you mean 'size'"):
        updates.part("sizes")


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (reply((1, 2, 3), 1), "'w' has shape (3,), not (2,)"),
        (reply((1, math.inf), 1), "'w' holds NaN or infinity"),
        (reply((1, 2), 1, size=math.nan), "'size' holds NaN"),
        (reply((1, 2), 1, note=math.nan), "'note' is not finite JSON"),
        (reply((1, 2), 1, loss=math.nan), "loss is nan"),
        (reply((1, 2), 0), "examples is 0"),
        (reply((1, 2), -5), "examples is -5"),
        (reply((1, 2), 1.5), "examples is 1.5"),
        (reply((1, 2), math.nan), "examples is nan"),
        (Reply({"weights": ROUND.weights}, 1), "expects ['weights', 'size', 'note']"),
        (Reply(reply((1, 2), 1).parts | {"weights": {"v": tensor(1, 2)}}, 1), "differ in ['v', 'w']"),
        (Reply(reply((1, 2), 1).parts | {"size": 1.0}, 1), "is a float, but the strategy expects tensors"),
        (None, "returned a NoneType"),
    ],
)
def test_a_bad_reply_is_left_out_of_every_part(bad, reason):
    updates = updates_of(ROUND, EXPECTED, {"a": bad, "b": reply((11, 22), 2, size=5.0)})
    assert reason in updates._replies.dropped["a"]
    assert updates.clients == list(updates.part("note").each()) == ["b"]
    assert (updates.mean()["w"].tolist(), updates.part("size").sum()) == ([1, 2], 5)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 1000)), min_size=1, max_size=12), st.integers(1, 5))
def test_chunks_add_up_to_numpys_weighted_mean(clients, chunk):
    replies = [(str(n), reply((value, 0), count, loss=value)) for n, (value, count) in enumerate(clients)]
    request, total = Request(Op.TRAIN, ROUND, {name: {} for name, _ in replies}, EXPECTED), PartialAggregate()
    for start in range(0, len(replies), chunk):
        total.add(request.aggregate(dict(replies[start : start + chunk])))
    values, counts = zip(*clients, strict=True)
    mean = np.average(values, weights=counts)
    assert total.sums["weights"]["w"][0].item() / sum(counts) == pytest.approx(mean - 10, abs=1e-9)
    assert total.mean_loss() == pytest.approx(mean, abs=1e-9)


def test_factored_updates_are_summed_and_screened():
    left, right = tensor(1, 2, math.nan).view(3, 1, 1), tensor(3, 4, 5, 6, 7, 8).view(3, 1, 2)
    expected = {"weights": Part({"w": torch.zeros(1, 2)})}
    tally = aggregate_stacks({"a": 1, "b": 10, "c": 1}, {}, {"weights": {"w": Factored(left, right)}}, expected)
    # 1 * 1 * (3, 4) + 10 * 2 * (5, 6)
    assert (tally.sums["weights"]["w"].tolist(), list(tally.dropped)) == ([[103, 124]], ["c"])
