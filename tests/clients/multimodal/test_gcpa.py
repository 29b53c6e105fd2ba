from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group
from sklearn.cross_decomposition import CCA

import fedsim
from fedsim.clients.multimodal.gcpa import Recipe, Universe, encode
from fedsim.clients.multimodal.gcpa.correction import Trainer, correct, correction_loss, unit, untrained
from fedsim.clients.multimodal.gcpa.procrustes import Map, gcca, gpa, residual
from fedsim.clients.multimodal.gcpa.scoring import ranks
from fedsim.engine.observer import Observer
from fedsim.engine.run import run_federation
from fedsim.store.folder import claim

from reader import follow
from support import HOSTILE, federation_of, needs_data, read_csv, tensor, write
from tiny_models import scrambled, texts, tiny_model

PAPER = "papers/gcpa"
SMALL = {"data.source": "spaces.npz", "strategy.steps": 25, "strategy.width": 4}
SEEDS = st.integers(0, 999)


def drawn(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def related(widths=(4, 6, 5), rows=60, seed=0):
    """Noisy linear views of the same items."""
    items = drawn(rows, 4, seed=seed)
    return {
        name: items @ drawn(4, width, seed=seed + n) + 0.2 * drawn(rows, width, seed=seed + 10 + n) + n
        for n, (name, width) in enumerate(zip("abcde", widths, strict=False), start=1)
    }


@pytest.fixture(autouse=True)
def _spaces(_in_an_empty_folder):
    np.savez("spaces.npz", **related())


def run(out=None, resume=False, **changes):
    return fedsim.run(PAPER, out, resume=resume, overrides=SMALL | changes)


def close(first, second, tolerance=1e-8):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


@settings(max_examples=8)
@given(SEEDS)
def test_gpa_is_orthogonal_keeps_distances_and_never_raises_its_objective(seed):
    spaces = list(related((4, 4, 4), seed=seed).values())
    objectives = []
    for iterations in range(1, 6):
        rotations = gpa(spaces, iterations)
        objectives.append(residual([z @ r for z, r in zip(spaces, rotations, strict=True)]))
    assert all(later <= earlier + 1e-12 for earlier, later in pairwise(objectives))
    for space, rotation in zip(spaces, rotations, strict=True):
        close(rotation.T @ rotation, torch.eye(4).double())
        close(torch.pdist(space @ rotation), torch.pdist(space))


@settings(max_examples=8)
@given(SEEDS)
def test_rotated_copies_align_exactly(seed):
    copies = [drawn(40, 5, seed=seed) @ torch.from_numpy(q) for q in ortho_group.rvs(5, 3, random_state=seed)]
    mapped = [z @ r for z, r in zip(copies, gpa([z[:20] for z in copies]), strict=True)]
    assert residual(mapped) < 1e-24
    assert ranks(mapped[1][20:], mapped[2][20:]).tolist() == [1] * 20


def test_two_spaces_give_scipys_procrustes():
    first, second = related((4, 4)).values()
    one, other = gpa([first, second])
    close(one @ other.T, torch.from_numpy(orthogonal_procrustes(first, second)[0]))


def test_preparing_whitens_and_leaves_empty_directions_empty():
    embeddings = drawn(30, 2) @ drawn(2, 5) + 3
    own = Map.prepare(embeddings.float().double(), 3)
    z = own(embeddings)
    close(z.T @ z / 30, torch.diag(tensor(1, 1, 0)), 1e-5)
    close(own.back(z), embeddings, 1e-5)
    assert not own(drawn(4, 5))[:, 2].any()


def test_translation_composes_and_returns():
    spaces = related((4, 4, 4))
    universe, a = Universe.fit(spaces, recipe=None), spaces["a"]
    b = universe.translate("a", a, "b")
    close(universe.translate("b", b, "c"), universe.translate("a", a, "c"))
    close(universe.translate("b", b, "a"), a)
    assert (b - spaces["b"]).square().mean() < 0.2 * spaces["b"].var(dim=0).mean()


def test_an_untrained_correction_ranks_as_gpa_does():
    spaces = related()
    plain, idle = (Universe.fit(spaces, recipe=recipe) for recipe in (None, Recipe(steps=0)))
    close(correct(untrained(4), spaces["a"]), unit(spaces["a"]), 1e-7)
    assert torch.equal(*(each.retrieve("a", spaces["a"], "b", spaces["b"], top=60) for each in (plain, idle)))


@settings(max_examples=8)
@given(SEEDS, st.floats(0.1, 1e3))
def test_the_correction_gives_unit_vectors_whatever_the_scale(seed, scale):
    weights, vectors = scrambled(untrained(5), seed), drawn(7, 5, seed=seed)
    corrected = correct(weights, vectors)
    close(corrected.norm(dim=1), torch.ones(7).double(), 1e-6)
    close(correct(weights, scale * vectors), corrected, 1e-5)
    assert (corrected - unit(vectors)).abs().max() > 0.01


def test_the_loss_by_hand_has_no_penalty_within_tau():
    corrected, start, target = torch.tensor([[0.96, 0.28], [0.6, 0.8]]), torch.tensor([1.0, 0]), torch.tensor([0.0, 1])
    # The drifts are 0.04 and 0.4, so only the second pays: 0.7 * (0.4 - 0.08).
    losses = correction_loss(corrected, start, target, Recipe())
    assert losses[0] == correction_loss(corrected, start, target, Recipe(penalty=0))[0]
    close(losses, torch.tensor([1 - 0.28, 1 - 0.8 + 0.224]), 1e-6)


def test_training_stops_without_gain_and_keeps_its_best():
    trainer = Trainer([drawn(20, 3)] * 3, Recipe(), 0, {})  # they agree already, so no step can help
    trainer.state.update(stale=49, lowest=-1.0)
    assert not trainer.is_done
    trainer.advance()
    assert (trainer.is_done, trainer.state["steps"]) == (True, 20)
    assert not trainer.state["best"]["step.weight"].any()


def test_a_late_encoder_joins_and_leaves_the_other_maps_bit_for_bit():
    spaces = related((4, 6, 5, 7))
    late = spaces.pop("d")
    universe = Universe.fit(spaces, recipe=Recipe(steps=5))
    before = {name: universe.embed(name, rows) for name, rows in spaces.items()}
    universe.add("d", late, spaces)
    universe.save("saved")
    loaded = Universe.load("saved")
    assert all(torch.equal(loaded.embed(name, rows), before[name]) for name, rows in spaces.items())
    assert (loaded.retrieve("d", late, "b", spaces["b"])[:, 0] == torch.arange(60)).double().mean() > 0.7
    with pytest.raises(ValueError, match="their rows number"):
        universe.add("e", late[1:], spaces)
    with pytest.raises(ValueError, match="their rows number"):
        Universe.fit(spaces | {"d": late[1:]})


def test_gcca_of_two_spaces_has_scikit_learns_canonical_correlations():
    first, second = (each - each.mean(dim=0) for each in related((4, 4)).values())
    ours = [z @ p for z, p in zip((first, second), gcca([first, second], ridge=0), strict=True)]
    theirs = CCA(4, tol=1e-12, max_iter=10_000).fit_transform(first.numpy(), second.numpy())
    close(*(np.corrcoef(*pair, rowvar=False).diagonal(4).copy() for pair in (ours, theirs)), 1e-5)


def test_ranks_count_ties_against_the_later_row():
    gallery = torch.tensor([[1.0, 0], [2, 0], [0, 1]])
    assert ranks(torch.tensor([[1.0, 0], [1, 0], [1, 0.1]]), gallery).tolist() == [1, 2, 3]


@pytest.mark.parametrize("clients", [1, 2, 3])
def test_any_number_of_clients_is_the_centralized_method_also_after_a_resume(clients):
    changes = {"partition.clients": clients}
    run("out", **changes, rounds=3)
    finished, spaces = run("out", resume=True, **changes), related()
    train, _, test = (side.cells.rows for side in federation_of(PAPER, **SMALL).partition.dataset.splits)
    central = Universe.fit({name: rows[train] for name, rows in spaces.items()}, 4, Recipe(steps=25))
    loaded = Universe.load("out")
    for name, rows in spaces.items():
        close(loaded.embed(name, rows), central.embed(name, rows), 1e-6)
    pairs = read_csv("out/retrieval.csv")
    for pair in pairs:
        found = central.retrieve(pair["from"], spaces[pair["from"]][test], pair["to"], spaces[pair["to"]][test])
        assert float(pair["rank1"]) == pytest.approx((found[:, 0] == torch.arange(12)).double().mean())
    assert len(pairs) == 6
    assert finished.metrics["worst_rank1"] == pytest.approx(min(float(pair["rank1"]) for pair in pairs))


def test_a_round_is_one_iteration_and_sends_the_anchors_once_each_way():
    federation = federation_of(PAPER, **SMALL | {"partition.clients": 3, "rounds": 4})
    with claim(Path("out"), False) as folder:
        run_federation(federation, folder, Observer())
    train = federation.partition.dataset.train.cells.rows
    spaces = [Map.prepare(rows[train], 4)(rows[train]) for rows in related().values()]
    close(federation.strategy.consensus, sum(z @ r for z, r in zip(spaces, gpa(spaces, 3), strict=True)) / 3, 1e-6)
    last = fedsim.load("out").history.iloc[-1]
    assert last["bytes_up"] == 3 * 48 * 4 * 8 <= last["bytes_down"] < 1.1 * last["bytes_up"]


def test_every_arm_runs_and_only_the_unaligned_one_fails_to_retrieve_and_stitch():
    spaces = related(rows=150)
    np.savez("spaces.npz", **spaces, label=spaces["a"][:, 0] > 1)
    overrides = SMALL | {"strategy.iterations": 5, "compare": {"seeds": [0], "workers": 1}}
    rows = {row["arm"]: row for row in read_csv(fedsim.compare(PAPER, overrides=overrides).path / "compare.csv")}
    assert float(rows.pop("no alignment")["rank1"]) < 0.3
    assert len(rows) == 5
    assert all(float(row["rank1"]) > 0.6 and float(row["stitching"]) > 0.8 for row in rows.values())


def test_mismatched_rows_raise_the_residual():
    clean, mismatched = (run(strategy={"method": "gpa"}, client={"shuffled": share}) for share in (0, 0.75))
    assert mismatched.metrics["residual"] > 2 * clean.metrics["residual"]


def test_any_name_of_an_encoder_survives_the_files():
    spaces = dict(zip(HOSTILE, related((4,) * 5).values(), strict=True))
    pd.DataFrame({name: rows.tolist() for name, rows in spaces.items()}).to_csv("spaces.csv", index=False)
    finished = run(**{"data.source": "spaces.csv", "strategy.method": "gcca"})
    assert set(Universe.load(finished.path).maps) == set(HOSTILE)
    assert "'=1+1" in {row["from"] for row in read_csv(finished.path / "retrieval.csv")}


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_a_texts_embedding_is_the_mean_of_its_tokens_whatever_its_batch(architecture):
    from transformers import AutoModel, AutoTokenizer

    folder, items = tiny_model(architecture), ["red cat one two", "dog", "blue fish"]
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    alone = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0) for text in items]
    close(encode(folder, items), torch.stack(alone).detach(), 1e-5)


def test_images_texts_and_ready_embeddings_share_one_table():
    table = texts(2, 10)[["text"]].assign(photo=[f"{row}.png" for row in range(20)], ready=drawn(20, 5).tolist())
    for name, pixels in zip(table["photo"], np.random.default_rng(0).integers(256, size=(20, 8, 8, 3)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(name)
    table.to_csv("items.csv", index=False)
    client = {"encoders": [tiny_model(), tiny_model("vit"), None], "columns": list(table), "image_size": 8}
    universe = Universe.load(run(**{"data.source": "items.csv", "strategy.method": "gcca"}, client=client).path)
    assert {name: len(own.mean) for name, own in universe.maps.items()} == {"text": 16, "photo": 16, "ready": 5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partition.clients": 4}, "4 clients for 3 encoders.*at most 3"),
        ({"data.test": 0.95}, "3 training rows cannot fill 4 directions"),
        ({"data.source": "wine"}, "embeddings of 0 encoders"),
        ({"data.source": "flat.npz"}, "flat.npz, column 'c': every item has the same"),
        ({"data.label": "kind"}, "no column 'kind', which data.label names"),
        ({"client.columns": ["a", "z"]}, "no column 'z'"),
        ({"client.columns": ["a", "a"]}, "the same column twice"),
        ({"client.encoders": ["./one", "./two"]}, "client.columns: name the column that each encoder reads"),
        ({"client": {"encoders": ["./one", "./two"], "columns": ["a", "b", "c"]}}, "3 entries for 2 encoders"),
        ({"client": {"encoders": ["./one", "./two"], "columns": "a"}}, "holds embeddings already"),
        ({"data.source": "digits", "client.encoders": ["./one", "./two"]}, "client.encoders: .*one: there is no such"),
    ],
)
def test_unfit_input_is_refused(changes, message):
    np.savez("flat.npz", **related() | {"c": np.ones((60, 4))})
    with pytest.raises(fedsim.InputError, match=message):
        run(**changes)


def test_a_damaged_universe_is_refused():
    with pytest.raises(fedsim.InputError, match="it holds no maps"):
        Universe.load("nowhere")
    Universe(Universe.fit(related(), recipe=None).maps, untrained(5)).save("saved")
    with pytest.raises(fedsim.InputError, match=r"correction.safetensors: it does not belong to this universe"):
        Universe.load("saved")
    write("saved/maps/a.safetensors", "cut off")
    with pytest.raises(fedsim.InputError, match=r"a.safetensors: not a whole"):
        Universe.load("saved")


def test_the_page_runs_as_written():
    spaces = dict(zip(("audio", "image", "text", "depth"), related((4, 6, 5, 7)).values(), strict=True))
    np.save("depth.npy", spaces.pop("depth"))
    np.savez("embeddings.npz", **spaces)
    table = texts(2, 15)
    pd.DataFrame({"eng": table["text"], "deu": table["text"], "fra": table["second"]}).to_csv("parallel.csv")
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    stand_ins = {
        r"(sentence-transformers|google-bert)/[\w-]+": tiny_model(),
        r"(microsoft|facebook)/[\w-]+": tiny_model("vit"),
    }
    found = follow("papers/gcpa", "strategy={steps: 2, iterations: 3, width: 4}", stand_ins=stand_ins).names
    assert (found["best"][:, 0] == torch.arange(10)).sum() >= 7


@pytest.mark.slow
def test_on_the_demo_gcpa_beats_gpa():
    plain, corrected = (fedsim.run(PAPER, overrides={"strategy.method": m}).metrics for m in ("gpa", "gcpa"))
    assert corrected["rank1"] > plain["rank1"] > 20 / 359
    assert corrected["drift"] < 2 * Recipe.tau


@needs_data("ntrex")
@pytest.mark.slow
def test_one_encoder_aligns_three_languages_of_ntrex():
    client = {"encoders": ["sentence-transformers/all-MiniLM-L6-v2"] * 3, "columns": ["eng", "fra", "spa"]}
    overrides = {"data": {"source": "ntrex", "group": "document"}, "client": client, "partition.clients": 3}
    finished = fedsim.run(PAPER, overrides=overrides)
    assert finished.metrics["worst_rank1"] > 20 / finished.clients["test_rows"][0]
