import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.common.randomness import stream
from fedsim.data.partitioners import dirichlet, iid, shards

from support import build, by_hospital, clients_csv, federation_of, needs_data, run, visits

FLOWER = "flwr_datasets.partitioner:"


@pytest.mark.parametrize("partitioner", [iid, shards, lambda *given, **skew: dirichlet(*given, alpha=1e4, **skew)])
def test_size_skew_is_the_spread_of_log_sizes(partitioner):
    owners = partitioner(np.arange(200_000) % 10, stream(0, "test"), 400, size_skew=0.8)
    assert np.log(np.bincount(owners)).std() == pytest.approx(0.8, rel=0.1)


@needs_data("mnist")
def test_extreme_skew_on_mnist_leaves_no_client_empty():
    partition = federation_of(
        {"data": "mnist", "rounds": 1, "partition": {"name": "dirichlet", "clients": 1000, "alpha": 0.01}}
    ).partition
    assert (len(partition.clients), partition.train.sizes.min(), partition.train.sizes.sum()) == (1000, 1, 60_000)


def test_the_shifts_combine_and_reach_the_test_rows():
    skew = {"name": "dirichlet", "clients": 3, "size_skew": 0.5}
    plain, turned, shifted = (
        build(partition=skew | more).partition
        for more in ({}, {"rotate": 180}, {"rotate": 180, "noise": 0.4, "concepts": 2})
    )
    for number, client in enumerate(plain.clients):
        for side in ("train", "test"):
            before, rotated, after = (getattr(own.data_of(client, 0), side) for own in (plain, turned, shifted))
            torch.testing.assert_close(rotated.x, before.x.rot90(number, dims=(2, 3)))
            assert (after.x - rotated.x).std().item() == pytest.approx(0.2 * number, rel=0.05)
            assert torch.equal(after.y, (before.y + number % 2) % 10)
    assert [row["concept"] for row in clients_csv(run(partition={"concepts": 2}))] == ["0", "1", "0", "1"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from("abcde"), min_size=4, max_size=60), st.floats(0, 0.9), st.floats(0, 0.9), st.booleans())
def test_natural_sites_use_each_row_once_and_all_can_train(hospitals, test, validation, is_grouped):
    table = visits(len(hospitals)).assign(
        hospital=hospitals, outcome=np.arange(len(hospitals)) % 2, age=lambda t: t.age % 7
    )
    scenario = by_hospital(table, test=test, validation=validation, group="age" if is_grouped else None)
    partition = federation_of(scenario, **{"privacy.min_count": 1}).partition
    assert partition.train.sizes.min() >= 1
    totals = partition.train.sizes + partition.validation.sizes + partition.test.sizes
    assert dict(zip(partition.clients, totals, strict=True)) == table["hospital"].value_counts().to_dict()


def test_given_test_rows_go_to_their_own_site(caplog):
    test = visits(40, seed=1).replace("East", "Elsewhere")
    assert federation_of(by_hospital(visits(), test=test)).partition.test.sizes.tolist() == [0, 10, 10, 10]
    assert "10 test rows are from sites with no training rows" in caplog.text
    assert federation_of(by_hospital(visits(), test=test.drop(columns="hospital"))).partition.test.sizes.sum() == 40


@pytest.mark.parametrize(
    "options",
    [
        {"name": "IidPartitioner"},
        {"name": "LinearPartitioner"},
        {"name": "DirichletPartitioner", "partition_by": "label", "alpha": 0.5},
        {"name": "ShardPartitioner", "partition_by": "y", "num_shards_per_partition": 2, "shard_size": 100},
        {"name": "PathologicalPartitioner", "partition_by": "label", "num_classes_per_partition": 2},
    ],
    ids=lambda options: options["name"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_flowers_partitioners_repeat_and_use_each_row_once(options):
    block = options | {"name": FLOWER + options["name"], "num_partitions": 5}
    first, second = (federation_of({"data": "digits", "rounds": 1, "partition": block}).partition for _ in range(2))
    assert (len(first.clients), sorted(first.train.rows)) == (5, list(range(1438)))
    assert (first.train.owners == second.train.owners).all()


def test_flowers_natural_ids_come_from_the_users_column():
    block = {"name": FLOWER + "NaturalIdPartitioner", "partition_by": "hospital"}
    partition = federation_of(by_hospital(visits(), test=0) | {"partition": block}).partition
    assert sorted(partition.train.of(client)[0] for client in range(4)) == [0, 1, 2, 3]
    assert all(len(set(partition.train.of(client) % 4)) == 1 for client in range(4))
