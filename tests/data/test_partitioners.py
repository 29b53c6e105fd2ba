import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.common.randomness import stream
from fedsim.data.assignment import deal_alike
from fedsim.data.partitioners import balanced_dirichlet, dirichlet, few_labels, iid, shards

from support import build, refusal

LABELS = st.lists(st.integers(0, 6), min_size=1, max_size=200).map(np.array)


@given(
    LABELS, st.data(), st.sampled_from([1e-300, 1e-3, 0.3, 100, 1e12]), st.sampled_from([0, 1, 10]), st.integers(0, 99)
)
def test_every_row_has_one_client_and_every_client_a_row(labels, data, alpha, skew, seed):
    clients = data.draw(st.integers(1, len(labels)))
    per_client = data.draw(st.integers(1, len(labels) // clients))
    for partitioner, options in [(iid, {}), (dirichlet, {"alpha": alpha}), (shards, {"per_client": per_client})]:
        options["size_skew"] = skew
        owners = partitioner(labels, stream(seed, "test"), clients, **options)
        assert owners.shape == labels.shape
        assert set(owners) == set(range(clients))
        assert (owners == partitioner(labels, stream(seed, "test"), clients, **options)).all()


@given(LABELS, st.data(), st.sampled_from([1e-300, 0.3, 1e12]))
def test_niid_benchs_partitions_leave_no_client_empty(labels, data, alpha):
    clients, classes = data.draw(st.integers(1, len(labels))), len(set(labels))
    per_client = data.draw(st.integers(-(-classes // clients), classes))
    for partitioner, option in [(balanced_dirichlet, alpha), (few_labels, per_client)]:
        assert set(partitioner(labels, stream(0, "test"), clients, option)) == set(range(clients))


def test_a_balanced_dirichlet_gives_a_full_client_no_further_class():
    labels = np.repeat(np.arange(10), 100)
    counts = np.bincount(labels * 5 + balanced_dirichlet(labels, stream(0, "test"), 5, 0.1), minlength=50).reshape(
        10, 5
    )
    was_full = counts.cumsum(axis=0)[:-1] >= 200
    assert was_full.any() and not counts[1:][was_full].any()


@pytest.mark.parametrize(("clients", "per_client"), [(10, 2), (25, 3), (4, 3)])
def test_each_client_has_its_number_of_labels_and_an_even_share_of_each(clients, per_client):
    labels = np.tile(np.arange(10), 101)
    owners = few_labels(labels, stream(0, "test"), clients, per_client)
    counts = np.bincount(labels * clients + owners, minlength=10 * clients).reshape(10, clients)
    assert set((counts > 0).sum(axis=0)) == {per_client}
    assert all(np.ptp(row[row > 0]) <= 1 for row in counts)


def test_iid_mixes_sorted_labels_unless_told_not_to():
    labels = np.repeat([0, 1], 500)
    owners = iid(labels, stream(0, "test"), 3)
    assert sorted(np.bincount(owners)) == [333, 333, 334]
    assert all(0.4 < labels[owners == client].mean() < 0.6 for client in range(3))
    assert iid(labels[:6], stream(0, "test"), 3, shuffle=False).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    labels = np.repeat(np.arange(400), 500)
    owners = dirichlet(labels, stream(0, "test"), 10, alpha)
    shares = np.bincount(labels * 10 + owners, minlength=4000) / 500
    # Var = (1/K)(1 - 1/K) / (K alpha + 1) for K = 10 clients.
    assert shares.var() == pytest.approx(0.09 / (10 * alpha + 1), rel=0.1)


def test_two_shards_give_at_most_two_labels():
    labels = np.tile(np.arange(10), 100)
    owners = shards(labels, stream(0, "test"), 50, 2)
    assert set(np.bincount(owners)) == {20}
    assert max(len(set(labels[owners == client])) for client in range(50)) == 2


@given(LABELS, LABELS, st.integers(1, 9))
def test_a_client_gets_its_share_of_each_class_of_test_rows(labels, test_labels, clients):
    owners = stream(0, "owners").integers(clients, size=len(labels))
    test_owners = deal_alike(owners, labels, test_labels, stream(0, "test"))
    assert set(test_owners) <= set(owners)
    for label in set(labels) & set(test_labels):
        share = np.bincount(owners[labels == label], minlength=clients) / (labels == label).sum()
        found = np.bincount(test_owners[test_labels == label], minlength=clients)
        assert (np.abs(found - share * found.sum()) < 1).all()


def test_refusals():
    assert "Make it from 4 to 10" in refusal(partition={"name": "labels", "clients": 3, "per_client": 2})
    assert "Lower it to 14" in refusal(partition={"name": "shards", "clients": 100, "per_client": 15})
    assert "one client number for each of the 1438" in refusal(partition=lambda labels: [0, 1])
    assert "no number skipped" in refusal(partition=lambda labels: labels * 2)


def test_the_partition_does_not_depend_on_the_method():
    first, second = (build(partition="dirichlet", strategy=name).partition for name in ("fedavg", "scaffold"))
    assert (first.train.rows == second.train.rows).all()


@given(LABELS, st.data(), st.sampled_from([1e-3, 100]), st.sampled_from([0, 10]))
def test_any_least_size_that_the_rows_allow_is_met(labels, data, alpha, skew):
    clients = data.draw(st.integers(1, len(labels)))
    least, per_client = (data.draw(st.integers(1, len(labels) // clients)) for _ in range(2))
    for partitioner, options in [(iid, {}), (dirichlet, {"alpha": alpha}), (shards, {"per_client": per_client})]:
        owners = partitioner(labels, stream(0, "test"), clients, size_skew=skew, min_size=least, **options)
        assert np.bincount(owners, minlength=clients).min() >= least


def test_a_least_size_moves_only_the_rows_that_are_lacking():
    labels = np.arange(1000) % 10
    before, after = (dirichlet(labels, stream(0, "test"), 30, 0.5, min_size=least) for least in (1, 25))
    assert 0 < (25 - np.bincount(before)).clip(min=0).sum() == np.count_nonzero(before != after)


def test_a_least_size_keeps_each_client_to_its_shards():
    """Where every row has its own label, a shard is a run of labels."""
    owners = shards(np.arange(300), stream(0, "test"), 10, 2, size_skew=3, min_size=20)
    assert np.count_nonzero(np.diff(owners)) < 10 * 2


def test_a_least_size_that_the_rows_cannot_meet_is_refused():
    message = refusal(partition={"clients": 100, "min_size": 15})
    assert "partition.min_size: 100 clients with 15 rows each need 1500" in message and "Lower it to 14" in message
