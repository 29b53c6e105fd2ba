"""Large arrays stay where they are, and give the model that a copy in memory would."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.common.randomness import keys_of, scrambled
from fedsim.data import assignment, mapping
from fedsim.data.assignment import hold_out_of_each
from fedsim.data.inputs import Deferred

from support import build, refusal, run

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(90, 4, 5, 3), dtype=np.uint8)
VECTORS = RNG.normal(size=(90, 12))
LABELS = np.where(np.arange(90) % 11 == 3, np.nan, np.arange(90) % 3)


@pytest.fixture
def make_large(monkeypatch):
    """From its call on, a few hundred bytes are large. It gives how many rows each read has taken."""

    def make_large():
        for name, value in {"LARGE": 800, "_VALUES_AT_ONCE": 240, "_KEPT_BYTES": 0, "_TOUCHED_BYTES": 500}.items():
            monkeypatch.setattr(mapping, name, value)
        monkeypatch.setattr("fedsim.common.parts._DIGESTED_AT_ONCE", 240)
        reads, read = [], Deferred.__getitem__
        monkeypatch.setattr(Deferred, "__getitem__", lambda *given: reads.append(len(x := read(*given))) or x)
        return reads

    return make_large


def as_npz(x):
    np.savez("rows.npz", y=LABELS, x=x)
    return "rows.npz"


def as_npy(x):
    np.save("my_X.npy", np.asfortranarray(x))
    np.save("my_y.npy", LABELS)
    return "my_*.npy"


def as_files(x):
    Path("parts").mkdir()
    for name, rows in {"a": slice(30), "b": slice(30, None)}.items():
        np.save(f"parts/x-{name}.npy", x[rows])
        np.save(f"parts/y-{name}.npy", LABELS[rows])
    return "parts"


def as_memmap(x):
    """The change is the process's own, so it is lost if its page is given back."""
    np.save("x.npy", np.concatenate([x[:1] * 0, x[1:]]))
    mapped = np.load("x.npy", mmap_mode="c")
    mapped[0] = x[0]
    return mapped, LABELS


@pytest.mark.parametrize("x", [IMAGES, VECTORS], ids=["images", "vectors"])
@pytest.mark.parametrize("saved", [as_npz, as_npy, as_files, as_memmap])
def test_mapped_rows_give_the_same_model_and_fingerprint(saved, x, make_large):
    scenario = {"rounds": 1, "clients_per_round": 1, "data.normalize": True, "data.validation": 0.1}
    held = run(**scenario, **{"data.source": (x, LABELS)})
    reads = make_large()
    mapped = run(**scenario, **{"data.source": saved(x)})
    assert (mapped.model_sha256, mapped.metrics) == (held.model_sha256, held.metrics)
    assert mapped.summary["data"] == held.summary["data"]
    assert 0 < max(reads) <= 20


def test_mapped_inputs_act_as_a_tensor(make_large):
    source = {"data": {"source": as_npz(VECTORS)}}
    held = build(**source).partition.dataset.train.x
    make_large()
    mapped = build(**source).partition.dataset.train.x
    uses = [
        lambda x: x[-1],
        lambda x: x[[0, 5]],
        lambda x: x[held[:, 0] > 0],
        lambda x: x[torch.tensor([[1, 2], [0, 1]])],
        lambda x: x[:, 2],
        lambda x: x.amax(dim=0),
        lambda x: torch.cat([x, 2 * x]),
        lambda x: torch.from_numpy(x.numpy()),
    ]
    assert type(mapped) is not torch.Tensor and (mapped.shape, mapped.dtype) == (held.shape, held.dtype)
    assert all(torch.equal(use(mapped), use(held)) for use in uses)
    assert torch.equal(copy.copy(mapped)[:], held)
    with pytest.raises(TypeError, match="cannot be written to"):
        mapped[0] = 0


def test_a_folder_of_npy_files_has_splits_and_columns():
    for split, rows in {"train": slice(60), "test": slice(60, None)}.items():
        for name, values in {"x": VECTORS, "y": np.arange(90) % 3, "user": np.arange(90) % 2}.items():
            np.save(f"{name}_{split}.npy", values[rows])
    finished = run("out", data=".", partition={"name": "site", "column": "user"}, rounds=1)
    assert finished.clients[["train_rows", "test_rows"]].values.tolist() == [[30, 15], [30, 15]]
    np.save("new.npy", VECTORS[:7])
    assert len(fedsim.predict(finished, "new.npy")) == 7


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x.npy", lambda content: content[:-8], "x.npy: not a whole, readable .npy file (its header promises 8,640"),
        ("x.npy", lambda content: b"", "x.npy: not a whole, readable .npy file"),
        ("x.npy", lambda content: content.replace(b"}", b"(", 1), "x.npy: not a whole, readable .npy file"),
        ("x.npy", lambda content: content.replace(b"'<f8'", b"'|O' ", 1), "x.npy: it holds Python objects"),
        ("x.npy", lambda content: content[:-8] + np.float64("nan").tobytes(), "x[89] holds NaN or infinity"),
        ("y.npy", lambda content: content.replace(b"(90,)", b"(80,)", 1), "but y has 80 values"),
        ("rows.npz", lambda content: content[:5000] + b"12" + content[5002:], "Bad CRC-32"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_refused(name, spoil, message, make_large):
    make_large()
    np.save("x.npy", VECTORS)
    np.save("y.npy", LABELS)
    as_npz(VECTORS)
    Path(name).write_bytes(spoil(Path(name).read_bytes()))
    assert message in refusal(data=name.replace("y.", "x."))


def test_only_rows_that_must_be_in_memory_have_a_limit(make_large, monkeypatch):
    make_large()
    monkeypatch.setattr("fedsim.data.sheet.MAX_BYTES", 1000)
    assert len(build(data=as_npz(VECTORS)).partition.dataset.train) == 66
    assert "partition.noise: it needs all the rows in memory" in refusal(data="rows.npz", partition={"noise": 1})
    np.savez_compressed("packed.npz", x=VECTORS, y=LABELS)
    assert "save it with numpy.savez" in refusal(data="packed.npz")


def test_scrambled_is_splitmix64():
    first_two = scrambled(np.zeros(2, np.uint64), np.arange(2))
    assert first_two.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@settings(max_examples=50)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.floats(0.01, 0.99), st.integers(0, 99))
def test_many_sites_are_split_by_the_rule_for_one(sizes, share, seed):
    sizes, keys = np.array(sizes), keys_of(seed, "test", map(str, range(len(sizes))))
    labels = np.random.default_rng(seed).integers(3, size=sizes.sum())
    edges, is_held = np.cumsum(sizes)[:-1], hold_out_of_each(labels, sizes, keys, share)
    for key, own, held in zip(keys, np.split(labels, edges), np.split(is_held, edges), strict=True):
        assert held.sum() == max(min(max(round(share * len(own)), 1), len(own) - 1), 0)
        assert all(abs(held[own == label].sum() - (own == label).mean() * held.sum()) < 1 for label in set(own))
        assert (held == hold_out_of_each(own / 2, np.array([len(own)]), key[None], share)).all()


def test_many_sites_get_the_rows_of_few(monkeypatch):
    source = {"x": VECTORS, "y": np.arange(90) % 3, "user": np.arange(90) % 7}
    scenario = {"data": {"source": source, "validation": 0.25}, "partition": {"name": "site", "column": "user"}}
    few = build(**scenario).partition
    monkeypatch.setattr(assignment, "_SPLIT_ONE_BY_ONE", 2)
    monkeypatch.setattr(assignment, "_SPLIT_AT_ONCE", 30)
    many = build(**scenario).partition
    assert list(map(many.row_counts, many.clients)) == list(map(few.row_counts, few.clients))
    assert not torch.equal(many.dataset.test.x, few.dataset.test.x)
