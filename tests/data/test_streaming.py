"""Images and vectors that stay on disk, and sparse text, give the model that a copy in memory would."""

import io
import os
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import fedsim
from fedsim import InputError
from fedsim.common.floor import Floor
from fedsim.data import mapping
from fedsim.data.federated_statistics import FederatedStatistics, Summaries
from fedsim.data.loader import OneSite, load_partition
from fedsim.data.readers import image_file
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.deployment.limits import Limits
from fedsim.scenario.document import read_document
from fedsim.scenario.schema import validate

from agreement import assert_as_simulated, load
from pretend_ray import cluster  # noqa: F401
from support import build, refusal, run

PIXELS = np.random.default_rng(0).integers(256, size=(40, 6, 5, 3), dtype=np.uint8)
VECTORS = np.random.default_rng(0).normal(size=(40, 30)).astype(np.float32)
LABELS = np.arange(40) // 20
ONE_ROUND = {"rounds": 1, "partition": {"clients": 2}}


@pytest.fixture
def make_large(monkeypatch):
    """From its call on, a few hundred bytes are large. It gives the name of each image as it is decoded."""

    def make_large():
        monkeypatch.setattr(mapping, "LARGE", 100)
        monkeypatch.setattr(mapping, "_VALUES_AT_ONCE", 900)
        monkeypatch.setattr("fedsim.data.spool._IN_MEMORY", 100)
        monkeypatch.setattr("fedsim.data.readers.parquet_file._MOST_INPUTS_AT_ONCE", 7)
        decoded, decode = [], image_file.decode
        monkeypatch.setattr(image_file, "decode", lambda *given: decoded.append(given[1]) or decode(*given))
        return decoded

    return make_large


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


FILES = list(map(png, PIXELS))


def save(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table(columns), name)
    return name


def as_folder(files=FILES, name="images"):
    for number, content in enumerate(files):
        (path := Path(name, str(LABELS[number]), f"{number:02}.png")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return name


def as_structs(files=FILES):
    cells = [{"bytes": content, "path": f"{number}.png"} for number, content in enumerate(files)]
    return save("images.parquet", image=cells, label=LABELS)


def as_shards(files=FILES):
    for number, rows in enumerate(np.s_[:25, 25:]):
        save(f"shards/train-0000{number}-of-00002.parquet", image=files[rows], label=LABELS[rows])
    return "shards"


def as_paths(files=FILES):
    as_folder(files, "set/images")
    cells = [{"bytes": None, "path": f"images/{label}/{number:02}.png"} for number, label in enumerate(LABELS)]
    return save("set/list.parquet", image=cells, label=LABELS)


def as_dataset(files=FILES):
    return datasets.Dataset.from_dict({"image": files, "label": LABELS}).cast_column("image", datasets.Image())


def as_stored(files=FILES):
    as_dataset(files).save_to_disk("stored", num_shards=2)
    return "stored"


def as_selection(files=FILES):
    """Its files have the rows in another order."""
    as_dataset(files).select(range(39, -1, -1)).save_to_disk("stored")
    return datasets.load_from_disk("stored").select(range(39, -1, -1), keep_in_memory=True)


FORMS = [as_folder, as_structs, as_shards, as_paths, as_dataset, as_stored, as_selection]


@pytest.mark.parametrize("saved", FORMS)
def test_streamed_images_give_the_model_of_an_array(saved, make_large):
    held = run(**ONE_ROUND, **{"data.source": (PIXELS, LABELS)})
    make_large()
    streamed = run(**ONE_ROUND, **{"data.source": saved()})
    assert (streamed.model_sha256, streamed.metrics) == (held.model_sha256, held.metrics)


def test_streamed_images_give_the_same_model_in_float64(make_large):
    scenario = ONE_ROUND | {"data": as_folder(), "runtime.precision": "float64"}
    held = run(**scenario)
    make_large()
    assert run(**scenario).model_sha256 == held.model_sha256


def test_a_run_starts_with_one_decoding_of_each_image(make_large):
    decoded = make_large()
    assert build(data=as_folder()).identity.data["sha256"]
    assert len(set(decoded)) == 40 and len(decoded) < 60  # a few rows show their form


def test_a_batch_decodes_only_its_images(make_large):
    decoded = make_large()
    rows = build(data={"source": as_folder(), "test": 0, "normalize": False}).partition.dataset.train
    decoded.clear()
    torch.testing.assert_close(rows.x[[3, 25]], torch.from_numpy(PIXELS[[3, 25]]).permute(0, 3, 1, 2) / 255)
    assert [Path(name).name for name in decoded] == ["03.png", "25.png"]


@pytest.mark.parametrize(
    ("saved", "place"),
    [
        (as_folder, "images/1/31.png"),
        (as_structs, "images.parquet, row 32, column 'image' (31.png)"),
        (as_shards, "train-00001-of-00002.parquet, row 7, column 'image'"),
        (as_stored, "stored, index 31, column 'image'"),
    ],
)
def test_an_image_that_is_cut_off_is_named_before_training(saved, place, make_large):
    make_large()
    source = saved([*FILES[:31], FILES[31][:70], *FILES[32:]])
    assert f"{place}: not a readable image" in refusal(data={"source": source, "normalize": False})


def test_a_row_with_no_image_is_named():
    assert "row 3, column 'image': it has no image" in refusal(data=as_shards([*FILES[:2], None, *FILES[3:]]))


def test_resuming_notices_a_changed_image(make_large):
    make_large()
    scenario = ONE_ROUND | {"data": {"source": as_folder(), "normalize": False}}
    run("out", **scenario)
    assert run("out", True, **scenario | {"rounds": 2}).rounds == 2
    Path("images/0/07.png").write_bytes(FILES[8])
    with pytest.raises(InputError, match=r"the data in .*images has changed"):
        run("out", True, **scenario | {"rounds": 3})


def test_streamed_images_are_predicted_under_their_names(make_large):
    finished = run(data=as_folder(), **ONE_ROUND)
    held = fedsim.predict(finished, "images")
    make_large()
    streamed = fedsim.predict(finished, as_structs())
    assert streamed["file"].tolist() == [f"{number}.png" for number in range(40)]
    assert streamed["p_1"].tolist() == held["p_1"].tolist()


def test_shards_come_to_one_shape():
    save("shards/train-00000-of-00002.parquet", image=[png(PIXELS[0, :, :, 0])] * 2, label=[0, 1])
    save("shards/train-00001-of-00002.parquet", image=FILES[:2], label=[0, 1])
    save("shards/test-00000-of-00001.parquet", image=FILES[2:5], label=[0, 1, 1])
    data = build(data="shards", partition={"clients": 1}).partition.dataset
    assert (data.train.x.shape, data.test.x.shape) == ((4, 3, 6, 5), (3, 3, 6, 5))


def test_the_class_names_of_a_hub_file_are_used():
    as_dataset().cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet("images.parquet")
    assert build(data="images.parquet").partition.dataset.classes == ["cat", "dog"]


def test_real_sites_prepare_streamed_images_as_a_simulation_does(make_large):
    make_large()
    for name, rows in {"a": np.s_[::2], "b": np.s_[1::2]}.items():
        save(f"{name}.parquet", image=FILES[rows], label=LABELS[rows])
    assert_as_simulated(["a", "b"], {}, "parquet")


def test_a_site_does_not_read_inputs_that_its_limits_leave_out():
    limits, pool = Limits(columns=["label"]), FederatedStatistics("a", Summaries(), Floor(5))
    with pytest.raises(InputError, match="column 'image' would be the input, but may not be read here"):
        load(as_structs(), {}, OneSite("a", ["a"], pool, lambda sheets: list(map(limits.admit, sheets))))


@pytest.mark.usefixtures("cluster")
def test_a_ray_worker_needs_no_image_files(make_large):
    class Hiding(fedsim.Callback):
        def round_ended(self, record):
            if os.path.exists("images"):
                os.rename("images", "hidden")

    make_large()
    scenario = {"data": as_folder(), "rounds": 2, "seed": 0, "partition": {"clients": 2}, "model": "linear"}
    local = fedsim.run(scenario)
    assert fedsim.run(scenario | {"runtime": "ray"}, callbacks=[Hiding()]).model_sha256 == local.model_sha256
    assert os.path.exists("hidden")


@pytest.mark.parametrize("x", [VECTORS, PIXELS[..., 0]], ids=["lists", "lists of lists"])
def test_a_column_of_vectors_gives_the_model_of_an_array(x, make_large):
    held = run(**ONE_ROUND, **{"data.source": (x, LABELS)})
    make_large()
    source = save("v.parquet", embedding=x.tolist(), label=LABELS)
    assert run(**ONE_ROUND, data=source).model_sha256 == held.model_sha256


def test_vectors_are_mapped_from_a_file_with_no_name(make_large, monkeypatch, tmp_path):
    make_large()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    source = read_path(Path(save("v.parquet", embedding=VECTORS.tolist(), label=LABELS)), Reading())
    assert source.is_mapped and not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([1.0], "row 10, column 'v': its list has 1 values, and the first row's 30"),
        (None, "row 10, column 'v': its list is empty"),
        ([None] * 30, "row 10, column 'v': it holds a gap"),
        ([np.inf] * 30, "row 10, column 'v': it holds a gap, NaN or infinity"),
    ],
)
def test_an_odd_vector_is_named(cell, message, make_large):
    make_large()
    cells = VECTORS.tolist()
    assert message in refusal(data=save("v.parquet", v=[*cells[:9], cell, *cells[10:]], label=LABELS))


@pytest.mark.parametrize(
    ("data", "shape"),
    [({"keep": ["a"]}, (30,)), ({"drop": ["a"]}, (2,)), ({"drop": ["a", "b"]}, (1,)), ({"keep": ["age"]}, (1,))],
)
def test_the_scenario_chooses_the_inputs_in_both_splits(data, shape):
    source = save("v.parquet", a=VECTORS.tolist(), b=VECTORS[:, :2].tolist(), age=VECTORS[:, 5], label=LABELS)
    assert build(data={"source": source, "test": source} | data).partition.dataset.shape == shape


def test_two_columns_of_vectors_are_refused():
    source = save("v.parquet", a=VECTORS.tolist(), b=VECTORS.tolist(), label=LABELS)
    assert "the columns 'a', 'b' could each be the input. Name one in data.keep." in refusal(data=source)


def notes():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefgh"), 4)) for _ in range(80)]
    table = {"age": VECTORS[:, 0], "note": texts[:40], "sex": ["F", "M"] * 20, "title": texts[40:]}
    pd.DataFrame(table | {"label": VECTORS[:, 1]}).to_csv("notes.csv", index=False)
    return ONE_ROUND | {"data": {"source": "notes.csv", "text": ["note", "title"], "text_features": 64}}


def test_sparse_text_gives_the_same_model_and_fingerprint(make_large):
    dense = run(**notes())
    make_large()
    assert type(build(**notes()).partition.dataset.train.x) is not torch.Tensor
    sparse = run(**notes())
    assert (sparse.model_sha256, sparse.summary["data"]) == (dense.model_sha256, dense.summary["data"])


@pytest.mark.usefixtures("cluster")
def test_sparse_text_reaches_a_ray_worker(make_large):
    make_large()
    assert run(**notes(), runtime="ray").model_sha256 == run(**notes()).model_sha256


def test_streamed_images_keep_the_fingerprint_of_format_1(make_large):
    document = read_document({"data": as_folder(), "partition": {"clients": 2}})
    earlier = build(data="images").data.preparation

    def facts():
        return load_partition(validate(document.values), document, earlier=earlier).partition.facts()

    held = facts()
    make_large()
    assert facts() == held
