"""The lines that a stop suggests, and a site whose rows are not in the totals."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mapped import assert_same_rows, checkups, in_other_units, suggested, write_checkups

from fedsim import InputError
from fedsim.common.floor import Floor
from fedsim.data.federated_statistics import FederatedStatistics, Summaries
from fedsim.data.loader import OneSite
from fedsim.data.mapping_advice import for_names, for_sizes, for_values, worded
from fedsim.data.site_mapping import Column, SiteMapping
from fedsim.data.summaries import Disagreement

from agreement import agree, load

DATA = {"label": "outcome"}


def changed(**columns):
    return lambda table: table.assign(**columns)


def stop(source, **data):
    with pytest.raises(InputError) as caught:
        load(source, DATA | data)
    return str(caught.value)


CASES = {
    "mmol/L": (changed(glucose=lambda own: own["glucose"] / 18), {"columns": {"glucose": {"scale": 18}}}),
    "months": (changed(age=lambda own: own["age"] * 12), {"columns": {"age": {"scale": "1/12"}}}),
    "thousands": (changed(age=lambda own: own["age"] * 1000), {"columns": {"age": {"scale": 0.001}}}),
    "Fahrenheit": (
        changed(temperature=lambda own: own["temperature"] * 1.8 + 32),
        {"columns": {"temperature": {"scale": "5/9", "offset": "-160/9"}}},
    ),
    "initials": (
        changed(sex=lambda own: own["sex"].str[0].str.upper()),
        {"values": {"sex": {"F": "female", "M": "male"}}},
    ),
    "the label's initials": (
        changed(outcome=lambda own: own["outcome"].str[0]),
        {"values": {"outcome": {"s": "sick", "w": "well"}}},
    ),
    "names": (
        lambda own: own.rename(columns={"glucose": "GLU", "age": "age_years", "outcome": "STATUS"}),
        {"columns": {"glucose": {"from": "GLU"}, "age": {"from": "age_years"}, "outcome": {"from": "STATUS"}}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_pasting_the_suggested_lines_gives_the_clean_rows(case):
    change, expected = CASES[case]
    lines = suggested(stop(source := write_checkups(change=change)))
    assert lines == {"mappings": {"b": expected}}
    assert_same_rows(load(source, DATA | lines), load(write_checkups("clean", odd=""), DATA))


def test_later_lines_keep_what_the_mapping_already_does():
    source, first = write_checkups(), {"columns": {"glucose": {"from": "GLU", "scale": 1000}, "outcome": "STATUS"}}
    first["values"] = {"sex": {"M": "mal", "F": "fem"}}
    error = stop(source, mappings={"b": first})
    lines = suggested(error)["mappings"]["b"]
    assert "in place of any for the same columns" in error
    assert lines["columns"]["glucose"] == {"from": "GLU", "scale": 18}
    assert lines["values"]["sex"] == {"M": "male", "F": "female"}


def test_the_odd_site_is_asked_to_rename_even_if_it_is_the_first():
    source = write_checkups(change=lambda own: own.rename(columns={"glucose": "GLU"}), odd="a")
    assert suggested(stop(source)) == {"mappings": {"a": {"columns": {"glucose": {"from": "GLU"}}}}}


def test_of_two_equal_camps_only_one_is_asked_to_change():
    assert list(suggested(stop(write_checkups(change=CASES["mmol/L"][0], odd="bd", sites="abcd")))["mappings"]) == [
        "b",
        "d",
    ]


def test_a_misspelt_label_is_not_blamed_on_a_site():
    assert "mapping" not in stop(write_checkups(odd=""), label="outcom").rpartition(".csv")[2]


def test_units_in_the_cells_give_the_exact_factor():
    write_checkups(change=changed(age=lambda own: own["age"].astype(str) + " years"), odd="abc")
    source = write_checkups(change=changed(age=lambda own: (own["age"] * 12).astype(str) + " months"), sites="b")
    assert suggested(stop(source)) == {"mappings": {"b": {"columns": {"age": {"scale": "1/12"}}}}}


def test_an_event_of_one_and_two_gets_its_pairs():
    write_checkups(change=changed(outcome=[0, 1] * 40), odd="abc")
    error = stop(write_checkups(change=changed(outcome=[1, 2] * 40), sites="b"), time="age")
    assert suggested(error) == {"mappings": {"b": {"values": {"outcome": {1: 0, 2: 1}}}}}
    assert "if the site's is the reverse, write {1: 1, 2: 0}" in error


def test_a_column_of_zeros_is_made_missing():
    lines = suggested(stop(source := write_checkups(change=changed(glucose=0)), missing={"glucose": []}))
    assert lines == {"mappings": {"b": {"values": {"glucose": {0: None}}}}}
    assert load(source, DATA | lines).preparation.features[1].marks_missing


@pytest.mark.parametrize("own", [["1", "2"], ["mies", "nainen"]], ids=" ".join)
def test_pairs_that_cannot_be_known_are_not_guessed(own):
    advice = for_values("x", {value: value for value in own}, {"no": "no", "yes": "yes"})
    assert not advice.values and "the data cannot show which of" in advice.remark


def test_the_only_spare_id_and_the_only_other_spare_column_are_paired():
    advice = for_names(["patient_id", "outcome"], ["Befund", "Fall-Nr"])
    assert {own.column: own.source for own in advice} == {"patient_id": "Fall-Nr", "outcome": "Befund"}


def test_names_that_cannot_be_paired_are_not_guessed():
    (advice,) = for_names(["sex", "weight"], ["V1", "V2"])
    assert advice.source is None and "which of its columns 'V1', 'V2' may be 'sex', 'weight'" in advice.remark


def scale_for(column, own, usual):
    advice = for_sizes(column, (own, own / 5), (usual, usual / 5), 0.2, True)
    lines = suggested(worded([(SiteMapping("b"), advice)]))
    return Column(**lines["mappings"]["b"]["columns"][column]).scale


@pytest.mark.parametrize(
    ("column", "own", "usual", "scale"),
    [
        ("weight", 172, 75, 0.45359237),
        ("height", 67, 160, 2.54),
        ("creatinine", 1, 95, 88.4),
        ("creatinine", 95, 1, 1 / 88.4),
        ("x", 2, 9, 4.5),
    ],
)
def test_the_name_chooses_among_factors_and_the_estimate_is_the_last_resort(column, own, usual, scale):
    assert scale_for(column, own, usual) == pytest.approx(scale)


@settings(max_examples=50, derandomize=True)
@given(st.floats(2, 1e6), st.booleans())
def test_a_suggested_scale_lies_within_the_error_of_the_estimate(factor, is_inverse):
    factor = 1 / factor if is_inverse else factor
    assert 0.81 < scale_for("x", 1000, 1000 * factor) / factor < 1.23


def outside(table, sites="ac", **data):
    """The rows of a site that has only the others' finished totals, and what it would send."""
    write_checkups(".", odd="", sites=sites)
    table.to_csv("b.csv", index=False)
    pool = FederatedStatistics("b.csv", agree(list(sites), DATA)[1], Floor(5))
    return load("b.csv", DATA | data, OneSite("b", [*sites, "b"], pool, list, is_outside=True)), pool.shares


@pytest.mark.parametrize("case", ["mmol/L", "initials", "the label's initials"])
def test_an_outside_site_stops_with_the_same_lines(case):
    change, expected = CASES[case]
    with pytest.raises(Disagreement, match=r"Add these lines to mapping\.yaml") as caught:
        outside(change(checkups("b")))
    assert suggested(caught.value) == expected


def test_an_outside_site_stops_beside_a_single_other():
    with pytest.raises(Disagreement, match="At this site, 'glucose' has mean"):
        outside(CASES["mmol/L"][0](checkups("b")), sites="a")


def test_an_outside_site_with_other_names_gets_the_lines():
    with pytest.raises(InputError, match="there is no column 'glucose', which 2 of the 2 sites have") as caught:
        outside(checkups("b").rename(columns={"glucose": "GLU"}))
    assert suggested(caught.value) == {"columns": {"glucose": {"from": "GLU"}}}


def test_an_outside_site_of_another_population_goes_on_and_sends_nothing():
    older = checkups("b").assign(
        age=lambda own: own["age"] // 4 + 70, glucose=lambda own: own["glucose"] + 60, sex="male"
    )
    assert outside(older)[1] == Summaries()


def test_an_outside_site_may_accept_a_difference():
    assert outside(CASES["mmol/L"][0](checkups("b")), sites_differ="glucose")[1] == Summaries()


def test_a_simulated_test_site_stops_too():
    source = write_checkups(
        change=lambda own: in_other_units(own).rename(columns={"GLU": "glucose", "STATUS": "outcome"})
    )
    lines = suggested(stop(source, test_site="b"))
    data = DATA | {"test_site": "b"}
    assert_same_rows(load(source, data | lines), load(write_checkups("clean", odd=""), data))


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 6), st.sampled_from([15, 40, 200]))
def test_a_test_site_of_the_same_population_never_stops(seed, sites, rows):
    source = {f"s{number}": checkups(f"{seed} {number}", rows) for number in range(sites)}
    assert len(load(source, DATA | {"test_site": "s0"}).clients) == sites - 1
