import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.spatial.distance import cdist
from torch import nn

import fedsim
from fedsim.clients.multimodal.vq_spectrum import Quantizer, Spectrum, spectrum_penalty
from fedsim.clients.multimodal.vq_spectrum.client import CodebookClient
from fedsim.clients.multimodal.vq_spectrum.network import Autoencoder
from fedsim.clients.multimodal.vq_spectrum.quantizer import nearest
from fedsim.clients.multimodal.vq_spectrum.spectrum import correlation, overlap
from fedsim.training.minibatches import batches

from reader import follow
from support import federation_of, needs_data, read_csv, tensor, write

PAPER = "papers/vq-spectrum"
SMALL = {
    "rounds": 2,
    "data": {"source": "images.npz", "validation": 0},
    "model": {"codes": 12, "dimensions": 4, "width": 4},
    "train": {"steps": 2, "batch_size": 5},
    "client.weight": 0.1,
    "evaluate.every": 0,
}


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    np.savez("images.npz", x=np.random.default_rng(0).integers(256, size=(30, 6, 9, 3)), y=np.arange(30) % 3)


def run(out=None, resume=False, **changes):
    return fedsim.run(PAPER, out, resume=resume, overrides=SMALL | changes)


def drawn(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def test_the_penalty_at_codebooks_worked_by_hand():
    axes = torch.eye(4)
    assert overlap(torch.cat([axes, -axes])) == 0
    # Each unit row is ±(1, 1, 1, 1) / 2, so every entry of G is K / D = 6 / 4.
    assert overlap(torch.ones(6, 4) * tensor(1, -1, 1, 1, -1, 3)[:, None]) == pytest.approx((6 / 4) ** 2)
    # Unit rows (0.6, 0.8) and (1, 0): both entries off the diagonal are 0.48.
    assert overlap(torch.tensor([[3.0, 4], [2, 0]])) == pytest.approx(0.48**2)


@settings(max_examples=25)
@given(st.integers(2, 20), st.integers(2, 6), st.integers(0, 99))
def test_the_penalty_ignores_order_signs_and_lengths_and_grows_fourfold_with_repeats(codes, dimensions, seed):
    codebook = drawn(codes, dimensions, seed=seed)
    unit = codebook / codebook.norm(dim=1, keepdim=True)
    gram, value = unit.T @ unit, overlap(codebook)
    assert gram.trace() == pytest.approx(codes)
    off_diagonal = sum(gram[i, j] ** 2 for i in range(dimensions) for j in range(dimensions) if i != j)
    assert 0 <= value == pytest.approx(off_diagonal / (dimensions * (dimensions - 1)))
    assert overlap((codebook * drawn(codes, 1, seed=seed + 1)).flip(0)) == pytest.approx(value)
    assert overlap(codebook.repeat(2, 1)) == pytest.approx(4 * value)


def test_the_penalty_of_uniform_directions_has_its_closed_form():
    assert torch.vmap(overlap)(drawn(2000, 30, 6)).mean() == pytest.approx(30 / (6 * 8), rel=0.03)


def test_the_penalty_is_blind_to_a_collapse_onto_an_axis_but_not_onto_a_diagonal():
    line = tensor(1, -2, 3)[:, None] * tensor(1, 0)
    assert overlap(line) == 0
    assert Spectrum.of(line).effective_rank == pytest.approx(1)
    assert overlap(line @ torch.tensor([[1.0, 1], [-1, 1]]).double()) == pytest.approx((3 / 2) ** 2)


def test_half_precision_does_not_overflow_the_penalty():
    assert overlap(torch.ones(4096, 2).half()) == pytest.approx(2048**2, rel=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert overlap(torch.ones(8, 2)).dtype == torch.float32


def test_the_baseline_is_the_mean_squared_correlation():
    codebook = drawn(9, 3) + 5
    assert correlation(codebook) == pytest.approx((np.square(np.corrcoef(codebook.T)).sum() - 3) / 6)


def test_the_spectrum_at_codebooks_worked_by_hand():
    axes = torch.eye(5)[:3]
    assert Spectrum.of(torch.cat([axes, -axes]) + 7).figures() == pytest.approx(
        {"effective_rank": 3, "directions_90": 3, "directions_99": 3}
    )
    # Singular values in the ratio 4 : 1 have shares 0.8 and 0.2, and the first holds 16 / 17 of the variance.
    uneven = Spectrum.of([[4.0, 0], [-4, 0], [0, 1], [0, -1]]).figures()
    assert uneven == pytest.approx({"effective_rank": 0.8**-0.8 * 0.2**-0.2, "directions_90": 1, "directions_99": 2})
    assert set(Spectrum.of(torch.full((7, 3), 0.1, dtype=torch.float64)).figures().values()) == {0}
    for function in (Spectrum.of, overlap):
        with pytest.raises(ValueError, match="at least 2 columns"):
            function(torch.ones(4, 1))


def test_a_codebook_without_a_gradient_is_refused():
    with pytest.raises(ValueError, match="moving average"):
        spectrum_penalty(torch.ones(3, 2))
    with pytest.raises(ValueError, match="moving average"):
        Quantizer(4, 2, "ema")
    with torch.no_grad():
        assert spectrum_penalty(torch.ones(3, 2)) == pytest.approx(1.5**2)


def test_the_quantizer_by_hand_passes_the_decoders_gradient_straight_through():
    quantizer, z = Quantizer(2, 2, "plain"), torch.tensor([[1.0, 1.0]], requires_grad=True)
    quantizer.start_from(torch.tensor([[9.0, 9], [0, 2]]))  # by angle, the first would be nearer
    vectors, commitment, codes = quantizer(z)
    assert (vectors.tolist(), commitment.tolist(), codes.tolist()) == ([[0, 2]], [1 + 0.25], [1])
    assert torch.autograd.grad(vectors @ torch.tensor([3.0, 5]), z)[0].tolist() == [[3, 5]]
    commitment.backward()
    assert (z.grad.tolist(), quantizer.codebook.base.grad.tolist()) == ([[1, -1]], [[0, 0], [-0.25, 0.25]])


def test_ibq_takes_the_largest_inner_product():
    quantizer = Quantizer(2, 2, "ibq")
    quantizer.start_from(torch.tensor([[9.0, 9], [0, 2]]))
    vectors, commitment, codes = quantizer(torch.tensor([[1.0, 1.0]]))
    # The squared error is 8², and counts 1 + 1 + 0.25 times. One vector has no entropy term.
    assert (vectors.tolist(), commitment.tolist(), codes.tolist()) == ([[9, 9]], [2.25 * 64], [0])


def test_ibq_has_the_gradients_of_a_straight_through_one_hot_matrix():
    quantizer, z = Quantizer(5, 3, "ibq").double(), (0.02 * drawn(7, 3)).requires_grad_()
    codebook, upstream = quantizer.codebook(), drawn(7, 3, seed=1)
    soft = (z @ codebook.T).softmax(dim=1)
    hard = nn.functional.one_hot(soft.argmax(dim=1), 5).double()
    through, q = (hard - soft.detach() + soft) @ codebook, hard @ codebook
    errors = (through - z).square() + (q.detach() - z).square() + 0.25 * (q - z.detach()).square()
    choices = torch.distributions.Categorical(logits=z @ codebook.T / 0.01)
    gap = choices.entropy().mean() - torch.distributions.Categorical(choices.probs.mean(dim=0)).entropy()
    wanted = (through * upstream).sum() + errors.mean() + 0.05 * gap
    vectors, commitment, _ = quantizer(z)
    found = (vectors * upstream).sum() + commitment.mean()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (z, codebook))) for loss in (found, wanted)))


def test_the_rank_of_used_codes_ignores_the_others():
    far = 100 * torch.eye(4)
    np.save("codes.npy", torch.cat([torch.eye(4)[:1] / 2, -torch.eye(4)[:1] / 2, far, -far]).numpy())
    federation = federation_of(PAPER, **SMALL | {"model.codebook": "codes.npy", "model.quantizer": "plain"})
    client, rows, weights = federation.client, federation.partition.dataset.train, federation.initial_weights()
    weights["encoder.4.bias"] -= client.model.module.latents(rows.x).detach().mean(dim=(0, 1, 2))
    figures = client.score(weights, rows)
    # The two codes near the origin are used, and lie on a line.
    assert [figures[name] for name in ("usage", "used_rank", "effective_rank")] == pytest.approx([0.2, 1, 4], abs=1e-4)


def test_the_search_in_blocks_finds_scipys_nearest_codes():
    vectors, codebook = drawn(150, 3), drawn(5000, 3, seed=1)
    assert nearest(vectors, codebook).tolist() == cdist(vectors, codebook).argmin(axis=1).tolist()


@pytest.mark.parametrize(
    ("kind", "reached"), [("plain", ["base"]), ("simvq", ["projection.weight", "projection.bias"])]
)
def test_the_penaltys_gradient_reaches_every_code_and_nothing_else(kind, reached):
    network = Autoencoder((1, 4, 4), kind, codes=9, dimensions=3, width=2)
    spectrum_penalty(network.quantizer.codebook()).backward()
    gradients = {name: each.grad for name, each in network.named_parameters() if each.grad is not None}
    assert list(gradients) == [f"quantizer.codebook.{name}" for name in reached]
    assert all(gradient.all() for gradient in gradients.values())


@pytest.mark.parametrize("weight", [0, 0.1])
def test_one_client_is_centralized_training_also_after_a_resume(weight):
    changes = {"client.weight": weight, "runtime.precision": "float64"}
    run("out", **changes, rounds=1)
    finished, federation = run("out", resume=True, **changes), federation_of(PAPER, **SMALL | changes)
    network = federation.client.model.module
    optimizer = torch.optim.Adam([each for each in network.parameters() if each.requires_grad], 1e-3)
    for round in (1, 2):
        for batch in batches(federation.partition.data_of("0", round), federation.settings.train):
            z, codebook = network.latents(batch.x), network.quantizer.codebook()
            q = codebook[torch.cdist(z, codebook).argmin(dim=-1)]
            loss = (network(batch.x) - batch.x).abs().mean() + weight * spectrum_penalty(codebook)
            optimizer.zero_grad()
            (loss + (z - q.detach()).square().mean() + 0.25 * (q - z.detach()).square().mean()).backward()
            optimizer.step()
    trained = load_file("out/autoencoder/weights.safetensors")
    torch.testing.assert_close(trained, dict(network.state_dict()), rtol=0, atol=1e-10)
    x = federation.partition.dataset.test.x
    assert finished.metrics["psnr"] == pytest.approx(
        -10 * math.log10((network(x).clamp(0, 1) - x).square().mean().item())
    )
    assert finished.metrics["usage"] == len(network.encode(x).unique()) / 12


class WithoutPenalty(CodebookClient):
    penalty = fedsim.Client.penalty


def test_a_weight_of_zero_is_the_baseline_bit_for_bit():
    baseline = fedsim.run(PAPER, overrides=SMALL | {"client": WithoutPenalty})
    assert run(**{"client.weight": 0}).model_sha256 == baseline.model_sha256 != run().model_sha256


def test_averaging_the_projections_averages_the_codebooks_and_the_frozen_codes_never_travel():
    changes = {"rounds": 1, "partition.clients": 3, "runtime.precision": "float64"}
    finished, federation = run(**changes), federation_of(PAPER, **SMALL | changes)
    client, start = federation.client, {"weights": federation.initial_weights()}
    replies = [client.work(start, {}, federation.partition.data_of(name, 1)) for name in "012"]
    mean = sum(reply.examples * client._codebook(reply.parts["weights"]) for reply in replies) / 24
    torch.testing.assert_close(load_file(finished.path / "autoencoder/0/codebook.safetensors")["codebook"], mean)
    assert sum(each.numel() for name, each in finished.weights.items() if "codebook" in name) == 4 * 4 + 4
    torch.testing.assert_close(run(**changes, runtime={"vectorize": True}).weights, finished.weights)


def test_every_arm_runs_and_reports_a_spectrum():
    overrides = SMALL | {"rounds": 1, "compare": {"seeds": [0], "workers": 1}}
    rows = read_csv(fedsim.compare(PAPER, "out", overrides=overrides).path / "compare.csv")
    assert len(rows) == 11
    assert all(1 <= float(row["effective_rank"]) <= 4 and float(row["psnr"]) > 5 for row in rows)


class Own(nn.Module):
    """It folds the pixels into the batch."""

    def __init__(self, frozen: bool = False):
        super().__init__()
        self.mix, self.layer = nn.Linear(3, 3), Quantizer(5, 3, "plain").requires_grad_(not frozen)

    def forward(self, x):
        pixels = x.movedim(1, -1)
        return self.layer(self.mix(pixels).reshape(-1, 3)).vectors.view(pixels.shape).movedim(-1, 1)


def test_the_users_own_network_trains_and_a_frozen_codebook_is_refused():
    own = {key: value for key, value in SMALL.items() if key != "model"} | {"model": Own}
    assert fedsim.run(PAPER, overrides=own).metrics["directions_99"] <= 3
    with pytest.raises(fedsim.InputError, match=r"client.weight: the codebook takes no gradient"):
        federation_of(PAPER, **own | {"model.frozen": True})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.source": "wine"}, "vq-autoencoder"),
        ({"data.source": "bright.npz"}, "bright.npz: its rows are not images with pixels from 0 to 1"),
        ({"data.normalize": True}, "takes pixels from 0 to 1"),
        ({"model.quantizer": "none"}, "0 layers of the class Quantizer. Give it one, or set client.weight to 0"),
        ({"model.dimensions": 1}, "model.dimensions"),
        ({"model.codebook": "gone.npy"}, "gone.npy: not a whole, readable"),
    ],
)
def test_unfit_training_input_is_refused(changes, message):
    np.savez("bright.npz", x=np.full((5, 4, 4), 200.0))
    with pytest.raises(fedsim.InputError, match=message):
        federation_of(PAPER, **SMALL | changes)


def codebook_report(source, **changes):
    return fedsim.run("papers/vq-codebook", overrides={"data.source": source} | changes)


def test_existing_codebooks_get_a_report_and_can_be_trained_on():
    Path("books").mkdir()
    flat = torch.cat([torch.eye(4)[:2], -torch.eye(4)[:2]])
    save_file({"quantize.embedding.weight": flat.bfloat16(), "head.weight": drawn(6, 3)}, "books/flat.safetensors")
    np.save("books/=full.npy", np.vstack([np.eye(3), -np.eye(3)]))
    rows = read_csv(codebook_report("books").path / "spectra/codebooks.csv")
    found = [(row["codebook"], row["codes"], round(float(row["effective_rank"]), 9)) for row in rows]
    assert found == [("'=full.npy", "6", 3), ("flat.safetensors", "4", 2)]
    assert codebook_report("books/flat.safetensors", **{"client.tensor": "head.weight"}).metrics["directions_99"] == 3
    assert codebook_report(flat).metrics["effective_rank"] == pytest.approx(2)
    network = federation_of(PAPER, **SMALL | {"model.codebook": "books/flat.safetensors"}).client.model.module
    assert torch.equal(network.quantizer.codebook(), flat)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a": torch.ones(2, 2), "b": torch.ones(2, 2)}, "2 tensors could be the codebook.*Choose from: a, b"),
        ({"a": torch.ones(2)}, "none of its tensors is a matrix"),
        ({"a": torch.ones(5, 1)}, "at least 2 rows and columns"),
        ({"a": torch.ones(2, 8193)}, "the limits are 8,192 columns"),
        ({"a": torch.full((2, 2), torch.nan)}, "holds NaN"),
        (None, "not a whole, readable .safetensors file"),
    ],
)
def test_unfit_codebooks_are_refused(tensors, message):
    save_file(tensors, "c.safetensors") if tensors else write("c.safetensors", "cut off")
    with pytest.raises(fedsim.InputError, match=f"c.safetensors.*{message}"):
        codebook_report("c.safetensors")


def test_the_page_runs_as_written():
    Path("photos").mkdir()
    for number, pixels in enumerate(np.load("images.npz")["x"][:10]):
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{number}.png")
    save_file({"quantize.embedding.weight": drawn(8, 4)}, "vqgan.safetensors")
    found = follow("papers/vq-spectrum", "rounds=1", "train.steps=1", "data.image_size=8").names
    assert found["rebuilt"].shape == found["images"].shape
    torch.testing.assert_close(found["rebuilt"], found["model"](found["images"]))
    assert found["generated"].shape == (16, 3, 8, 8)
    assert Image.open("runs/photos/autoencoder/reconstructions.png").size == (2 * 8, 2 * 8)


@needs_data("cifar10")
@pytest.mark.slow
def test_on_cifar10_the_penalty_raises_the_rank():
    short = {"data": "cifar10", "rounds": 6, "evaluate.every": 0}
    baseline, penalised = (fedsim.run(PAPER, overrides=short | {"client.weight": w}).metrics for w in (0, 1e-3))
    assert penalised["effective_rank"] >= 1.3 * baseline["effective_rank"]
