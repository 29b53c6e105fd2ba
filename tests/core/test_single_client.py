"""What a centralized method builds on: a kept optimiser, rows as written, and figures without a strategy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.data.written import Written
from fedsim.training.optimizers import optimizing

from support import build, by_hospital, clients_csv, federation_of, run, unbinned, visits, write


@pytest.mark.parametrize("train", [{"optimizer": "adamw"}, {"momentum": 0.9}])
def test_one_client_that_keeps_its_optimizer_is_centralized_training_also_after_a_resume(train):
    settings = {"partition": {"clients": 1}, "runtime": {"precision": "float64"}}
    settings["train"] = train | {"batch_size": "full", "keep_optimizer": True, "lr": 0.05}
    run("out", rounds=2, **settings)
    finished, federation = run("out", resume=True, rounds=4, **settings), build(**settings)
    module, rows = federation.client.model.module, federation.partition.dataset.train
    make = torch.optim.AdamW if "optimizer" in train else torch.optim.SGD
    optimizer = make(module.parameters(), 0.05, **{} if "optimizer" in train else train)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(rows.x), rows.y).backward()
        optimizer.step()
    torch.testing.assert_close(finished.weights, dict(module.state_dict()), rtol=0, atol=1e-9)


def test_slots_keep_separate_optimizers_and_a_new_shape_starts_afresh():
    settings, state = build(train={"momentum": 0.5, "keep_optimizer": True}).settings.train, {}

    def step(slot, size=1):
        tensor = torch.zeros(size)
        with optimizing({"w": tensor}, settings, state, 1.0, slot=slot) as optimizer:
            tensor.sum().backward()
            optimizer.step()
        return -tensor[0].item()

    assert [step("a"), step("a"), step("b"), step("a"), step("a", 2)] == [1, 1.5, 1, 1.75, 1]


def test_personalising_leaves_no_trace_in_a_kept_optimizer():
    settings = {"strategy": "finetune", "train": {"momentum": 0.9, "keep_optimizer": True}, "rounds": 2}
    assert len({run(**settings, evaluate={"every": every}).model_sha256 for every in (0, 1)}) == 1


class Counter(fedsim.Client):
    default_model = "none"
    outputs = ("seen",)

    def __init__(self, files: bool = False):
        self.as_written = fedsim.AsWritten(files=(".mps",)) if files else fedsim.AsWritten(columns=("size",))

    def defaults(self):
        return {"rounds": 2, "data.test": 0}

    def check(self, rows):
        for place in np.flatnonzero(rows.cells.numbers("size") < 0) if "size" in rows.cells else ():
            raise rows.cells.fault(place, "size", "is negative. Correct it.")

    def work(self, instruction, state, data):
        state["total"] = state.get("total", 0) + len(data.train)
        return fedsim.Reply({}, len(data.train))

    def measure(self, instruction, state, data):
        return {"total": state["total"]}

    def combine(self, figures):
        return {"total": sum(own["total"] for own in figures.values())}

    def report(self, state):
        return state["total"]

    def exhibits(self, instruction, state, data):
        return [fedsim.Table("Own rows", {"row": data.train.cells.rows})]

    def exhibits_of_all(self, round):
        return [fedsim.Note(f"In all {sum(round.reports.values())}.")]

    def export(self, instruction, state, data, folder):
        (data.own_folder(folder / "seen") / "rows.json").write_text(json.dumps(data.train.cells.rows.tolist()))


def sizes(count: int = 6, run_seed: int = 0):
    return [{"size": run_seed + row} for row in range(count)]


def scenario(source=sizes, clients=1, **data):
    return {"client": Counter, "data": {"source": source} | data, "partition": {"clients": clients}}


def cells(source, **overrides):
    return federation_of(scenario(source), **overrides).partition.data_of("0", 1).train.cells


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_a_client_alone_adds_figures_exhibits_and_files(runtime):
    finished = fedsim.run(scenario(clients=3) | {"runtime": runtime}, "out")
    assert finished.history["total"].tolist() == [6, 12] and finished.metrics["total"] == 12
    assert [row["total"] for row in clients_csv(finished)] == ["4.0"] * 3
    report = str(finished.details["exhibits"])
    assert "In all 12." in report and "Client 2: Own rows" in report
    assert sorted(row for path in Path("out/seen").glob("*/*") for row in json.loads(path.read_text())) == [*range(6)]


RECORDS = [
    {"size": 1.0000001192092896, "text": " blue. ", "id": "007", "set": [{"a": 1}, {"b": 2.5}]},
    {"size": 0.1, "text": "[INST] é", "id": "1.50", "set": None},
]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_cells_come_as_written_from_each_format(suffix):
    table = pd.DataFrame([row | {"set": row["set"] and json.dumps(row["set"])} for row in RECORDS])
    table.to_csv("rows.csv", index=False), table.to_parquet("rows.parquet")
    write("rows.jsonl", "\n".join(map(json.dumps, RECORDS)))
    read = cells(f"rows.{suffix}")
    for found in (read, Written.restored("copy", read.stored(read.columns), Path(), None)):
        assert found.numbers("Size").tolist() == [1.0000001192092896, 0.1]
        assert found.texts("id") == ["007", "1.50"]
        assert found.take([1, 0]).texts("text") == found.values("text")[::-1] == ["[INST] é", " blue. "]
        assert found.values("set") == [[{"a": 1}, {"b": 2.5}], None]


def test_each_side_and_batch_has_its_own_cells():
    data = federation_of(scenario(clients=2, test=0.2, validation=0.25, options={"count": 20})).partition
    sides = [getattr(data.data_of(c, 1), side) for c in "01" for side in ("train", "validation", "test")]
    assert sorted(size for rows in sides for size in rows.cells.numbers("size")) == [*range(20)]
    assert sides[0].take(torch.tensor([2])).cells.numbers("size") == sides[0].cells.numbers("size")[2]


def test_unfit_rows_are_refused_before_the_run():
    with pytest.raises(fedsim.InputError, match=r"rows.csv, line 3, column 'size': '-2' is negative"):
        cells(write("rows.csv", "size,name\n1,a\n-2,b\n"))
    with pytest.raises(fedsim.InputError, match="no column 'size', which the method reads"):
        cells(write("rows.csv", "sise,name\n1,a\n"))


def test_options_reach_a_function_and_lapse_with_it():
    assert cells(sizes, seed=5, **{"data.options.count": 2}).numbers("size").tolist() == [5, 6]
    own = {"data.source": write("rows.csv", "size,name\n1,a\n")}
    assert federation_of(scenario(options={"count": 3}), **own).settings.data.options == {}
    with pytest.raises(fedsim.InputError, match=r"data.options.cuont: .* Did you mean 'count'"):
        federation_of(scenario(options={"cuont": 3}))


def test_files_are_rows_whose_content_is_part_of_the_data():
    for name in ("north/a.mps", "north/b.MPS", "south/c.mps", "south/notes.csv", ".hidden/d.mps"):
        write(f"files/{name}", name)
    files = {"client": {"name": Counter, "files": True}}
    assert cells("files", **files).texts("file") == ["north/a.mps", "north/b.MPS", "south/c.mps"]
    assert [path.read_text() for path in cells("files/*/[ac].mps", **files).paths()] == ["north/a.mps", "south/c.mps"]
    assert len(cells("files/north/a.mps", **files)) == 1
    by_site = scenario("files") | files | {"partition": {"name": "site", "column": "folder"}}
    assert list(fedsim.run(by_site, "out").clients["train_rows"]) == [2, 1]
    write("files/south/c.mps", "changed")
    with pytest.raises(fedsim.InputError, match=r"the data in .*files has changed"):
        fedsim.run(by_site | {"rounds": 3}, "out", resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paper", "overrides"),
    [
        ("float-networks", ["data.options.points=8"]),
        ("inverse-optimization", ["data.options.rows=8"]),
        ("shampoo", ["rounds=2", "train.optimizer={name: shampoo, side: left}", "train.keep_optimizer=true"]),
    ],
)
def test_real_sites_give_what_a_simulation_does(paper, overrides):
    settings = [*overrides, "partition.clients=2", "runtime.vectorize=false", "privacy.min_count=1"]
    simulated = fedsim.run(f"papers/{paper}", overrides=settings)
    deployed = fedsim.run(f"papers/{paper}", overrides=[*settings, "runtime.name=deployment"])
    assert deployed.model_sha256 == simulated.model_sha256
    assert unbinned(deployed.metrics) == pytest.approx(unbinned(simulated.metrics))


class SeesEveryRow(fedsim.Client):
    default_model = "none"
    as_written = fedsim.AsWritten()
    shares_rows = True

    def work(self, instruction, state, data):
        return fedsim.Reply({}, len(data.train))


def written_rows(source, **more):
    return federation_of(
        {"data": {"source": source, "test": 0}, "client": SeesEveryRow, "partition": {"clients": 1}}, **more
    )


def test_clients_that_share_rows_each_have_every_side_whole_and_cannot_be_deployed():
    changes = {"data.test": 0.2, "data.validation": 0.25, "partition.clients": 3}
    pd.DataFrame({"n": range(20)}).to_csv("rows.csv", index=False)
    partition = written_rows("rows.csv", **changes).partition
    for client in partition.clients:
        data = partition.data_of(client, 1)
        assert partition.row_counts(client) == (12, 4, 4)
        for own, whole in zip((data.train, data.validation, data.test), partition.dataset.splits, strict=True):
            assert own.cells.texts("n") == whole.cells.texts("n")
    with pytest.raises(fedsim.InputError, match="same rows in one order, which only a simulation does"):
        written_rows("rows.csv", runtime="deployment")


@pytest.mark.parametrize("source", ["m.npz", "arrays", "m.parquet", "m.csv", "m.jsonl"])
def test_a_column_of_vectors_reads_alike_from_every_format_and_counts_in_the_fingerprint(source):
    def read(matrix):
        Path("arrays").mkdir(exist_ok=True)
        np.savez("m.npz", v=matrix.astype(">f4"), name=["a", "b"])
        np.save("arrays/v.npy", np.asfortranarray(matrix))
        table = pd.DataFrame({"v": matrix.tolist(), "name": ["a", "b"]})
        table.to_parquet("m.parquet"), table.to_csv("m.csv"), table.to_json("m.jsonl", orient="records", lines=True)
        return written_rows(source).partition.dataset

    first, second = read(np.array([[1, 2.5, -3], [4, 5, 6]])), read(np.array([[1, 2.5, -3], [4, 5, 7]]))
    assert first.train.cells.take([1, 0]).vectors("V").tolist() == [[4, 5, 6], [1, 2.5, -3]]
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"v": np.ones((3, 2)), "w": np.ones((2, 2))}, "m.npz: w has 2 rows, but v has 3"),
        ({"v": np.ones((3, 2, 2))}, r"v holds float64 values in the shape \(3, 2, 2\)"),
        ({"v": np.array([[1, 2], [3, np.nan]])}, "m.npz, index 1, column 'v': .* is not a list of finite numbers"),
        ({"v": ["[1, 2]", "[1]"]}, "index 1, column 'v': '.1.' has 1 numbers, and another row 2"),
        ({"v": ["[1, 2]", "[1 2]"]}, "index 1, column 'v': '.1 2.' is not a list of finite numbers"),
        ({"v": np.array([{}, {}])}, "holds Python objects"),
    ],
)
def test_unfit_vectors_are_refused_with_their_place(arrays, message):
    np.savez("m.npz", **arrays)
    with pytest.raises(fedsim.InputError, match=message):
        written_rows("m.npz").partition.dataset.train.cells.vectors("v")


def test_a_label_skew_follows_the_classes_of_arrays_that_nothing_predicts():
    np.savez("a.npz", x=np.zeros((12, 2)), y=np.arange(12) % 3)
    partition = written_rows("a.npz", partition={"name": "shards", "clients": 3, "per_client": 1}).partition
    labels = np.array(partition.dataset.train.cells.texts("y"))
    assert sorted("".join(labels[partition.train.owners == client]) for client in range(3)) == ["0000", "1111", "2222"]


def test_a_methods_own_number_of_clients_lapses_under_a_partition_by_site():
    class Alone(fedsim.Client):
        def defaults(self):
            return {"partition.clients": 1}

    visits().to_csv("visits.csv", index=False)
    scenario = by_hospital("visits.csv") | {"client": Alone}
    assert len(federation_of(scenario).partition.clients) == 4
    assert len(federation_of(scenario | {"partition": "iid"}).partition.clients) == 1
