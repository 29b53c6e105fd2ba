"""`data.server`: a share or a source that the server holds."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim
from fedsim import Round, Rows
from fedsim.strategies import FedAvg

from support import build, by_hospital, federation_of, refusal, refusal_of, run, run_of, visits, write


def numbered(rows=100):
    """Arrays whose first input is the row's number."""
    return np.column_stack([np.arange(rows), np.ones(rows)]), np.arange(rows) % 2


def test_a_share_is_taken_from_the_training_rows_alone():
    data = {"source": numbered(), "validation": 0.25}
    federation, whole = build(data=data | {"server": 0.2}), build(data=data)
    train, validation, test = (rows.x[:, 0].tolist() for rows in federation.data.splits)
    assert [validation, test] == [rows.x[:, 0].tolist() for rows in whole.data.splits[1:]]
    assert sorted(train + federation.start.data.x[:, 0].tolist()) == whole.data.splits[0].x[:, 0].tolist()
    assert federation.start.data.y.bincount().tolist() == [6, 6]  # a fifth of 60


def test_a_share_keeps_a_person_together():
    table = visits(160).assign(patient=np.arange(160) // 4, age=np.arange(160) // 4)
    federation = federation_of(by_hospital(table, group="patient", keep=["age"], server=0.3))
    assert set(federation.start.data.x.flatten().tolist()).isdisjoint(federation.data.splits[0].x.flatten().tolist())


@pytest.mark.parametrize(
    "data",
    [{}, {"labels": {"ill": ["sick"]}}, {"label": "age", "task": "regression"}],
    ids=["classes", "renamed", "regression"],
)
def test_a_table_is_prepared_as_the_same_rows_are_at_the_clients(data):
    visits(120).to_csv("visits.csv", index=False), visits(30, seed=1).to_csv("more.csv", index=False)
    federation = federation_of(by_hospital("visits.csv", test="more.csv", server="more.csv", **data))
    server, test = federation.start.data, federation.partition.dataset.test
    torch.testing.assert_close((server.x, server.y), (test.x, test.y))


def test_images_are_normalised_as_the_clients_are():
    pixels = np.random.default_rng(0).integers(256, size=(50, 3, 4, 4), dtype=np.uint8)
    more = pixels[40:] // 2, np.arange(10) % 2
    federation = build(data={"source": (pixels[:40], np.arange(40) % 2), "test": more, "server": more[0]})
    assert torch.equal(federation.start.data.x, federation.partition.dataset.test.x)
    assert federation.start.data.y.tolist() == [-1] * 10


class Counting(torch.utils.data.Dataset):
    """An example's input is its number."""

    def __init__(self, rows, has_labels=True):
        self.targets, self.has_labels, self.reads = np.arange(rows) % 2, has_labels, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.reads += 1
        return (torch.tensor([float(index)]), index % 2) if self.has_labels else torch.tensor([float(index)])


def doubled(example):
    return (2 * example[0], example[1]) if isinstance(example, tuple) else 2 * example


def test_a_share_of_a_dataset_stays_unread():
    federation = build(data={"source": (source := Counting(5000)), "test": 0, "server": 0.5})
    assert source.reads < 500
    held = [rows.x.flatten().tolist() for rows in (federation.start.data, federation.data.splits[0])]
    assert sorted(held[0] + held[1]) == list(range(5000))


@pytest.mark.parametrize("server", [Counting(3), Counting(3, has_labels=False), torch.arange(3.0)[:, None]])
def test_a_source_passes_the_clients_transform(server):
    rows = build(data={"source": Counting(40), "transform": doubled, "server": server}).start.data
    assert rows.x.flatten().tolist() == [0, 2, 4]


def test_a_row_with_an_empty_label_stays():
    more = visits(3).assign(outcome=["well", None, "sick"])
    assert federation_of(by_hospital(visits(), server=more)).start.data.y.tolist() == [1, -1, 0]


def test_a_source_with_other_labels_counts_as_unlabelled(caplog):
    server = build(data={"source": numbered(), "server": (numbered(3)[0], np.arange(3))}).start.data
    assert server.y.tolist() == [-1, -1, -1]
    assert "the clients have no label '2', so all the server's rows count as unlabelled" in caplog.text


def test_a_run_does_not_resume_once_the_servers_rows_have_changed():
    visits(30).to_csv("more.csv", index=False)
    run_of(scenario := by_hospital(visits(), server="more.csv"), "out")
    visits(30, seed=1).to_csv("more.csv", index=False)
    with pytest.raises(fedsim.InputError, match=r"more\.csv has changed"):
        run_of(scenario, "out", resume=True, rounds=3)


@pytest.mark.slow
def test_a_run_resumes_with_a_copy_of_the_servers_file():
    visits(30).to_csv("more.csv", index=False)
    run_of(by_hospital(visits(), server="more.csv"), "out")
    Path("more.csv").rename("moved.csv")
    assert run_of(by_hospital(visits(), server="moved.csv"), "out", resume=True, rounds=3).rounds == 3


def test_batches_cover_the_rows_in_each_pass():
    round = Round(1, {}, ["a"], 1, data=Rows(torch.zeros(5, 1), torch.arange(5)))
    batches = [batch.y.tolist() for batch in round.batches(3, 5)]
    assert list(map(len, batches)) == [3, 2, 3, 2, 3]
    assert sorted(batches[0] + batches[1]) == sorted(batches[2] + batches[3]) == [0, 1, 2, 3, 4]
    assert batches != [batch.y.tolist() for batch in round.at(2, {}).batches(3, 5)]


class Reading(FedAvg):
    def aggregate(self, updates):
        updates.round.batches(1, 1)


def test_a_strategy_that_needs_rows_is_told_which_key_gives_them():
    with pytest.raises(fedsim.InputError, match=r"data\.server: the strategy needs rows at the server"):
        run(strategy=Reading)


@pytest.mark.parametrize(
    ("server", "problem"),
    [
        (1.5, "data.server: it is 1.5. Make it a share from 0 up to 1"),
        ("absent.csv", "data.server: there is no file"),
        ("words.csv", "it holds a table, but the run was trained on arrays or images"),
        ((np.zeros((4, 3)), np.arange(4)), "a row has shape (3,), but the model takes (1, 8, 8)"),
    ],
)
def test_refusals(server, problem):
    write("words.csv", "a,b\n1,2\n")
    assert problem in refusal(data={"server": server})


def test_a_table_that_lacks_a_column_is_refused():
    assert "no column 'age'" in refusal_of(by_hospital(visits(), server=visits().drop(columns="age")))
