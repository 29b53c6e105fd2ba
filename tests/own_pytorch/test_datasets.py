"""A Dataset is read as it is used, and its random changes are fresh and repeatable."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import fedsim

from plain_torch import Listed, run_sites
from support import federation_of, refusal_of, run_of, write

X, Y = torch.randn(400, 4, generator=torch.Generator().manual_seed(0)), torch.arange(400) % 2
PAIRS = list(zip(X + Y[:, None], Y.tolist(), strict=True))


def linear():
    return nn.Linear(4, 2)


def noisy(pair):
    return pair[0] + 0.1 * (torch.randn(4) + float(np.random.rand()) + random.random()), pair[1]


def scenario(source, **data):
    return {"data": {"source": source} | data, "model": linear, "partition": {"clients": 2}, "rounds": 2}


class Squared(fedsim.Task):
    def loss(self, model, batch):
        return model(batch[0]).square().mean(dim=1)


def test_under_an_own_task_only_a_sample_is_read_before_the_run():
    federation_of(scenario(dataset := Listed(PAIRS * 100), task=Squared))
    assert dataset.reads < 300


def test_a_list_of_labels_spares_the_pass_for_them():
    dataset = Listed(PAIRS * 100)
    dataset.targets = Y.tolist() * 100
    federation = federation_of(scenario(Subset(dataset, range(1, 30_000))))
    assert dataset.reads < 300
    assert federation.partition.dataset.train.held.y.float().mean() == pytest.approx(0.5, abs=1e-3)


def test_a_list_of_labels_that_the_examples_do_not_follow_is_not_used():
    dataset = Listed(PAIRS, lambda pair: (pair[0], 1 - pair[1]))
    dataset.targets = Y
    train = federation_of(scenario(dataset)).partition.dataset.train
    assert torch.equal(train.held.y, train.y)


class Negated(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return -x, y


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(X.double(), Y),
        Subset(Subset(TensorDataset(X, Y), torch.arange(400).flip(0)), range(5, 300, 3)),
        Subset(TensorDataset(X, Y), range(-100, 100)),
        Negated(X, Y),
    ],
    ids=["whole", "subsets", "from the end", "subclass"],
)
def test_a_tensor_dataset_trains_as_the_list_of_its_examples(dataset):
    listed = Listed([dataset[index] for index in range(len(dataset))])
    assert run_of(scenario(dataset)).model_sha256 == run_of(scenario(listed)).model_sha256


def test_each_use_of_an_example_draws_afresh():
    seen = []

    class Watching(fedsim.Client):
        def loss(self, weights, batch, instruction, state):
            seen.extend(batch.x[:, 0].tolist())
            return super().loss(weights, batch, instruction, state)

    run_sites([Listed(PAIRS[:4], noisy), Listed(PAIRS[:4], noisy)], linear, client=Watching)
    assert len(set(seen)) == len(seen) == 2 * 4 * 2 * 2  # clients, examples, rounds, epochs


@pytest.mark.parametrize(
    "data", [{"source": Listed(PAIRS[:40], noisy)}, {"source": (X[:40], Y[:40]), "transform": noisy}]
)
def test_random_changes_follow_the_seed_and_resume(data):
    whole = run_of(scenario(**data), rounds=3)
    torch.manual_seed(5)
    run_of(scenario(**data), "out")
    assert run_of(scenario(**data), "out", resume=True, rounds=3).model_sha256 == whole.model_sha256
    assert run_of(scenario(**data), rounds=3, runtime="flower").model_sha256 == whole.model_sha256
    assert run_of(scenario(**data), rounds=3, seed=1).model_sha256 != whole.model_sha256


def test_a_transform_can_leave_the_test_examples_alone():
    def spoil(pair, training):
        return (torch.zeros(4) if training else pair[0]), pair[1]

    data = federation_of(scenario((X, Y), transform=spoil)).partition.data_of("0", 1)
    assert not data.train.x.any()
    assert data.test.x.all()


def test_examples_that_draw_nothing_train_as_a_batch(caplog):
    together = run_of(scenario(Listed(PAIRS[:50])))
    assert not caplog.messages
    torch.testing.assert_close(
        together.weights, run_of(scenario(Listed(PAIRS[:50])), **{"runtime.vectorize": False}).weights
    )


def test_parts_of_a_batch_give_the_whole_batchs_step():
    whole, parts = (run_of(scenario(Listed(PAIRS[:50])), **{"train.micro_batch": size}) for size in (None, 3))
    torch.testing.assert_close(parts.weights, whole.weights)


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
def test_dp_sgd_on_a_dataset_equals_that_on_its_arrays(collate):
    private = {"seed": 0, "privacy": {"level": "example", "noise": 1.0, "clip": 0.5}}
    lazy = run_of(scenario(Listed(list(zip(X[:40], Y[:40], strict=True))), collate=collate), **private)
    torch.testing.assert_close(lazy.weights, run_of(scenario((X[:40], Y[:40])), **private).weights)


def test_other_examples_do_not_resume():
    run_of(scenario(Listed(PAIRS[:40])), "out")
    with pytest.raises(fedsim.InputError, match="has changed"):
        run_of(scenario(Listed(PAIRS[2:42])), "out", resume=True, rounds=3)


def test_a_setting_that_would_freeze_the_draws_is_refused():
    assert "data.normalize reads each only once" in refusal_of(scenario(Listed(PAIRS, noisy), normalize=True))


def test_a_generator_of_the_datasets_own_is_named(caplog):
    rng = np.random.default_rng()
    federation_of(scenario(Listed(PAIRS, lambda pair: (pair[0] + rng.random(), pair[1]))))
    assert "draws from a generator of its own" in caplog.text


def test_an_example_that_fails_is_named():
    message = refusal_of(scenario(Listed([*PAIRS[:50], None, *PAIRS[50:]], lambda pair: (pair[0], pair[1]))))
    assert "reading example 50 of data.source failed: TypeError" in message


def test_labels_that_are_words_are_read_as_before():
    finished = run_of(scenario(Listed([(x, ["cat", "dog"][y]) for x, y in PAIRS])))
    assert set(fedsim.predict(finished, X[:20].numpy())["prediction"]) == {"cat", "dog"}


def test_a_loader_gives_its_batch_size_and_only_its_samplers_examples():
    dataset = Listed(PAIRS)
    loaders = {name: DataLoader(dataset, 7, sampler=SubsetRandomSampler(rows)) for name, rows in
               {"train": range(30), "test": range(30, 40)}.items()}  # fmt: skip
    federation = federation_of(scenario(loaders))
    assert federation.settings.train.batch_size == 7
    assert torch.equal(federation.partition.dataset.test.x, (X + Y[:, None])[30:40])


def test_a_sampler_that_weighs_the_examples_is_refused():
    loader = DataLoader(Listed(PAIRS), 8, sampler=WeightedRandomSampler(torch.ones(400), 400))
    assert "its WeightedRandomSampler chooses the examples" in refusal_of(scenario(loader))


def test_an_iterable_dataset_trains():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(PAIRS)

    assert run_of(scenario(Stream())).model_sha256 == run_of(scenario(Listed(PAIRS))).model_sha256


def test_a_site_without_a_test_split_holds_out_its_own():
    source = {"north": Listed(PAIRS[:50]), "south": {"train": Listed(PAIRS[50:80]), "test": Listed(PAIRS[80:87])}}
    clients = run_of(scenario(source), partition="site").clients
    assert clients[["client", "train_rows", "test_rows"]].values.tolist() == [["north", 40, 10], ["south", 30, 7]]


def test_sites_may_have_images_of_different_sizes():
    sites = [Listed([(torch.randn(1, side, side), torch.rand(side, side) > 0.5) for _ in range(6)]) for side in (4, 6)]
    finished = run_sites(sites, lambda: nn.Conv2d(1, 1, 1), {"test": 0.3}, **{"train.batch_size": 8})
    assert 0 < finished.metrics["loss"] < 2


def test_a_scenario_names_a_file_for_each_site_and_notices_a_change():
    table = pd.DataFrame(X.numpy(), columns=list("abcd")).assign(label=Y)
    for name, rows in {"a": table[:40], "b": table[40:70], "b-test": table[70:80]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    sources = "{north: a.csv, south: {train: b.csv, test: b-test.csv}}"
    write("s.yaml", f"data: {{source: {sources}}}\npartition: site\nrounds: 1\ntrain: {{lr: 0.1}}")
    assert run_of("s.yaml", "out").clients["test_rows"].tolist() == [8, 10]
    table[:41].to_csv("a.csv", index=False)
    with pytest.raises(fedsim.InputError, match=r"a\.csv.* has changed"):
        run_of("s.yaml", "out", resume=True, rounds=2)


def test_a_skewed_partition_needs_a_label():
    masks = Listed([(torch.randn(1, 4, 4), torch.rand(4, 4) > 0.5) for _ in range(9)])
    assert "dirichlet needs a label for each row" in refusal_of(
        scenario(masks), partition="dirichlet", **{"partition.clients": 2}
    )


@pytest.mark.parametrize("new", [Listed(PAIRS[:5]), Listed([x for x, _ in PAIRS[:5]]), (X + Y[:, None])[:5]])
def test_predictions_are_the_modules(new):
    finished = run_of(scenario(Listed(PAIRS)))
    expected = finished.model((X + Y[:, None])[:5]).softmax(dim=1)[:, 1].detach()
    np.testing.assert_allclose(fedsim.predict(fedsim.load(finished.path), new)["p_1"], expected, atol=1e-6)


def test_sequences_of_unequal_length_need_a_collate_function_or_batches_of_one():
    series = scenario([(X[: 2 + row % 3], row % 2) for row in range(12)])
    series["model"] = lambda: nn.Sequential(nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten(), linear())
    assert "data.collate: the examples differ in shape" in refusal_of(series)
    assert "dropped" not in run_of(series, **{"train.batch_size": 1}).history


def test_a_transform_of_the_input_alone_is_told_what_it_gets():
    assert "It must take a pair (x, y)" in refusal_of(scenario((X, Y), transform=lambda x: x.flip(0)))


def test_image_files_are_not_predicted_as_if_they_were_the_datasets_tensors():
    pairs = [(torch.randn(1, 2, 2), row % 2) for row in range(12)]
    finished = run_of(scenario(pairs) | {"model": "linear"})
    Path("new").mkdir()
    Image.new("L", (2, 2)).save("new/1.png")
    with pytest.raises(fedsim.InputError, match="does not know how you made those"):
        fedsim.predict(finished, "new")


def test_a_hugging_face_set_goes_through_a_collate_function():
    def collate(records):
        return torch.tensor([record["values"] for record in records]), torch.tensor([r["kind"] for r in records])

    stored = pytest.importorskip("datasets").Dataset.from_dict({"values": X[:40].tolist(), "kind": Y[:40].tolist()})
    torch.testing.assert_close(
        run_of(scenario(stored, collate=collate)).weights, run_of(scenario((X[:40], Y[:40]))).weights
    )
