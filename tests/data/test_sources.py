"""Images, IDX files, objects, functions, and the named sets."""

import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import datasets
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import fedsim
from fedsim import InputError
from fedsim.data import named, sources
from fedsim.data.downloads import Published

from support import by_hospital, federation_of, needs_data, visits, write

X = np.random.default_rng(0).integers(0, 256, (12, 5, 4), dtype=np.uint8)
Y = np.arange(12) // 6


def dataset_of(source, partition=None, **data):
    scenario = {"data": {"source": source} | data, "partition": partition or {"clients": 1}}
    return federation_of(scenario).partition.dataset


def assert_is_the_sample(rows):
    torch.testing.assert_close(rows.x, torch.from_numpy(X)[:, None] / 255)
    assert rows.y.tolist() == Y.tolist()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def save_images(folder):
    for number, (pixels, label) in enumerate(zip(X, Y, strict=True)):
        Path(folder, "Aa"[label] * (label + 1)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, "Aa"[label] * (label + 1), f"{number:02}.png"))


def test_a_folder_for_each_class():
    save_images("pictures")
    write("pictures/A/notes.txt", "not an image")
    data = dataset_of("pictures", test=0)
    assert_is_the_sample(data.train)
    assert data.classes == ["A", "aa"]


def test_images_of_mixed_sizes_and_colours_with_a_test_folder():
    save_images("pictures/train")
    save_images("pictures/test")
    Image.new("RGBA", (9, 7)).save("pictures/train/A/odd.PNG")
    data = dataset_of("pictures", image_size=6)
    assert (data.train.x.shape, data.test.x.shape) == ((13, 3, 6, 6), (12, 3, 6, 6))
    Path("pictures/train/A/00.png").write_bytes(Path("pictures/train/A/00.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"00\.png: not a readable image"):
        dataset_of("pictures")


def test_idx_files():
    Path("set").mkdir()
    for split in ("train", "t10k"):
        Path(f"set/{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X)))
        Path(f"set/{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y)))
    assert_is_the_sample(dataset_of("set").test)
    assert_is_the_sample(dataset_of("set/train-images-idx3-ubyte.gz", test=0).train)
    Path("set/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X)[:-1]))
    with pytest.raises(InputError, match="255 bytes, but its header promises 256"):
        dataset_of("set")


def hugging_face_images():
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])})
    return datasets.Dataset.from_dict({"image": list(map(Image.fromarray, X)), "label": Y}, features)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, Y),
        lambda: {"x": torch.from_numpy(X), "y": list(Y)},
        lambda: torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y)),
        hugging_face_images,
    ],
    ids=["pair", "dict", "torch", "hugging-face"],
)
def test_objects_and_functions_that_return_them(make):
    assert_is_the_sample(dataset_of(make(), test=0).train)
    assert_is_the_sample(dataset_of(lambda: {"train": make(), "test": make()}).test)


def test_a_hugging_face_table_and_its_folder():
    table = datasets.Dataset.from_pandas(visits()).class_encode_column("outcome")
    datasets.DatasetDict(train=table).save_to_disk("stored")
    hashes = {fedsim.run(by_hospital(source)).model_sha256 for source in (visits(), table, "stored")}
    assert len(hashes) == 1


def test_a_function_in_a_file_is_keyed_and_watched():
    write("make.py", "import numpy as np\ndef rows():\n    return np.random.rand(30, 2), np.arange(30) % 2\n")
    scenario = {"data": "./make.py:rows", "rounds": 1}
    assert fedsim.run(scenario, "out").model_sha256 == fedsim.run("out/scenario.yaml").model_sha256
    write("make.py", Path("make.py").read_text() + "def broken():\n    return 1 / 0\n")
    with pytest.raises(InputError, match=r"the code in .*make\.py has changed"):
        fedsim.run(scenario, "out", resume=True)
    with pytest.raises(InputError, match=r"ZeroDivisionError.*make\.py, line 5"):
        fedsim.run({"data": "./make.py:broken"})


def test_shared_sources_are_read_once():
    visits().to_csv("v.csv", index=False)
    with sources.sharing_sources():
        first = fedsim.run(by_hospital("v.csv"))
        Path("v.csv").write_text("gone")
        assert fedsim.run(by_hospital("v.csv")).model_sha256 == first.model_sha256
    with pytest.raises(InputError):
        fedsim.run(by_hospital("v.csv"))


@pytest.mark.parametrize(
    ("name", "train", "test", "classes"),
    [
        pytest.param(name, *facts, marks=needs_data(name))
        for name, facts in {
            "fashion_mnist": (12_000, 10_000, 10),
            "cifar10": (2000, 500, 10),
            "adult": (32_561, 16_281, 2),
            "sst2": (20_000, 872, 2),
            "ag_news": (6080, 1520, 4),
            "trec": (5452, 500, 6),
        }.items()
    ],
)
def test_named_sets_under_fedsim_data(name, train, test, classes, caplog):
    data = dataset_of(name, text_features=64, validation=0)
    assert (len(data.train), len(data.test), len(data.classes)) == (train, test, classes)
    assert not caplog.messages


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points a named set at a server on loopback that has the given files, and returns the requests that it gets."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *facts):
            requests.append(self.path)

    def publish(name, *contents):
        known, files = getattr(named, name.upper()), []
        for file, content in zip(known.files, contents, strict=True):
            Path(file.name).write_bytes(gzip.compress(content) if file.is_of_content else content)
            checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
            files.append(Published(f"http://127.0.0.1:{server.server_port}/{file.name}", checksum, file.is_of_content))
        monkeypatch.setattr(named, name.upper(), replace(known, files=tuple(files)))
        return requests

    monkeypatch.setattr(named, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.delenv("FEDSIM_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield publish
        server.shutdown()


def tar(mode, members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def test_a_set_is_downloaded_once(publish):
    requests = publish("mnist", idx(X), idx(Y), idx(X), idx(Y))
    for _ in range(2):
        assert_is_the_sample(dataset_of("mnist").test)
    assert len(requests) == 4


def test_a_wrong_or_missing_download_leaves_nothing(publish):
    publish("trec", b"a", b"b")
    Path("TREC_10.label").write_bytes(b"other")
    with pytest.raises(InputError, match="the checksum is wrong"):
        dataset_of("trec")
    Path("TREC_10.label").unlink()
    with pytest.raises(InputError, match=r"404.*set FEDSIM_DATA"):
        dataset_of("trec")
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("name", "prefix", "members"),
    [("cifar10", b"", ["data_batch_1", "data_batch_2", "test_batch"]), ("cifar100", b"\x13", ["train", "test"])],
)
def test_the_cifar_archives(publish, name, prefix, members):
    records = b"".join(prefix + bytes([label]) + b"\xff" * 1024 + b"\0" * 2048 for label in (3, 7))
    publish(name, tar("w:gz", {f"cifar/{member}.bin": records for member in members} | {"cifar/readme.html": b"x"}))
    data = dataset_of(name, normalize=False)
    assert (len(data.train), len(data.test), data.classes) == (2 * len(members) - 2, 2, [3, 7])
    assert data.train.x.mean(dim=(0, 2, 3)).tolist() == [1, 0, 0]


def test_femnist_has_a_client_for_each_writer(publish):
    stored = io.BytesIO()
    with h5py.File(stored, "w") as file:
        for writer, rows in {"f0000_14": slice(5), "f0001_41": slice(5, 12)}.items():
            file[f"examples/{writer}/pixels"], file[f"examples/{writer}/label"] = 1 - X[rows] / 255, Y[rows]
    publish("femnist", tar("w:bz2", {f"fed_emnist_{split}.h5": stored.getvalue() for split in ("train", "test")}))
    partition = federation_of({"data": "femnist"}).partition
    assert (partition.clients, partition.test.sizes.tolist()) == (("f0000_14", "f0001_41"), [5, 7])
    assert_is_the_sample(partition.dataset.train)


def test_the_published_tables(publish):
    person = b"39, State-gov, 77516, Bachelors, 13, Never-married, Adm-clerical, ?, White, Male, 0, 0, 40, Cuba, "
    publish("adult", person + b"<=50K\n" + person + b">50K\n\n", b"|1x3 Cross validator\n" + person + b">50K.\n")
    publish("trec", b"DESC:manner How , \xf0 why ?\nNUM:count How many ?\n", b"NUM:date When ?\n")
    publish("ag_news", b'"1","A, b","c"\n"2","d","e ""f"""\n', b'"2","g","h"\n')
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("SST-2/train.tsv", "sentence\tlabel\nbad \t0\ngood \t1\n")
        archive.writestr("SST-2/dev.tsv", "sentence\tlabel\nfine \t1\n")
    publish("sst2", packed.getvalue())
    for name, classes in {
        "adult": ["<=50K", ">50K"],
        "trec": ["DESC", "NUM"],
        "ag_news": [1, 2],
        "sst2": [0, 1],
    }.items():
        data = dataset_of(name)
        assert (data.classes, data.train.y.tolist(), data.test.y.tolist()) == (classes, [0, 1], [1])
