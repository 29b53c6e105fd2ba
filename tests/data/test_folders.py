"""Folders and patterns: every file is read, mentioned or refused, and the layout gives sites, classes and splits."""

import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsim
from fedsim.comparison import design, result
from fedsim.data.readers import listing
from fedsim.store.folder import OWN_NAMES

from support import federation_of, refusal_of, write

CLASSES = ["clear", "lesion"]


def tables(*names, rows=10):
    table = pd.DataFrame({"age": np.arange(rows) % 7 * 1.5, "label": np.arange(rows) % 2})
    for name in names:
        write(name, table.to_json(orient="records") if name.endswith(".json") else table.to_csv(index=False))


def pictures(*folders, classes=CLASSES, count=3):
    """A class's name takes the place of the star."""
    for folder in folders:
        for shade, name in enumerate(classes):
            (own := Path(folder.replace("*", name))).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                Image.new("L", (4, 4), 100 * shade + number).save(own / f"{number}.png")


def scenario(source="d", partition="site", **data):
    return {"data": {"source": source} | data, "partition": partition, "model": "linear", "rounds": 1}


def by_site(source="d", **data):
    """Each client's numbers of training, validation and test rows."""
    partition = federation_of(scenario(source, **data)).partition
    return {client: partition.row_counts(client) for client in partition.clients}


def pooled(source="d", **data):
    return federation_of(scenario(source, {"clients": 1}, **data)).partition.dataset


@pytest.mark.parametrize("name", ["East.txt", "East.json", "notes_east.csv", "index.txt"])
def test_a_table_is_read_whatever_its_suffix(name):
    tables("d/North.csv", f"d/{name}")
    assert by_site() == {"North": (8, 0, 2), Path(name).stem: (8, 0, 2)}


def test_notes_are_named_in_one_line(caplog):
    tables("d/North.csv", "d/South.csv")
    notes = {"README": "", "Thumbs.db": "", "about.txt": "From two wards, in May.", "s.json": '{"rounds": 3}'}
    for name, text in (notes | {"s.yaml": ""}).items():
        write(f"d/{name}", text)
    caplog.set_level(logging.INFO, "fedsim")
    assert list(by_site()) == ["North", "South"]
    line = f"{Path('d').resolve()}: not read as data: README, Thumbs.db, about.txt, s.json, s.yaml."
    assert ("fedsim", logging.INFO, line) in caplog.record_tuples


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["North.csv", "East.xyz"], "East.xyz, which has no reader"),
        (["North.csv", "more/East.csv"], "North.csv and, in a folder below, more/East.csv"),
        (["train.csv", "test.csv", "extra.csv"], "no split holds extra.csv"),
        (["north/train.csv", "north/test.csv", "south/data.csv"], "no split holds south/data.csv"),
        (["North.csv", "North.json"], "North.csv and North.json may hold the same rows"),
    ],
)
def test_a_table_that_would_be_left_out_stops_the_run(files, message):
    tables(*(f"d/{name}" for name in files))
    assert message in refusal_of(scenario())


@pytest.mark.parametrize("name", ["lesion/a.dcm", "lesion/a.nii.gz", "clear/a.heic", "clear/IM0001", "labels.csv"])
def test_other_data_among_images_stops_the_run(name):
    pictures("d/*")
    tables(f"d/{name}")
    assert f"among its images is {name}, which" in refusal_of(scenario())


def test_a_pattern_picks_the_images_with_their_classes():
    pictures("d/*")
    tables("d/labels.csv")
    assert pooled("d/*/*.png").classes == CLASSES


def test_files_that_the_rows_name_may_lie_beside_them():
    write("d/rows.csv", "file,label\n" + "a.wav,0\nb.wav,1\n" * 5)
    write("d/sounds/a.wav", "")
    assert len(pooled().train) == 8


def test_an_empty_class_stops_the_run():
    pictures("d/*")
    Path("d/cyst").mkdir()
    assert "cyst: the folder is empty" in refusal_of(scenario())


def test_a_site_may_lack_a_class():
    pictures("d/north/*", "d/south/*")
    pictures("d/east/*", classes=["clear"])
    Path("d/east/lesion").mkdir()
    assert by_site(test=0) == {"east": (3, 0, 0), "north": (6, 0, 0), "south": (6, 0, 0)}


def test_a_linked_folder_is_followed():
    pictures("d/*")
    pictures("elsewhere/*", classes=["cyst"])
    os.symlink(Path("elsewhere/cyst").resolve(), "d/cyst")
    os.symlink(Path("d").resolve(), "d/clear/back")
    assert pooled().classes == ["clear", "cyst", "lesion"]


@pytest.mark.parametrize("source", ["d", "d/*", ["d/north", "d/south"]])
def test_sites_keep_their_own_splits(source):
    for site in ("north", "south"):
        for split, rows in {"train": 10, "val": 4, "test": 6}.items():
            tables(f"d/{site}/{split}.csv", rows=rows)
    assert by_site(source) == {"north": (10, 4, 6), "south": (10, 4, 6)}


def test_a_validation_split_of_no_site_is_dealt_to_the_sites():
    tables("d/train/north.csv", "d/train/south.csv", "d/val.csv", "d/test.csv", rows=8)
    assert by_site() == {"north": (8, 4, 4), "south": (8, 4, 4)}


def test_a_list_in_which_only_some_have_a_test_split_is_refused():
    tables("north/train.csv", "north/test.csv", "south.csv")
    assert "south.csv: it has no test split" in refusal_of(scenario(["north", "south.csv"]))


@pytest.mark.parametrize("source", ["d", "d/*/data.csv"])
def test_a_site_is_named_for_its_folder(source):
    tables("d/north/data.csv", "d/south/data.csv")
    assert list(by_site(source)) == ["north", "south"]


def test_a_sites_folder_may_hold_several_tables():
    tables("d/north/2023.csv", "d/north/2024.csv", "d/south/2024.csv")
    assert by_site() == {"north": (16, 0, 4), "south": (8, 0, 2)}


@pytest.mark.parametrize("layout", ["d/{site}/{split}/*", "d/{split}/{site}/*"])
def test_images_by_site_and_split(layout):
    for site in ("north", "south"):
        pictures(layout.format(site=site, split="train"))
        pictures(layout.format(site=site, split="test"), count=1)
    assert by_site() == {"north": (6, 0, 2), "south": (6, 0, 2)}


@pytest.mark.parametrize(
    "folders",
    [("d/site_a/*", "d/site_b/*"), ("d/*/anna", "d/clear/ben", "d/lesion/cleo"), ("d/*/patient1", "d/*/patient2")],
    ids=["sites", "persons", "numbered patients"],
)
def test_the_label_is_the_class_at_either_level(folders):
    pictures(*folders)
    assert pooled().classes == CLASSES


def test_words_that_recur_at_both_levels_need_the_classes():
    pictures("d/*/left", "d/*/right")
    assert "clear, lesion or, in the folders below those, left, right" in refusal_of(scenario(partition="iid"))


@pytest.mark.parametrize("folders", [["d/*"], ["d/north/*", "d/south/*"]])
def test_images_beside_their_masks_are_not_taken_for_classes(folders):
    pictures(*folders, classes=["images", "masks"])
    assert "look like images with their masks" in refusal_of(scenario(partition="iid"))
    assert pooled(classes=["images", "masks"]).classes == ["images", "masks"]


def test_a_patients_images_are_held_out_together():
    for number in range(10):
        for name in ("a", "b", "c"):
            Path(folder := f"d/{CLASSES[number % 2]}/patient_{number}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), number).save(f"{folder}/{name}.png")
    data = pooled(test=0.2)
    assert [len(rows.x.unique()) for rows in (data.train, data.test)] == [8, 2]


def test_numbered_folders_need_the_classes():
    pictures("d/*/1", "d/*/2")
    assert "clear, lesion or, in the folders below those, 1, 2" in refusal_of(scenario(partition="iid"))
    assert pooled(classes=CLASSES).classes == CLASSES


def test_listed_classes_put_the_sites_second():
    pictures("d/*/north", "d/*/south")
    assert list(by_site(classes=CLASSES)) == ["north", "south"]


def test_train_may_be_a_class():
    pictures("d/*", classes=["bus", "train"])
    assert pooled().classes == ["bus", "train"]


@pytest.mark.parametrize("out", ["d", "d/runs/first", "d/results"])
@pytest.mark.parametrize("source", ["d", "d/*", "d/**/*.csv"])
def test_a_runs_files_are_no_data(source, out):
    tables("d/North.csv", "d/South.csv")
    fedsim.run(scenario(source), out)
    assert list(by_site(source)) == ["North", "South"]


def test_a_methods_own_files_are_no_data():
    tables("d/North.csv", "d/South.csv")
    fedsim.run(scenario() | {"strategy": "ifca"}, "d")
    assert list(by_site()) == ["North", "South"]


def test_a_comparisons_files_are_no_data():
    tables("d/North.csv", "d/South.csv")
    fedsim.compare(scenario() | {"compare": {"arms": {"plain": {}}, "seeds": [0], "workers": 1}}, "d")
    assert list(by_site()) == ["North", "South"]


def test_a_users_own_clients_csv_is_data():
    tables("d/clients.csv", "d/staff.csv")
    assert list(by_site()) == ["clients", "staff"]


def test_the_readers_know_every_name_that_is_written():
    assert set(OWN_NAMES) == listing.OF_A_RUN
    assert {*result.FILES, design.DESIGN} < listing.OF_A_COMPARISON


@pytest.mark.parametrize(
    ("x", "y", "counts"),
    [("x_{}", "y_{}", {"train": 6, "test": 4}), ("{}_images", "{}_labels", {"train": 6, "val": 2, "test": 4})],
    ids=["keras", "medmnist"],
)
def test_an_npz_keeps_its_splits(x, y, counts):
    arrays = {x.format(split): np.full((rows, 5, 5), 51, np.uint8) for split, rows in counts.items()}
    np.savez("d.npz", **arrays, **{y.format(split): np.arange(rows)[:, None] % 2 for split, rows in counts.items()})
    data = pooled("d.npz")
    assert (len(data.train), len(data.validation), data.test.y.tolist()) == (6, counts.get("val", 0), [0, 1, 0, 1])
