import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedsim.common.floor import Floor
from fedsim.tasks.classification import Classification


def test_it_admits_no_rows_or_enough():
    floor = Floor(5)
    assert [floor.admits(rows, f"{rows} rows") for rows in (0, 1, 4, 5)] == [True, False, False, True]
    assert floor.withheld == ["1 rows", "4 rows"]


def test_a_site_says_once_what_it_withholds(caplog):
    floor = Floor(5, "north")
    floor.admits(1, "its loss"), floor.admits(2, "its loss")
    assert caplog.messages == ["Site north withholds its loss: it rests on under 5 rows."]


@pytest.mark.parametrize(
    ("counts", "rows", "told"),
    [
        ([40, 39, 1], 80, [41, 39, 0]),  # 80 - 40 - 39 would give the 1 back
        ([40, 38], 80, [42, 38]),  # likewise two gaps
        ([40, 34, 3, 3], 80, [40, 34, 0, 0]),
        ([4, 2], 6, [0, 0]),
    ],
)
def test_no_subtraction_gives_a_rare_count_back(counts, rows, told):
    assert Floor(5).told_counts(np.array(counts), rows).tolist() == told


@pytest.mark.parametrize(
    ("values", "indices"),
    [
        ([0] * 20 + [48213], [20]),
        ([1] * 20 + [0] * 4, [20, 21, 22, 23]),
        ([1] * 20 + [0] * 5, []),
        ([7] * 20, []),
        ([*range(20), 48213], [20]),
        ([*range(20), 48213, -50000], [20, 21]),
        ([*range(20), 100], []),  # 90² is under 100 times the others' 670
        ([50, 51, 52, 20, 90], []),
    ],
)
def test_the_values_that_stand_out(values, indices):
    assert sorted(Floor(5).standing_out(np.array(values, float))) == indices


def test_adjacent_bins_merge():
    # The first five rows have mean 1 and variance 0.8, so a width of 2 sqrt(2.4). The last row joins the five before.
    merged = Floor(5).merged_bins(np.array([2, 1, 2, 0, 0, 0, 0, 5, 1.0]))
    assert merged.tolist() == pytest.approx([1.25, 1.25, 1.25, 1.25, 0, 0, 0, 3, 3])


@given(st.lists(st.integers(0, 7), min_size=1, max_size=40), st.integers(1, 9))
def test_merging_keeps_every_row_or_none(histogram, min_count):
    merged, rows = Floor(min_count).merged_bins(np.array(histogram, float)), sum(histogram)
    assert merged.sum() == pytest.approx(rows if rows >= min_count else 0)


def statistics_of(task, scores, labels):
    task.count(torch.as_tensor(scores), torch.as_tensor(labels), statistics := task.no_statistics())
    return statistics


def test_a_rare_class_takes_the_next_smallest_with_it():
    task, labels = Classification(list("abc"), None, None), [0] * 20 + [1] * 8 + [2] * 2
    sent = task.disclosable(statistics_of(task, torch.eye(3)[labels], labels), Floor(5))
    assert sent["counts"].tolist() == [[20, 0, 0]] * 3 and not sent["histograms"][1:].any()
    assert task.metrics_from(sent)["accuracy"] == 1


@pytest.mark.parametrize("gap", [0, 1, 2])
def test_merged_bins_leave_the_auc_unbiased(gap):
    task, rng, errors = Classification([0, 1], 1, None), np.random.default_rng(gap), []
    for _ in range(20):
        labels = np.arange(60) % 2
        scores = rng.normal(size=60) + gap * labels
        sent = [
            task.disclosable(statistics_of(task, np.column_stack([0 * own, own]), y), Floor(5))
            for own, y in zip(np.split(scores, 3), np.split(labels, 3), strict=True)
        ]
        pooled = task.metrics_from({name: sum(own[name] for own in sent) for name in sent[0]})
        errors.append(pooled["auc"] - roc_auc_score(labels, scores))
    assert abs(np.mean(errors)) < 0.01 and np.abs(errors).max() < 0.03
