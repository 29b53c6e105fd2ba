"""The exported file in onnxruntime, against `fedsim.predict` on the same raw file."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnx import helper

import fedsim
from fedsim.data import cells
from fedsim.data.dates import read_dates
from fedsim.data.notation import Notation
from fedsim.data.sheet import Sheet
from fedsim.data.spelling import value_key
from fedsim.engine.export import dates
from fedsim.engine.export.graph import OPSET, Graph
from fedsim.engine.export.spellings import spellings_of

from reader import SHORT, follow
from support import by_hospital, needs_data, run_of, visits, write

slow = pytest.mark.slow


def outputs_of(feed):
    session = onnxruntime.InferenceSession("model.onnx")
    if isinstance(feed, pd.DataFrame):
        types = {"tensor(double)": float, "tensor(string)": object}
        feed = {each.name: feed[each.name].to_numpy(types[each.type]) for each in session.get_inputs()}
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))


def assert_same(finished, rows, feed=None, **options):
    """It gives the description."""
    description = fedsim.export(finished, "model.onnx", **options)
    found, expected = outputs_of(feed or pd.read_csv(rows)), fedsim.predict(finished, rows, **options)
    assert [*found] == [name for name in expected if name not in ("flag", "row_id", "pid")]
    for name, values in found.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, np.array(expected[name].tolist()), rtol=1e-5, atol=1e-5)
        else:
            assert values.tolist() == expected[name].tolist()
    return description


def messy(rows, seed):
    rng = np.random.default_rng(seed)
    table = visits(rows, seed).assign(ward=rng.choice([1, 2, 10], rows), street=rng.choice(["Straße", "Am See"], rows))
    table.loc[::11, "age"], table.loc[::13, "ward"], table.loc[::7, "smoker"] = -999, None, "refused"
    return table.assign(seen=pd.to_datetime(table["seen"]).dt.strftime("%d/%m/%Y"), constant=3.0)


def new_rows():
    table = messy(60, seed=1)
    table["smoker"] = np.resize([" YES ", "No.", "FRÜHER", "?", "pipe", None, "Refused", "fru\u0308her"], 60)
    table["street"] = np.resize(["STRASSE", "am  see", "Straße", "Weg"], 60)
    table.loc[:4, "dose"], table.loc[5:7, "ward"] = [1e9, -1e9, -9999, 0, np.nan], [3, 1.5, -1]
    table.loc[:3, "seen"], table.loc[3, "constant"] = ["2022-02-28 13:45", "1 Mar 2021", None, "n/a"], 8
    table.to_csv("new.csv", index=False)
    return "new.csv"


def on_messy_rows(**data):
    messy(240, seed=0).to_csv("rows.csv", index=False)
    stated = {"categorical": ["ward"], "missing": {"smoker": ["refused"], "dose": [0]}}
    return by_hospital("rows.csv", **stated | data) | {"model": "mlp"}


def test_a_messy_file_gives_what_predict_gives():
    description = assert_same(run_of(on_messy_rows()), new_rows())
    assert "a date such as 2024-01-31 or 31/01/2024" in description
    assert str(Path(fedsim.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    with pytest.raises(Exception, match="column 'seen' has a text that is no date"):
        outputs_of(pd.read_csv("new.csv").assign(seen="30/02/2021"))


@slow
@pytest.mark.parametrize(
    ("data", "more"),
    [
        ({}, {"partition": {"name": "iid", "clients": 3}, "data.drop": ["row_id", "hospital"]}),
        ({"label": "ward"}, {"runtime.precision": "float64", "model.norm": "batch"}),
        ({"label": "dose"}, {}),
        ({"label": ["dose", "age"], "task": "regression"}, {}),
        ({"time": "dose"}, {"data.positive": "sick"}),
        ({"time": "dose", "intervals": 3}, {"data.positive": "sick"}),
        ({"time": "dose", "intervals": [1000, 1200.5]}, {"data.positive": "sick", "runtime.precision": "float64"}),
    ],
    ids=["no floor", "float64", "regression", "several targets", "cox", "intervals", "intervals in float64"],
)
def test_each_task(data, more):
    assert_same(run_of(on_messy_rows(**data), **more), new_rows())


@slow
@pytest.mark.parametrize(
    ("strategy", "data"),
    [
        ("glm", {}),
        ("glm", {"label": "dose"}),
        ("cox", {"time": "dose", "positive": "sick"}),
        ("boosted-trees", {}),
        ("boosted-trees", {"label": "ward"}),
        ("boosted-trees", {"label": "dose"}),
        ("boosted-trees", {"time": "dose", "positive": "sick"}),
    ],
)
def test_models_of_the_columns_as_written(strategy, data):
    scenario = on_messy_rows(drop=["row_id", "constant"], **data) | {"strategy": strategy, "model": None}
    assert_same(run_of(scenario, rounds=5 if strategy == "boosted-trees" else None), new_rows())


@slow
def test_a_threshold():
    assert_same(finished := run_of(on_messy_rows()), new_rows(), threshold="sensitivity=1")
    at_threshold, usual = outputs_of(pd.read_csv("new.csv"))["prediction"], fedsim.predict(finished, "new.csv")
    assert (at_threshold != usual["prediction"]).any()


@slow
def test_several_labels():
    table = visits(200).drop(columns="row_id")
    table.assign(old=table["age"] > 45, high=table["dose"] > 1100).to_csv("rows.csv", index=False)
    assert_same(run_of(by_hospital("rows.csv", label=["old", "high"], drop=[]), rounds=10), "rows.csv")
    assert {"", "old; high"} < set(outputs_of(pd.read_csv("rows.csv"))["prediction"])


@slow
@pytest.mark.parametrize("strategy", ["local", "fedper", "heterofl"])
def test_a_clients_own_model(strategy):
    assert_same(run_of(on_messy_rows(), strategy=strategy), new_rows(), client="South")


@slow
@needs_data("adult")
def test_adult():
    folder = Path(os.environ["FEDSIM_DATA"], "adult")
    scenario = {"data": {"source": str(folder / "train.csv.gz"), "label": "income"}, "rounds": 1}
    assert_same(run_of(scenario), str(folder / "test.csv.gz"))


@slow
@pytest.mark.parametrize(
    ("x", "model"),
    [
        (np.random.default_rng(0).integers(0, 256, (40, 3, 8, 8), np.uint8), "cnn"),
        (np.random.default_rng(0).normal(50, 9, (40, 6)).astype(np.float32), "mlp"),
    ],
    ids=["images", "vectors"],
)
def test_arrays(x, model):
    np.savez("rows.npz", x=x, y=np.arange(40) % 3)
    finished = run_of({"data": {"source": "rows.npz", "normalize": True}, "model": model, "rounds": 2})
    assert_same(finished, "rows.npz", {"x": x})


OWN = """
import fedsim, torch

class Doubled(fedsim.Model):
    def init(self):
        return {"w": torch.full((self.preparation.shape[0],), 0.1)}

    def apply(self, weights, x):
        return x.reshape(len(x), -1) @ weights["w"]

    def predictions(self, outputs):
        return {"age": (2 * outputs).numpy()}

class Branching(Doubled):
    def apply(self, weights, x):
        return x @ weights["w"] if x.sum() > 0 else x @ weights["w"].neg()

class Shifted(Doubled):
    def apply(self, weights, x):
        return x @ weights["w"] + torch.compiler.is_exporting()

class Own(fedsim.Task):
    def loss(self, model, batch):
        return (model(batch.x)[:, 0] - batch.y / 1000).square()

    def predict(self, model, batch):
        return {"grams": model(batch.x)[:, 0]}
"""


@slow
def test_your_own_model_and_task():
    write("own.py", OWN)
    finished = run_of(on_messy_rows(label="dose") | {"model": "./own.py:Doubled"})
    assert "age, whose name an input has" in fedsim.export(finished, "model.onnx")
    expected = fedsim.predict(finished, new_rows())["age"]
    np.testing.assert_allclose(outputs_of(pd.read_csv("new.csv"))["age_"], expected, atol=1e-5)
    assert_same(run_of(on_messy_rows(label="dose", task="./own.py:Own"), **{"train.lr": 0.01}), "new.csv")


@slow
@pytest.mark.parametrize(
    ("model", "message"), [("Branching", "tracing the model failed"), ("Shifted", "differs from the model's by 2")]
)
def test_a_graph_that_would_differ_leaves_the_file_as_it_was(model, message):
    write("own.py", OWN), write("model.onnx", "earlier")
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.export(run_of(on_messy_rows(label="dose") | {"model": f"./own.py:{model}"}), "model.onnx")
    assert Path("model.onnx").read_text() == "earlier"


@slow
def test_a_unit_and_a_category_that_pandas_changes_are_named(caplog):
    table = visits(200).assign(smoker=np.resize(["None", "pipe", "cigars"], 200))
    table.assign(age=table["age"].astype(str) + "%").to_csv("rows.csv", index=False)
    feed = {name: table[name].to_numpy(object) for name in ("seen", "smoker")}
    feed |= {"age": table["age"].to_numpy() / 100, "dose": table["dose"].to_numpy()}
    assert "give 1 % as 0.01" in assert_same(run_of(by_hospital("rows.csv")), "rows.csv", feed)
    assert "Column 'smoker' has the category 'none', which pandas.read_csv changes" in caplog.text


def test_refusals(monkeypatch):
    finished = run_of(by_hospital(visits(), text=["smoker"]), rounds=1)
    with pytest.raises(fedsim.InputError, match="ONNX cannot hash the words of column 'smoker'"):
        fedsim.export(finished, "model.onnx")
    with pytest.raises(fedsim.InputError, match=r"must end in \.onnx"):
        fedsim.export(finished, "rows.csv")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(fedsim.InputError, match=r"export: this needs .*onnx"):
        fedsim.export(finished, "model.onnx")


@pytest.mark.parametrize(("keeps_case", "keeps_zeros"), [(False, False), (True, True)])
def test_the_spellings_of_a_category_are_the_texts_that_fold_to_it(keeps_case, keeps_zeros):
    rng = np.random.default_rng(0)
    alphabets = [
        [*"sSßẞtﬆ .", "\u00a0"],
        [*"000115.,-+ "],
        [*"uUüÜiIİ\u0131Ⅱ(*\\", "u\u0308", "\uff55"],
        [*"ΣσςガカД한", "ｶﾞ"],
    ]
    texts = sorted({"".join(rng.choice(own, rng.integers(6))) for own in alphabets for _ in range(500)})
    keys = np.array([value_key(text, keeps_case, keeps_zeros) for text in texts])
    for key in rng.choice(keys, 250).tolist():
        pattern = f"^(?:{spellings_of(key, keeps_case, keeps_zeros)})$"
        assert np.array(texts)[cells.matching(cells.as_texts(texts), pattern) != (keys == key)].tolist() == [], key


@pytest.mark.parametrize("order", ["day-first", "month-first", "year-first"])
def test_dates_are_read_as_fedsim_reads_them(order):
    moments = pd.to_datetime(np.random.default_rng(0).integers(-2e9, 4e9, 12), unit="s")
    short = {"day-first": "%d.%m.%y", "month-first": "%m/%d/%y", "year-first": "%y-%m-%d"}[order]
    forms = [short, "%F", "%FT%T.5Z", "%Y/%-m/%-d %-I:%M %p", "%a, %d %B %Y %T -0530", "%b %d, %Y", "%Y%m%d", "%Y-%m"]
    texts = [text for form in (*forms, "%B %Y", "%H:%M", "%F %H:%M+02") for text in moments.strftime(form)]
    texts += ["2000-02-29", "1900-02-29", "2021-13-01", "2021-04-31", "2021-01-01 25:00", "3 März 2020", "1 jui 2020"]
    notation, graph = Notation(dates=order, first_year=1940), Graph()
    results = dates.read_dates(graph, graph.input("texts", object, ""), notation)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    whole = helper.make_graph(graph.nodes, "dates", graph.inputs, outputs, graph.constants)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    days, is_date = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {"texts": np.array(texts, object)}
    )
    sheet = Sheet("dates", "", len(texts), {"day": cells.as_texts(texts)}, {"day": "day"})
    np.testing.assert_array_equal(np.where(is_date, days, np.nan), read_dates(sheet, "day", notation, None).values)


@slow
def test_the_manuals_page():
    visits(160).drop(columns="row_id").to_csv("patients.csv", index=False)
    names = follow("export", *SHORT).names
    assert names["p_sick"] == pytest.approx(fedsim.predict("runs/study", "patients.csv")["p_sick"], abs=1e-5)
