import itertools
import json
import math
import runpy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.clients.optimization.inverse import (
    Allocations,
    FeasibleSet,
    Groups,
    Learner,
    SpanningTrees,
    Subsets,
    mistake_bound,
)
from fedsim.clients.optimization.inverse.demos import choices, worst_case
from fedsim.clients.optimization.inverse.estimates import centroid, exact_centroid, sampled_centroid, topological

from support import ROOT, read_csv, write

replay = runpy.run_path(str(ROOT / "benchmarks/inverse_optimization.py"))["replay"]
ITEMS = list("abcdef")
SETS = {
    "pair": (Subsets("be"), 2),
    "subset": (Subsets("abdef", 2), 10),
    "groups": (Groups(["abc", "def"], [1, 2]), 9),
    "trees": (SpanningTrees(dict(zip(ITEMS, itertools.combinations(range(4), 2), strict=True))), 16),  # Cayley
    "forests": (SpanningTrees({"a": (0, 1), "b": (0, 1), "c": (2, 2), "d": (3, 4)}), 2),
    "allocation": (Allocations({"a": 2, "c": 1, "d": 2, "f": 0}, 3), 5),
}


def actions_of(offer):
    counts = itertools.product(range(4 if isinstance(offer, Allocations) else 2), repeat=len(offer.items))
    every = ({item: n for item, n in zip(offer.items, each, strict=True) if n} for each in counts)
    return [action for action in every if action in offer]


def value(action, worth):
    return sum(worth[item] * count for item, count in sorted(action.items()))


def order_of(size, pairs):
    learner = Learner(range(size), "topological")
    learner.learn(pairs, {})
    return learner.above


@pytest.mark.parametrize("name", SETS)
def test_each_set_obeys_the_exchange_rule_and_finds_its_best(name):
    (offer, count), unit = SETS[name], np.eye(6, dtype=int)
    actions = actions_of(offer)
    points = {tuple(action.get(item, 0) for item in ITEMS) for action in actions}
    assert len(points) == count
    for x, y in itertools.permutations(map(np.array, points), 2):
        for i in np.flatnonzero(x > y):
            assert any(
                {tuple(x - unit[i] + unit[j]), tuple(y + unit[i] - unit[j])} <= points for j in np.flatnonzero(x < y)
            )
    for worth in (dict(zip(ITEMS, row, strict=True)) for row in np.random.default_rng(0).random((10, 6))):
        ranking, best = (
            sorted(ITEMS, key=worth.get, reverse=True),
            max(actions, key=lambda action: value(action, worth)),
        )
        assert offer.best(ranking) == FeasibleSet.best(offer, ranking) == best
        assert [a for a in actions if all(worth[i] > worth[j] for i, j in offer.comparisons(a))] == [best]


def test_estimates_by_hand():
    rng = np.random.default_rng(0)
    assert centroid(order_of(4, []), rng).tolist() == exact_centroid(order_of(4, []))[0].tolist() == [0.5] * 4
    assert centroid(order_of(4, [(0, 1), (1, 2), (2, 3)]), rng).tolist() == [0.8, 0.6, 0.4, 0.2]
    assert exact_centroid(order_of(16, []))[1] == math.factorial(16)
    assert topological(order_of(4, [(2, 0), (3, 2)])).tolist() == [1, 4, 2, 3]
    assert [mistake_bound(size) for size in (8, 10, 16)] == [23, 32, 66]
    assert [mistake_bound(10, corruptions=count) for count in (2, 8)] == [100, 304]


@settings(max_examples=20)
@given(st.permutations(range(7)), st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=9))
def test_the_centroid_is_the_mean_of_the_consistent_orders(hidden, pairs):
    pairs = [(i, j) for i, j in pairs if hidden[i] > hidden[j]]
    ranks = np.array([each for each in itertools.permutations(range(1, 8)) if all(each[i] > each[j] for i, j in pairs)])
    assert exact_centroid(order_of(7, pairs))[1] == len(ranks)
    assert centroid(order_of(7, pairs), None) == pytest.approx(ranks.mean(axis=0) / 8, abs=1e-12)


def test_the_sampled_centroid_is_near_the_exact_one_and_serves_large_orders():
    above, rng = order_of(9, [(0, 1), (0, 2), (2, 3), (4, 3), (5, 6), (6, 3), (7, 0)]), np.random.default_rng(0)
    assert sampled_centroid(above, rng) == pytest.approx(exact_centroid(above)[0], abs=0.05)
    star = centroid(order_of(20, [(0, item) for item in range(1, 20)]), rng)
    assert star == pytest.approx([20 / 21] + [10 / 21] * 19, abs=0.05)


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from(["centroid", "topological"]), st.integers(0, 3))
def test_the_bounds_hold_on_any_stream(seed, rule, corruptions):
    rng, learner, mistakes = np.random.default_rng(seed), Learner(ITEMS, rule), 0
    worth, false = dict(zip(ITEMS, rng.random(6), strict=True)), rng.choice(30, corruptions, replace=False)
    truth = sorted(ITEMS, key=worth.get, reverse=True)
    for round, name in enumerate(rng.choice(list(SETS), 40)):
        offer, orders = SETS[name][0], exact_centroid(learner.above)[1]
        is_mistake = learner.recommend(offer) != offer.best(truth)
        learner.observe(offer, offer.best(truth[::-1] if round in false else truth))
        mistakes += is_mistake
        if is_mistake and rule == "centroid" and not corruptions:
            assert exact_centroid(learner.above)[1] <= (1 - 1 / math.e) * orders
    assert mistakes <= mistake_bound(6, rule, corruptions) and learner.cycles <= corruptions
    assert corruptions or all(worth[ITEMS[i]] > worth[ITEMS[j]] for i, j in np.argwhere(learner.above))


@pytest.mark.parametrize(("items", "expected"), [(4, 4), (8, 13), (16, 38)])
def test_against_the_adversary(items, expected):
    counts = [(replay(worst_case(items, rule), rule=rule)[0] > 0).sum() for rule in ("topological", "centroid")]
    assert counts == [items * (items - 1) // 2, expected] and expected <= mistake_bound(items)


def test_a_cycle_restarts_or_is_skipped_and_the_gradient_steps_by_hand():
    learners = [Learner("abc"), Learner("abc", on_cycle="skip"), Learner("abc", "gradient")]
    for learner, (offer, chosen) in itertools.product(learners, [("ab", "b"), ("bc", "c"), ("ac", "a")]):
        learner.observe(Subsets(offer), {chosen: 1})
    assert [(each.cycles, "".join(each.ranking)) for each in learners[:2]] == [(1, "abc"), (1, "cba")]
    # (-1, 1, 0) / sqrt 2; then (-1, 0, 1) / sqrt 2; then (1, 0, -1) / sqrt 3 is added.
    assert learners[2].worth == pytest.approx((2**-0.5 - 3**-0.5) * np.array([-1, 0, 1]))


def run(*overrides, out=None, **more):
    return fedsim.run("papers/inverse-optimization", out, overrides=overrides, **more)


def ranking_of(finished):
    return [row["item"] for row in read_csv(finished.path / "ranking.csv")]


@pytest.mark.parametrize("rule", ["centroid", "gradient"])
def test_one_client_and_three_taking_turns_equal_the_plain_learner_also_when_resumed(rule):
    regrets, learner = replay(choices(rows=50, corruptions=3), rule=rule)
    short = "data.options={rows: 50, corruptions: 3}", f"strategy.rule={rule}"
    turns = *short, "partition.clients=3", "strategy.turns=true"
    run(*turns, "rounds=20", out="out")
    for finished in (run(*short), run(*turns, out="out", resume=True)):
        assert finished.history["regret"].tolist() == pytest.approx(regrets.cumsum())
        assert (finished.metrics["mistakes"], finished.metrics["contradictions"]) == (
            (regrets > 0).sum(),
            learner.cycles,
        )
        assert ranking_of(finished) == learner.ranking


def test_three_clients_at_once_pool_their_comparisons():
    finished = run("data.options={rows: 90, corruptions: 0}", "partition.clients=3")
    assert finished.rounds == 30 and finished.metrics["agreement"] == 1
    assert (np.diff(finished.history["mistakes"], prepend=0) > 0).sum() <= mistake_bound(10)
    assert ranking_of(finished) == replay(choices(rows=90, corruptions=0))[1].ranking


LOG = [
    {"offered": "tea; café", "chosen": "café"},
    {"offered": ["tea", "milk", "=1+1"], "chosen": None, "take": 2},
    {"offered": [["tea", "milk"], [7]], "chosen": ["tea", 7]},
    {"offered": {"milk": 5, "=1+1": 3}, "chosen": {"milk": 5, "=1+1": 1}},
    {"offered": {"7": ["u", "v"], "=1+1": ["u", "v"]}, "chosen": "=1+1"},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_users_log_of_every_kind_gives_a_ranking_and_recommendations(suffix):
    write("log.jsonl", "\n".join(map(json.dumps, LOG)))
    pd.DataFrame(LOG).map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell).to_csv(
        "log.csv", index=False
    )
    finished = run(f"data.source=log.{suffix}")
    assert ranking_of(finished) == ["café", "tea", "milk", "'=1+1", "7"]
    assert finished.rounds == 4 and "regret" not in finished.metrics
    recommended = [row["recommended"] for row in read_csv(finished.path / "recommendations/recommendations.csv")]
    assert recommended == ["café", "tea; milk", "tea; 7", '{"milk": 5, "=1+1": 1}', "'=1+1"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"offered": "a; b", "chosen": "c"}, "line 2, column 'chosen': 'c' is not an action .*'c' is not among"),
        ({"offered": '["a", "b"', "chosen": "a"}, "column 'offered': .* not valid JSON"),
        ({"offered": {"a": 1.5}, "chosen": "a"}, "1.5 is not an amount"),
        ({"offered": "a; b", "take": 3}, "3 cannot be taken from the 2"),
        ({"offered": [["a"], ["a"]]}, "an item is in two groups"),
        ({"offered": {"a": [0, 1], "b": [0, 1]}, "chosen": "a; b"}, "do not fit"),
        ({"offered": "A; b", "chosen": "b"}, "has 'A', and an earlier row 'a'"),
        ({"offered": "a; b", "chosen": "a", "worth": {"a": 1, "b": 1}}, "two items tie"),
        ({"offered": "a; b", "chosen": "a", "worth": {"a": 1}}, "no number for 'b'"),
        ({"offered": list(range(199))}, "line 2: the items exceed the limit of 200"),
        ({"chosen": "a"}, "it has 0 items"),
    ],
)
def test_a_bad_row_is_refused_at_its_cell(row, message):
    write("log.jsonl", "\n".join(map(json.dumps, [{"offered": "a; b", "chosen": "a"}, row])))
    with pytest.raises(fedsim.InputError, match=message):
        run("data.source=log.jsonl")


def test_the_learner_refuses_an_offer_with_an_item_that_it_lacks():
    with pytest.raises(ValueError, match="the offer has the unknown item 'z'"):
        Learner(ITEMS).observe(Subsets("az"), {"a": 1})


@pytest.mark.slow
@pytest.mark.parametrize(("corruptions", "seed"), list(itertools.product([0, 2, 8], range(3))))
def test_the_learner_recovers_from_false_choices(corruptions, seed):
    regrets, learner = replay(choices(corruptions=corruptions, run_seed=seed))
    assert (regrets > 0).sum() <= mistake_bound(10, corruptions=corruptions) and learner.cycles <= corruptions
    assert not regrets[-500:].any()
