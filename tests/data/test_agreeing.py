"""Sites that see only their own rows must prepare them as a simulation of all their files does."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.data.agreeing import SitePool, Summaries, Unsettled
from fedsim.data.loading import OneSite, load_partition
from fedsim.scenario import schema
from fedsim.scenario.document import read_document

from support import visits


def load(source, data, one=None, **more):
    document = read_document({"data": {"source": source} | data, "partition": "site"} | more)
    return load_partition(schema.validate(document.values), document, one=one).partition


def agree(names, data, suffix="csv", min_count=1, **more):
    """Each site's partition, and all that the sites revealed."""
    totals = Summaries()
    for _ in range(20):
        pools = {name: SitePool(f"{name}.{suffix}", totals, min_count) for name in names}
        prepared = {}
        for name, pool in pools.items():
            with suppress(Unsettled):
                prepared[name] = load(f"{name}.{suffix}", data, OneSite(name, names, pool, list), **more)
        if prepared:
            assert len(prepared) == len(names)
            return prepared, totals
        totals = totals.plus([Summaries.model_validate_json(pool.shares.model_dump_json()) for pool in pools.values()])
    raise AssertionError("no agreement")


def assert_as_simulated(names, data, suffix="csv", **more):
    whole = load([f"{name}.{suffix}" for name in names], data, **more)
    for name, own in agree(names, data, suffix, **more)[0].items():
        assert own.dataset.preparation == whole.dataset.preparation
        for side in ("train", "validation", "test"):
            ours, theirs = (getattr(partition.data_of(name, 0), side) for partition in (own, whole))
            torch.testing.assert_close((ours.x, ours.y), (theirs.x, theirs.y), rtol=0, atol=0, equal_nan=True)


def write(**tables):
    for name, table in tables.items():
        table.drop(columns=["row_id", "hospital"], errors="ignore").to_csv(f"{name}.csv", index=False)
    return list(tables)


@settings(max_examples=3)
@given(st.lists(st.integers(12, 40), min_size=2, max_size=10), st.sampled_from(["outcome", "dose", "smoker"]))
def test_any_number_of_sites_give_the_simulations_rows_bit_for_bit(sizes, label):
    names = write(**{f"s{number}": visits(size, number) for number, size in enumerate(sizes)})
    assert_as_simulated(names, {"label": label, "validation": 0.2}, runtime={"precision": "float64"})


def test_sites_may_lack_labels_and_categories_and_values():
    a, b, c = (visits(60, seed) for seed in range(3))
    a = a[a["outcome"] == "sick"].assign(dose=np.nan)
    b = b[b["smoker"] != "no"].assign(outcome=lambda rows: rows["outcome"].replace("well", "fine"))
    c = c.assign(note="a few words of text").iloc[:, ::-1]
    names = write(a=a.assign(note="other words in here"), b=b.assign(note="and a third one"), c=c)
    data = {"label": "outcome", "labels": {"fine": "well"}, "text": ["note"], "text_features": 16}
    assert_as_simulated(names, data, train={"class_weights": "balanced"})


def test_rows_without_a_label():
    assert_as_simulated(write(a=visits(30), b=visits(20, 1)), {"task": "none", "test": 0})


def test_colour_images_are_normalised_alike():
    for seed, name in enumerate("ab"):
        rng = np.random.default_rng(seed)
        np.savez(f"{name}.npz", x=rng.integers(0, 256, (20, 3, 8, 8), np.uint8), y=rng.integers(seed, 3, 20))
    assert_as_simulated(["a", "b"], {}, "npz")


def test_characters_are_numbered_alike():
    names = write(a=pd.DataFrame({"line": ["to be or not"] * 5}), b=pd.DataFrame({"line": ["quiz vexed"] * 6}))
    assert_as_simulated(names, {"task": "next-character", "text": ["line"], "window": 4})


def test_headers_that_differ_in_case_become_the_commonest():
    names = write(a=visits(30).rename(columns={"age": "AGE"}), b=visits(30, 1), c=visits(30, 2))
    prepared, _ = agree(names, {"label": "outcome"})
    assert {own.dataset.preparation.features[0].name for own in prepared.values()} == {"age"}


def test_a_rare_category_is_never_named():
    a = visits(60)
    a.loc[:2, "smoker"] = "a rare pipe"
    prepared, totals = agree(write(a=a, b=visits(60, 1)), {"label": "outcome"}, min_count=4)
    assert "pipe" not in totals.model_dump_json()
    smoker = prepared["a"].dataset.preparation.features[-1]
    assert (smoker.categories, smoker.marks_missing) == (["früher", "no", "yes"], False)


def test_dropped_columns_and_texts_stay_at_the_site():
    a, b = (visits(40, seed).assign(note=[f"secret words of row {n}" for n in range(40)]) for seed in range(2))
    _, totals = agree(write(a=a.assign(name="Secret"), b=b), {"label": "outcome", "drop": ["name"]})
    assert "secret" not in totals.model_dump_json().lower()


CASES = {
    "there is no column 'age', which 2 of the 3 sites have": (lambda rows: rows.drop(columns="age"), {}),
    "only 1 of the 3 sites have its column 'extra'": (lambda rows: rows.assign(extra=1), {}),
    "its task is regression, but that of other sites is classification": (
        lambda rows: rows.assign(outcome=rows["dose"]),
        {},
    ),
    "value of their own in column 'smoker'": (lambda rows: rows.assign(smoker="p" + rows["row_id"].astype(str)), {}),
    "line 2, column 'age': 'x' is not a finite number": (lambda rows: rows.assign(age="x"), {}),
    "only 1 of its rows have the label 'odd'": (
        lambda rows: rows.assign(outcome=["odd", *rows["outcome"][1:]]),
        {"min_count": 2},
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_site_that_does_not_fit_is_told_why(message):
    change, options = CASES[message]
    names = write(a=visits(40), b=change(visits(40, 1)), c=visits(40, 2))
    with pytest.raises(fedsim.InputError, match=rf"b\.csv.*{message}"):
        agree(names, {"label": "outcome"}, **options)


def test_a_name_that_no_site_has_is_refused():
    refuse = partial(pytest.raises, fedsim.InputError)
    names = write(a=visits(30), b=visits(30, 1))
    with refuse(match="has no column 'agee'"):
        agree(names, {"label": "outcome", "drop": ["agee"]})
    with refuse(match="there is no label 'ill'"):
        agree(names, {"label": "outcome", "labels": {"ill": "well"}})


def test_labels_that_are_amounts_only_together_are_not_guessed():
    for name, start in {"a": 100, "b": 120}.items():
        Path(f"{name}.csv").write_text("x,y\n" + "".join(f"{n},{start + n % 15}\n" for n in range(60)))
    with pytest.raises(fedsim.InputError, match="30 labels could be classes or amounts"):
        agree(["a", "b"], {})
