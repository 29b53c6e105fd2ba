"""With full batches, each form of batch, output and target gives the weights of a plain torch loop."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

import fedsim

from plain_torch import FULL_BATCHES, Listed, assert_equals_plain, fedavg, run_sites, seeded

SIZES = (7, 12)
ROWS = sum(SIZES)


def draw(*shape, below=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(below, shape, generator=generator) if below else torch.randn(shape, generator=generator)


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.body, self.head, self.wrap = nn.Linear(6, 5), nn.Linear(5, 3), wrap

    def forward(self, x):
        features = self.body(x).tanh()
        return self.wrap(features, self.head(features))


def by_pixel(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1].long())


def by_sigmoid(module, batch):
    return F.binary_cross_entropy_with_logits(module(batch[0]).reshape(batch[1].shape), batch[1].float())


def squared(module, batch):
    return F.mse_loss(module(batch[0]), batch[1]) / 2


VECTORS, TWO, THREE = draw(ROWS, 6), torch.arange(ROWS) % 2, torch.arange(ROWS) % 3
IMAGES, VOLUMES = draw(ROWS, 1, 4, 4), draw(ROWS, 1, 3, 3, 3)
PAIRS = {
    "series": (draw(ROWS, 5, 3), TWO, Gru, by_pixel),
    "token ids": (
        draw(ROWS, 4, below=50),
        TWO,
        lambda: nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 2)),
        by_pixel,
    ),
    "one logit": (VECTORS, TWO, lambda: nn.Linear(6, 1), by_sigmoid),
    "one flat logit": (VECTORS, TWO.float(), lambda: nn.Sequential(nn.Linear(6, 1), nn.Flatten(0)), by_sigmoid),
    "multi-label": (VECTORS, draw(ROWS, 3, below=2), lambda: nn.Linear(6, 3), by_sigmoid),
    "masks": (IMAGES, draw(ROWS, 4, 4, below=3).byte(), lambda: nn.Conv2d(1, 3, 3, padding=1), by_pixel),
    "binary masks": (IMAGES, draw(ROWS, 1, 4, 4, below=2).float(), lambda: nn.Conv2d(1, 1, 1), by_sigmoid),
    "a mask for each": (IMAGES, draw(ROWS, 2, 4, 4, below=2).bool(), lambda: nn.Conv2d(1, 2, 1), by_sigmoid),
    "volumes": (VOLUMES, draw(ROWS, 3, 3, 3, below=2), lambda: nn.Conv3d(1, 2, 3, padding=1), by_pixel),
    "image to image": (IMAGES, draw(ROWS, 1, 4, 4, seed=1), lambda: nn.Conv2d(1, 1, 1), squared),
    "two outputs": (
        VECTORS,
        THREE,
        lambda: Wrapped(lambda *both: both),
        lambda m, b: F.cross_entropy(m(b[0])[1], b[1]),
    ),
    "named outputs": (
        VECTORS,
        THREE,
        lambda: Wrapped(lambda features, scores: {"features": features, "logits": scores}),
        lambda m, b: F.cross_entropy(m(b[0])["logits"], b[1]),
    ),
}


def shares(x, y):
    return list(zip(x.split(SIZES), y.split(SIZES), strict=True))


def as_datasets(batches):
    return [Listed(list(zip(*batch, strict=True))) for batch in batches]


@pytest.mark.parametrize("form", ["arrays", "datasets"])
@pytest.mark.parametrize("case", PAIRS)
def test_pairs_under_a_built_in_task(case, form):
    x, y, build, loss = PAIRS[case]
    batches, network = shares(x, y), seeded(build)
    finished = run_sites(batches if form == "arrays" else as_datasets(batches), network)
    assert_equals_plain(finished, fedavg(network, batches, SIZES, loss))


@pytest.mark.parametrize("case", ["one logit", "multi-label", "masks", "two outputs"])
def test_one_client_at_a_time_gives_the_same(case):
    x, y, build, loss = PAIRS[case]
    batches, network = shares(x, y), seeded(build)
    finished = run_sites(batches, network, **{"runtime.vectorize": False})
    assert_equals_plain(finished, fedavg(network, batches, SIZES, loss))


def test_several_targets_in_arrays_are_standardised_each():
    y, network = VECTORS[:, :2] * torch.tensor([3, 500]) + 7, seeded(lambda: nn.Linear(6, 2))
    scaled = (y - y.mean(dim=0)) / y.std(dim=0, correction=0)
    assert_equals_plain(
        run_sites(shares(VECTORS, y), network), fedavg(network, shares(VECTORS, scaled), SIZES, squared)
    )


def test_a_datasets_targets_keep_their_units():
    batches, network = shares(VECTORS, VECTORS[:, :2] * 2 + 1), seeded(lambda: nn.Linear(6, 2))
    assert_equals_plain(run_sites(as_datasets(batches), network), fedavg(network, batches, SIZES, squared))


def test_a_datasets_classes_keep_their_numbers():
    batches, network = shares(VECTORS, 3 * TWO), seeded(lambda: nn.Linear(6, 4))
    assert_equals_plain(run_sites(as_datasets(batches), network), fedavg(network, batches, SIZES, by_pixel))


def test_a_datasets_colour_images_are_not_standardised():
    batches = shares(draw(ROWS, 3, 2, 2) + 1, TWO)
    network = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))
    assert_equals_plain(run_sites(as_datasets(batches), network), fedavg(network, batches, SIZES, by_pixel))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.EmbeddingBag(9, 2), nn.Linear(8, 3)

    def forward(self, ids, values):
        return self.head(torch.cat([self.words(ids), values], dim=1))


RECORDS = [
    {"values": VECTORS[row], "ids": draw(3, below=9, seed=row), "label": int(THREE[row]), "file": f"{row}.png"}
    for row in range(ROWS)
]


def sites_of(examples):
    return [examples[: SIZES[0]], examples[SIZES[0] :]]


def test_a_dict_gives_its_inputs_by_name():
    sites, network = sites_of(RECORDS), seeded(TwoInputs)

    def loss(module, batch):
        return F.cross_entropy(module(batch["ids"], batch["values"]), batch["label"])

    expected = fedavg(network, list(map(default_collate, sites)), SIZES, loss)
    assert_equals_plain(run_sites(map(Listed, sites), network), expected)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(9, 3), nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, ids, lengths):
        return self.head(self.lstm(pack_padded_sequence(self.words(ids), lengths, batch_first=True))[1][0][-1])


def longest_first(examples):
    labels, texts = zip(*sorted(examples, key=lambda example: -len(example[1])), strict=True)
    return pad_sequence(texts, batch_first=True), torch.tensor(list(map(len, texts))), torch.tensor(labels)


TEXTS = [(row % 2, draw(1 + row % 5, below=9, seed=row)) for row in range(ROWS)]


@pytest.mark.parametrize("through", ["a loader", "the scenario"])
def test_sequences_of_unequal_length_go_through_the_collate_function(through):
    sites, network = sites_of(TEXTS), seeded(Lstm)
    expected = fedavg(network, list(map(longest_first, sites)), SIZES, lambda m, b: F.cross_entropy(m(*b[:2]), b[2]))
    if through == "a loader":
        finished = run_sites([DataLoader(site, 4, shuffle=True, collate_fn=longest_first) for site in sites], network)
    else:
        finished = run_sites(sites, network, {"collate": longest_first})
    assert_equals_plain(finished, expected)


class BothOutputs(fedsim.Task):
    def __init__(self, weight: float = 0.5):
        self.weight = weight

    def loss(self, model, batch):
        features, scores = model(batch["values"])
        spread = model.head.weight.square().sum() + features.square().mean(dim=1)
        return F.cross_entropy(scores, batch["label"], reduction="none") + self.weight * spread


class TheirMean(BothOutputs):
    def loss(self, model, batch):
        return super().loss(model, batch).mean()


@pytest.mark.parametrize("task", [BothOutputs, TheirMean, BothOutputs(0.5), {"name": BothOutputs, "weight": 0.5}])
def test_an_own_task_gets_the_module_and_the_batch(task):
    sites, network = sites_of(RECORDS), seeded(lambda: Wrapped(lambda *both: both))
    expected = fedavg(network, list(map(default_collate, sites)), SIZES, TheirMean().loss)
    assert_equals_plain(run_sites(map(Listed, sites), network, {"task": task}), expected)


class Absolute(fedsim.Task):
    def loss(self, model, batch):
        x, y = batch
        return (model(x) - y).abs()

    def predict(self, model, batch):
        return {"twice": 2 * model(batch.x)[:, 0]}


@pytest.mark.parametrize("vectorize", [True, False])
def test_an_own_task_gets_arrays_as_they_are(vectorize, caplog):
    batches, network = shares(VECTORS, 10 * VECTORS[:, :1]), seeded(lambda: nn.Linear(6, 1))
    finished = run_sites(batches, network, {"task": Absolute}, **{"runtime.vectorize": vectorize})
    assert_equals_plain(finished, fedavg(network, batches, SIZES, lambda m, b: Absolute().loss(m, b).mean()))
    assert not caplog.messages


def test_a_transform_changes_each_example_of_arrays():
    network = seeded(lambda: nn.Linear(3, 2))
    finished = run_sites(shares(VECTORS, TWO), network, {"transform": lambda pair: (pair[0][:3].abs(), pair[1])})
    assert_equals_plain(finished, fedavg(network, shares(VECTORS[:, :3].abs(), TWO), SIZES, by_pixel))


def test_arrays_that_a_network_takes_as_images_stay_images():
    x, network = draw(ROWS, 4, 4, below=256).byte(), seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten()))
    expected = fedavg(network, shares(x[:, None] / 255, TWO), SIZES, by_pixel)
    assert_equals_plain(run_sites(shares(x, TWO), network), expected)
    assert_equals_plain(run_sites(as_datasets(shares(x, TWO)), network), expected)


def test_a_network_that_fits_neither_form_is_refused():
    np.savez("d.npz", x=draw(ROWS, 5, 4), y=TWO)
    with pytest.raises(fedsim.InputError, match=r"on a batch of shape \(2, 1, 5, 4\) failed"):
        fedsim.run(FULL_BATCHES | {"data": "d.npz", "model": Gru, "partition": {"clients": 2}})


def test_outputs_that_could_each_be_the_scores_are_refused():
    with pytest.raises(fedsim.InputError, match="Return them alone or as `logits`"):
        run_sites(shares(VECTORS, THREE), lambda: Wrapped(lambda _, scores: (scores, -scores)))


class Detector(nn.Linear):
    """Like torchvision's, it takes lists, and gives its losses only in training mode."""

    def forward(self, images, targets=None):
        boxes = [super(Detector, self).forward(image).mean(dim=0) for image in images]
        if not self.training:
            return [{"box": box} for box in boxes]
        return {"box": torch.stack([(box - each["box"]).abs().sum() for box, each in zip(boxes, targets, strict=True)])}


class Detection(fedsim.Task):
    def loss(self, model, batch):
        return sum(losses.mean() for losses in model(*batch).values())

    def metrics(self, model, batch):
        return {"left": [float(found["box"][0]) for found in model(batch[0])]}


def test_a_network_with_a_loss_only_in_training_mode():
    def unzip(examples):
        return tuple(zip(*examples, strict=True))

    sites = sites_of([(draw(2 + row % 3, 5, seed=row), {"box": draw(4, seed=row)}) for row in range(ROWS)])
    network = seeded(lambda: Detector(5, 4))
    finished = run_sites(sites, network, {"task": Detection, "collate": unzip, "test": sites[0]})
    assert_equals_plain(finished, fedavg(network, list(map(unzip, sites)), SIZES, Detection().loss))
    assert "left" in finished.metrics and "loss" not in finished.metrics
