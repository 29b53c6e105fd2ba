import json
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim.store import checkpoint as checkpoint_module
from fedsim.store.checkpoint import EMPTY, Checkpoint, ClientStates
from fedsim.store.codec import Snapshot
from fedsim.store.migration import migrate_server_state

from support import clients_csv, run


def stored(value):
    return Snapshot.unpack(Snapshot.of(value).pack()).restore()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner)))
def test_any_nest_of_plain_values_comes_back(value):
    assert repr(stored(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(6).view(2, 3).T,
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.zeros(0, 2),
        np.arange(3, dtype=np.float32)[::-1],
        np.int16(4),
        {3},
        deque([1], maxlen=2),
        Counter("aab"),
        OrderedDict(b=1, a=2),
        defaultdict(list, {(1, 2): [3]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_come_back(value):
    assert repr(stored(value)) == repr(value)


def test_flowers_records_come_back():
    assert stored(ArrayRecord([np.arange(3)])).to_numpy_ndarrays()[0].tolist() == [0, 1, 2]


def test_a_snapshot_shares_no_memory():
    value = torch.zeros(2)
    snapshot = Snapshot.of([value, value])
    value += 1
    snapshot.restore()[0].add_(1)
    assert [part.tolist() for part in Snapshot.unpack(snapshot.pack()).restore()] == [[0, 0], [0, 0]]


def test_objects_are_refused_and_never_pickled():
    with pytest.raises(TypeError, match="a Linear cannot be stored"):
        Snapshot.of({"layer": torch.nn.Linear(1, 1)})


@pytest.fixture
def checkpoint():
    with closing(Checkpoint(Path("state.sqlite"))) as opened:
        opened.create()
        opened.commit()
        yield opened


def test_a_large_value_is_stored_in_pieces_and_counts_only_once_committed(checkpoint, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_PIECE", 100)
    checkpoint.write("x", Snapshot.of(torch.arange(1000)))
    checkpoint.commit()
    checkpoint.write("x", Snapshot.of("other"))
    checkpoint.rollback()
    assert checkpoint.read("x").restore().tolist() == list(range(1000))


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 9), st.booleans())), st.sampled_from([0, 2500, 1e9]))
def test_the_store_acts_as_a_dict_at_any_budget(checkpoint, steps, budget):
    checkpoint.rollback()
    states, expected = ClientStates(checkpoint, budget), {}
    for client, value, counts in steps:
        states.propose({client: Snapshot.of({"v": value}) if value else EMPTY})
        if counts:
            expected[client] = {"v": value} if value else {}
        else:
            states.withdraw([client])
        states.accept()
        assert states._held_bytes <= budget
    states.save()
    for store in (states, ClientStates(checkpoint, budget)):
        assert [store.get(client).restore() for client in "abcd"] == [expected.get(client, {}) for client in "abcd"]


def test_a_figures_name_stays_text_in_the_csv():
    class Named(fedsim.Client):
        def evaluate(self, instruction, state, data):
            return {"=1+1": -2, "client": 5}

    assert clients_csv(run(client=Named))[0] == {"client": "0", "train_rows": "359", "test_rows": "90", "'=1+1": "-2.0"}


def test_loading_what_is_not_a_whole_run():
    with pytest.raises(fedsim.InputError, match="there is no run here"):
        fedsim.load(".")
    run("out")
    model = Path("out/model.safetensors")
    model.write_bytes(model.read_bytes()[:-1] + b"\x01")
    with pytest.raises(fedsim.InputError, match="not those that the summary names"):
        _ = fedsim.load("out").model
    for text, message in [("{", "cannot be read"), ("[]", "cannot be read"), (json.dumps({"format": 9}), "Upgrade")]:
        Path("out/summary.json").write_text(text)
        with pytest.raises(fedsim.InputError, match=message):
            fedsim.load("out")


def test_format_1s_work_in_flight_keeps_its_step_limit():
    flights = [
        (("a", 0.0, 1.0, "partial"), 0, {}, {"mu": 1, "local-steps": 3}),
        (("b", 0.0, 1.0, "replied"), 0, {}, {}),
    ]
    stored = migrate_server_state({"figures": {"drift": 0.5}, "pacing": {"flights": flights}})
    assert stored["metrics"] == {"drift": 0.5}
    assert [flight[3:] for flight in stored["clock"]["flights"]] == [({"mu": 1}, 3), ({}, None)]
