"""FedTreeLoRA's default plan, which rests on the clients' gradients."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import fedsim
from fedsim.common.floor import Floor
from fedsim.common.randomness import stream
from fedsim.strategies.lora import tree
from fedsim.strategies.lora.gradients import FOLDS, WIDTH, Gradients, fold_gradients, sketch, whitened

from support import federation_of
from tiny_models import lora_scenario, texts

TREE = {"name": "fedtreelora", "warmup": 1}
BLOCKS = [[f"bert.encoder.layer.{block}.attention.self.{name}" for name in ("query", "value")] for block in range(3)]


def folds_of(rows, floor=1, **train):
    federation = federation_of(lora_scenario(table=texts(1, rows), strategy=TREE), data={"test": 0}, train=train)
    data = federation.partition.data_of("s0", 1).under_floor(Floor(floor))
    sent = fold_gradients(federation.client, {"task": {"blocks": BLOCKS, "rows": 8}}, {}, data)
    return federation.client, data, sent["gradients"]


def test_the_folds_average_to_the_gradient_of_all_the_rows():
    client, data, folds = folds_of(24, batch_size=3)
    weights = {name: tensor.clone().requires_grad_() for name, tensor in client.model.initial_weights().items()}
    torch.nn.functional.cross_entropy(client.predict(weights, data.train.x), data.train.y).backward()
    assert folds.shape == (FOLDS, 3, WIDTH)
    assert not folds[3:].any()
    for block, names in enumerate(BLOCKS):
        whole = torch.cat([weights[f"{name}.lora_B"].grad.flatten() for name in names])
        expected = sketch(whole, stream(data.seed, "gradient sketch", str(block), 0))
        assert expected.any()
        torch.testing.assert_close(folds[:3, block].mean(dim=0), expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize(("rows", "floor", "folds"), [(7, 1, 0), (23, 5, 2), (23, 12, 1), (11, 12, 0)])
def test_no_fold_has_fewer_rows_than_the_floor(rows, floor, folds):
    assert folds_of(rows, floor)[2].flatten(1).any(dim=1).sum() == folds


def test_a_sketch_keeps_inner_products_on_average():
    first = torch.ones(1000)
    second = first + torch.arange(1000) % 2  # 500 * 1 + 500 * 2
    products = [
        sketch(first, np.random.default_rng(seed)) @ sketch(second, np.random.default_rng(seed)) for seed in range(200)
    ]
    assert np.mean(products) == pytest.approx(1500, rel=0.02)


def test_whitening_by_hand():
    # The two directions have sums of squares of 36 and 4, so the ridge is 10 * 20.
    rows = whitened(np.array([[3.0, 1], [3, -1], [-3, 1], [-3, -1]]) + 7)
    first, second = 36 / 236, 4 / 204
    alike = (first - second) / (first + second)
    np.testing.assert_allclose(rows @ rows[0], [1, alike, -alike, -1])


def gradients_around(centres, counts, rng):
    own = [rng.normal(centre, size=(count, 1, 4)) for centre, count in zip(centres, counts, strict=True)]
    return Gradients([torch.nn.functional.pad(torch.from_numpy(each), (0, WIDTH - 4)) for each in own], 1)


@pytest.mark.parametrize("shift", [0, 0.5, 3])
def test_the_p_value_is_scipys_exact_one(shift):
    gradients = gradients_around([0, 9, shift], [4, 2, 5], np.random.default_rng(0))
    folds = gradients.blocks[0]

    def distance(first, second):
        return np.linalg.norm(folds[first.astype(int)].mean(axis=0) - folds[second.astype(int)].mean(axis=0))

    exact = stats.permutation_test((np.arange(4), np.arange(6, 11)), distance, alternative="greater").pvalue
    assert gradients.p_value([2, 0], np.random.default_rng(1)) == pytest.approx(exact, abs=0.04)


def test_a_client_without_folds_is_no_evidence():
    gradients = Gradients([torch.randn(4, 2, WIDTH), None], 2)
    assert gradients.p_value([0, 1], np.random.default_rng(0)) == 1
    assert not gradients.means()[1][1].any()


def test_pruning_joins_alike_clients_first():
    # Clients 0 and 1 differ, although they are nearer to each other than the alike 2 and 3.
    merges = [[0, 1, 0.2], [2, 3, 0.5], [4, 5, 1.0]]
    kept, groups = tree.pruned(merges, lambda clients: 0 in clients)
    assert (kept, groups) == ([[2, 3, 0], [0, 1, 0.2], [5, 4, 1.0]], 3)
    assert tree.cut_tree(kept, 3) == [0, 1, 2, 2]
    assert tree.pruned(merges, lambda clients: len(clients) == 2)[1] == 1  # the root guards all below it


def run(table, out=None, rounds=1, resume=False, **options):
    scenario = lora_scenario(table=table, strategy=TREE | options, rounds=rounds, train={"steps": 1, "lr": 0.02})
    return fedsim.run(scenario, out, resume=resume, overrides={"data.test": 0.1}, report=False)


def opposed(sites):
    """Texts of one word, because a random network's gradients hardly see a word among others."""
    table = texts(sites, 54)
    return table.assign(text=table["text"].str.split().str[0])


def summary(finished):
    return finished.details["exhibits"][0]["text"]


def test_alike_clients_stay_whole_where_the_silhouette_splits_them():
    table = texts(8, 36)
    table = table[table["site"].isin(["s0", "s2", "s4", "s6"])].copy()
    table["site"] = np.random.default_rng(0).permutation(table["site"])
    assert run(table, alpha=1).metrics["groups"] > 1
    finished = run(table)
    assert finished.metrics["groups"] == 1
    assert "do not show that they differ" in summary(finished)


def test_planted_groups_are_found_and_a_latecomer_joins_its_own_after_a_resume():
    table, late = opposed(6), {"joins": {"s5": 2}}
    unbroken = run(table, "unbroken", 2, **late)
    assert unbroken.clients["group"].tolist() == [0, 1] * 3
    assert unbroken.metrics["alike_p_value"] <= 0.01
    for rounds in (1, 2):
        resumed = run(table, "resumed", rounds, resume=True, **late)
    assert resumed.metrics == unbroken.metrics
    assert Path("resumed/sharing.csv").read_text() == Path("unbroken/sharing.csv").read_text()


def test_clients_that_are_too_small_to_compare_are_named():
    finished = run(texts(3, 6))
    assert finished.metrics["groups"] == 1
    assert "too few rows or did not answer: s0, s1 and s2." in summary(finished)


def test_two_clients_that_differ_are_told_how_to_split():
    assert "To split them anyway, set `fixed_c`" in summary(run(opposed(2)))


def test_a_run_that_began_under_the_earlier_default_distance_keeps_it():
    run(texts(3, 6), "out", distance="centred")
    resumed = run(texts(3, 6), "out", 2, resume=True)
    assert "centred distance of B" in resumed.details["exhibits"][1]["caption"]
