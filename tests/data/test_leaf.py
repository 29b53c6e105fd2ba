"""LEAF's layout gives a client for each user."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim

from support import federation_of, refusal_of

BY_USER = {"data": "leaf", "partition": "site"}


def save(name, users, /, **changes):
    """`users` has each one's x and y."""
    content = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(content | changes, indent=1))


def vectors(value, rows, width=5):
    return np.full((rows, width), value).tolist(), [row % 2 for row in range(rows)]


def test_each_user_is_a_client_with_its_own_test_rows():
    save("leaf/train/all_0.json", {"f_0": vectors(0, 10), "f_1": vectors(1, 8), "idle": vectors(3, 0)})
    save("leaf/train/all_1.json", {"f_2": vectors(2, 6), "f_1": vectors(1, 2)})
    save("leaf/test/all_0.json", {f"f_{number}": vectors(number + 0.5, 3) for number in (2, 0, 1)})
    partition = federation_of(BY_USER).partition
    counts = {name: partition.row_counts(name) for name in partition.clients}
    assert counts == {"f_0": (10, 0, 3), "f_1": (10, 0, 3), "f_2": (6, 0, 3)}
    assert torch.equal(partition.data_of("f_2", 0).test.x, torch.full((3, 5), 2.5))


def test_the_users_of_one_file_split_their_own_rows():
    save("all.json", {"a": vectors(0, 10), "b": vectors(1, 5)})
    partition = federation_of(BY_USER, data="all.json").partition
    assert list(map(partition.row_counts, "ab")) == [(8, 0, 2), (4, 0, 1)]


def test_femnist_vectors_are_images():
    save("leaf/all.json", {"a": ([list(range(784))] * 2, [0, 1]), "b": vectors(1, 2, 784)})
    x = federation_of(BY_USER, **{"data.test": 0}).partition.data_of("a", 0).train.x
    assert (x.shape, x[0, 0, 1, 2]) == ((2, 1, 28, 28), 30)


def test_sent140_gives_the_text_of_each_tweet():
    def tweets(user):
        x = [["17", "Mon Apr 06", "NO_QUERY", user, f"{word} day"] for word in ("good", "bad")]
        return x * 5, [1, 0] * 5

    save("leaf/all.json", {"ann": tweets("ann"), "bo": tweets("bo")})
    scenario = BY_USER | {"data": {"source": "leaf", "text": ["text"], "test": 0}}
    assert federation_of(scenario).partition.data_of("bo", 0).texts("text") == ["good day", "bad day"] * 5


def test_shakespeare_windows_are_joined_into_running_text():
    def windows(text):
        return [text[start : start + 4] for start in range(len(text) - 4)], list(text[4:])

    save("leaf/all.json", {"LEAR": windows("to be or not"), "FOOL": windows("nuncle, nuncle")})
    data = {"source": "leaf", "task": "next-character", "text": ["text"], "test": 0, "window": 12}
    partition = federation_of(BY_USER, data=data, **{"privacy.min_count": 1}).partition
    (targets,) = partition.data_of("LEAR", 0).train.y.tolist()
    assert "".join(partition.preparation.characters[number] for number in targets) == "to be or not"


def test_a_file_is_predicted_in_the_order_of_its_users():
    save("all.json", {"b": vectors(1, 10), "a": vectors(0, 5)})
    finished = fedsim.run({"data": "all.json", "partition": "site", "rounds": 1, "model": "linear"})
    predicted = fedsim.predict(finished, "all.json")["p_1"].to_numpy()
    assert np.isclose(predicted, predicted[0]).tolist() == [True] * 10 + [False] * 5


@pytest.mark.parametrize(
    ("second", "changes", "message"),
    [
        (vectors(1, 2), {"num_samples": [2, 3]}, 'user \'b\': "x" has 2 rows, "y" has 2, and "num_samples" says 3'),
        (vectors(1, 2), {"users": ["a"]}, '"users" does not list each name in "user_data" once'),
        (vectors(1, 2), {"user_data": []}, 'it has no object "user_data"'),
        (vectors(1, 2, width=4), {}, "user 'b': the rows of \"x\" are neither"),
        (([[1], [1, 2]], [0, 1]), {}, "user 'b': the rows of \"x\" are neither"),
        (vectors(np.nan, 2), {}, "user 'b': x[0] holds NaN"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(second, changes, message):
    save("leaf/all.json", {"a": vectors(0, 2), "b": second}, **changes)
    assert message in refusal_of(BY_USER)


def test_json_lines_with_a_column_of_users_are_a_table():
    rows = [{"users": ["a"], "age": row * row, "label": row % 2} for row in range(10)]
    Path("rows.json").write_text("\n".join(map(json.dumps, rows)))
    scenario = {"data": {"source": "rows.json", "drop": ["users"]}, "partition": {"clients": 1}}
    assert federation_of(scenario).partition.dataset.shape == (1,)
