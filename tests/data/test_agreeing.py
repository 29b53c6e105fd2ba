"""Sites that see only their own rows must prepare them as a simulation of all their files does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim

from agreement import agree, assert_as_simulated, write_sites
from support import visits


@settings(max_examples=3)
@given(st.lists(st.integers(12, 40), min_size=2, max_size=10), st.sampled_from(["outcome", "dose", "smoker"]))
def test_any_number_of_sites_give_the_simulations_rows_bit_for_bit(sizes, label):
    names = write_sites(**{f"s{number}": visits(size, number) for number, size in enumerate(sizes)})
    assert_as_simulated(names, {"label": label, "validation": 0.2}, runtime={"precision": "float64"})


def test_sites_may_lack_labels_and_categories_and_values():
    a, b, c = (visits(60, seed) for seed in range(3))
    a = a[a["outcome"] == "sick"].assign(dose=np.nan)
    b = b[b["smoker"] != "no"].assign(outcome=lambda rows: rows["outcome"].replace("well", "fine"))
    c = c.assign(note="a few words of text").iloc[:, ::-1]
    names = write_sites(a=a.assign(note="other words in here"), b=b.assign(note="and a third one"), c=c)
    data = {"label": "outcome", "labels": {"fine": "well"}, "text": ["note"], "text_features": 16}
    assert_as_simulated(names, data, train={"class_weights": "balanced"})


def test_rows_without_a_label():
    assert_as_simulated(write_sites(a=visits(30), b=visits(20, 1)), {"task": "none", "test": 0})


def test_colour_images_are_normalised_alike():
    for seed, name in enumerate("ab"):
        rng = np.random.default_rng(seed)
        np.savez(f"{name}.npz", x=rng.integers(0, 256, (30, 3, 8, 8), np.uint8), y=rng.integers(seed, 3, 30))
    assert_as_simulated(["a", "b"], {}, "npz")


def test_characters_are_numbered_alike():
    names = write_sites(a=pd.DataFrame({"line": ["to be or not"] * 5}), b=pd.DataFrame({"line": ["quiz vexed"] * 6}))
    assert_as_simulated(names, {"task": "next-character", "text": ["line"], "window": 4})


def test_headers_that_differ_in_case_become_the_commonest():
    names = write_sites(a=visits(30).rename(columns={"age": "AGE"}), b=visits(30, 1), c=visits(30, 2))
    prepared, _ = agree(names, {"label": "outcome"})
    assert {own.dataset.preparation.features[0].name for own in prepared.values()} == {"age"}


def test_dropped_columns_and_texts_stay_at_the_site():
    a, b = (visits(40, seed).assign(note=[f"secret words of row {n}" for n in range(40)]) for seed in range(2))
    _, totals = agree(
        write_sites(a=a.assign(name="Secret"), b=b), {"label": "outcome", "drop": ["name"], "text": ["note"]}
    )
    assert "secret" not in totals.model_dump_json().lower()


CASES = {
    "there is no column 'age', which 2 of the 3 sites have": (lambda rows: rows.drop(columns="age"), {}),
    "only 1 of the 3 sites have its column 'extra'": (lambda rows: rows.assign(extra=1), {}),
    "its task is regression, but that of other sites is classification": (
        lambda rows: rows.assign(outcome=rows["dose"]),
        {},
    ),
    "over 12 different values in column 'smoker'": (
        lambda rows: rows.assign(smoker="p" + rows["row_id"].astype(str)),
        {},
    ),
    "line 2, column 'age': 'x' is not a finite number": (lambda rows: rows.assign(age="x"), {}),
    "List every label in data.classes": (lambda rows: rows.assign(outcome=["odd", *rows["outcome"][1:]]), {}),
}


@pytest.mark.parametrize("message", CASES)
def test_the_site_that_does_not_fit_is_told_why(message):
    change, options = CASES[message]
    names = write_sites(a=visits(40), b=change(visits(40, 1)), c=visits(40, 2))
    with pytest.raises(fedsim.InputError, match=rf"b\.csv.*{message}"):
        agree(names, {"label": "outcome"}, **options)


def test_a_name_that_no_site_has_is_refused():
    names = write_sites(a=visits(30), b=visits(30, 1))
    with pytest.raises(fedsim.InputError, match="has no column 'agee'"):
        agree(names, {"label": "outcome", "drop": ["agee"]})


def test_a_mapped_label_that_no_site_names_gets_a_warning(caplog):
    agree(write_sites(a=visits(30), b=visits(30, 1)), {"label": "outcome", "labels": {"ill": "well"}})
    assert "data.labels names 'ill', which is rare or at no site" in caplog.text


def test_labels_that_are_amounts_only_together_are_not_guessed():
    for name, start in {"a": 100, "b": 120}.items():
        Path(f"{name}.csv").write_text("x,y\n" + "".join(f"{n},{start + n % 15}\n" for n in range(75)))
    with pytest.raises(fedsim.InputError, match="30 labels could be classes or amounts"):
        agree(["a", "b"], {})
