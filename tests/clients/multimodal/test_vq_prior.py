"""The prior over an autoencoder's codes."""

import itertools
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import fedsim
from fedsim.clients.multimodal.vq_spectrum.prior import Prior
from fedsim.common.randomness import keyed_globals

from support import ROOT, refusal_of

PIXELS = np.random.default_rng(0).integers(256, size=(30, 6, 7, 3))


def train_autoencoder(folder, **model):
    np.savez(folder / "images.npz", x=PIXELS)
    small = {"rounds": 1, "train.steps": 1, "data": {"source": str(folder / "images.npz")}, "client.weight": 0}
    small["model"] = {"codes": 3, "dimensions": 2, "width": 4} | model
    return fedsim.run("papers/vq-spectrum", folder / "autoencoder", overrides=small, report=False).path


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    return train_autoencoder(tmp_path_factory.mktemp("first stage"))


def scenario(autoencoder, **changes):
    return {
        "rounds": 2,
        "data": {"source": str(autoencoder.parent / "images.npz")},
        "partition": {"clients": 1},
        "model": {"autoencoder": str(autoencoder), "width": 4},
        "client": "vq-prior",
        "train": {"optimizer": "adam", "lr": 0.05, "steps": 2},
    } | changes


@pytest.fixture
def prior(autoencoder):
    with keyed_globals(0, "prior"):
        network = Prior((3, 6, 7), autoencoder, width=8)
    network.head.weight.data *= 5
    return network.requires_grad_(False)


def chances_of_every_grid(prior):
    grids = torch.tensor(list(itertools.product(range(3), repeat=4))).view(-1, 2, 2)
    return (-prior.surprise(grids).sum(dim=1)).exp()


def test_the_chances_of_all_grids_add_up_to_one(prior):
    """They would not if a step could see its own code, or a later one."""
    assert chances_of_every_grid(prior).sum() == pytest.approx(1, abs=1e-5)


def test_samples_come_as_often_as_their_likelihood_says(prior):
    numbers = prior.sample_codes(20_000, np.random.default_rng(0)).flatten(1) @ torch.tensor([27, 9, 3, 1])
    torch.testing.assert_close(numbers.bincount(minlength=81) / 20_000, chances_of_every_grid(prior), rtol=0, atol=0.01)


def test_a_prior_that_ignores_the_past_by_hand(prior):
    prior.head.weight.zero_()
    prior.head.bias.copy_(torch.tensor([0.5, 0.25, 0.25]).log())
    bits = prior.surprise(torch.tensor([[[0, 1], [2, 0]]])) / np.log(2)
    assert bits[0].tolist() == pytest.approx([1, 2, 2, 1])


def test_three_clients_send_only_the_prior_and_it_generates(autoencoder):
    run = fedsim.run(scenario(autoencoder, partition={"clients": 3}))
    assert not any(name.startswith("autoencoder") for name in run.weights)
    assert run.metrics["loss"] < np.log(3)
    assert fedsim.load(run.path).model.sample(300, seed=0).shape == (300, 3, 6, 7)
    assert Image.open(run.path / "prior/0/samples.png").size == (8 * 7, 8 * 6)


def test_images_with_other_channels_are_refused(autoencoder):
    np.savez("grey.npz", x=PIXELS[..., 0])
    refusal = refusal_of(scenario(autoencoder, data={"source": "grey.npz"}))
    assert "images of 3 channels, and these have 1" in refusal


def test_a_run_without_codes_is_refused(tmp_path):
    refusal = refusal_of(scenario(train_autoencoder(tmp_path, quantizer="none")))
    assert "model.autoencoder: " in refusal and "holds no vq-autoencoder with a quantizer" in refusal


def test_the_benchmarks_frechet_distance_by_hand():
    frechet = runpy.run_path(str(ROOT / "benchmarks/vq_spectrum.py"))["frechet"]
    rows = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    # The means lie (3, 4) apart. Each axis has the variance 2 / 3, and then 4 times that: (2 - 1)² x 2 / 3 for each.
    assert frechet(rows, 2 * rows + [3, 4]) == pytest.approx(25 + 4 / 3)
