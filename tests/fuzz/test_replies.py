import json
import math
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from fuzz.inputs import NUMBERS, altered, clearly_refused, damaged, fuzz, nests
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.core.flower import records
from fedsim.core.replies import Failure, Part, Reply
from fedsim.core.round import Op, Request, Round
from fedsim.deployment import wire
from fedsim.deployment.site_store import SiteStore
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.store.codec import Snapshot


def nested(depth):
    return "[" * depth + "]" * depth


WEIGHTS = {"w": torch.zeros(2, 2), "steps": torch.tensor(0)}
EXPECTED = {"weights": Part(WEIGHTS, "sum"), "own": Part(torch.zeros(2)), "note": Part()}
GOOD = Reply({"weights": {"w": torch.ones(2, 2), "steps": torch.tensor(1)}, "own": torch.ones(2), "note": [1]}, 3, 0.5)
SEALED = wire.seal(wire.Receipt(examples=3, loss=0.5), GOOD.parts | {"note": ["long"] * 400})
ARRAY = records.to_record(WEIGHTS)["w"]

NAMES = st.sampled_from(["", "w", "steps", "weights", "own", "note", "metrics", "config", "json-parts", "é"])
FINITE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
ODD = NUMBERS | st.sampled_from([None, True, "", "tensor", "tensors", "json", "inline", "\ud800", 10**400, -1e308])
JSON = nests(ODD, NAMES)
DEEP = st.sampled_from([40, 150, 400, 900, 960, 5000]).map(nested)
PIECES = [*b"{ } [ ] ( ) , - ' \" 9999999999 1e999 NaN null O U V S PK\x03\x04".split()]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, torch.uint8, torch.int64]
SHAPES = st.sampled_from([(), (0,), (2,), (2, 2), (1, 0, 3)])


def tensors(dtypes, values):
    def filled(shape, dtype, value):
        return (torch.arange(math.prod(shape), dtype=torch.float64) + value).reshape(shape).to(dtype)

    return st.builds(filled, SHAPES, st.sampled_from(dtypes), values)


TENSORS = tensors(DTYPES, st.integers(0, 9))
ODD_TENSORS = tensors([*DTYPES, torch.complex64, torch.uint16, torch.uint64, torch.float8_e5m2], NUMBERS.map(float))
PARTS = st.dictionaries(
    NAMES,
    TENSORS | st.dictionaries(NAMES.filter(bool), TENSORS, min_size=1, max_size=2) | nests(FINITE, NAMES),
    max_size=3,
)


def described(value):
    """Equal for two values only if their types are too."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    return (type(value), [*map(described, value)]) if isinstance(value, list | tuple | deque) else repr(value)


def through_flower(content):
    metadata = Metadata(1, "", 7, 0, "", "1", 0.0, 60.0, "train")
    return records.decode_replies([Message(content=content, metadata=metadata)], {"odd": 7})["odd"]


def through_wire(letter):
    try:
        head, parts = wire.unseal(wire.Receipt, letter)
    except ValueError as error:
        assert type(error) is ValueError
        return Failure(str(error))
    return Reply(parts, head.examples, head.loss)


def reason_for(reply):
    """Why it is left out, if it is. Two clients send it, and a good one beside them must count either way."""
    replies = {"odd": reply, "good": GOOD, "twin": reply}
    round = Round(1, WEIGHTS, list(replies), 3, 0)
    tally = Request(Op.TRAIN, round, {client: {} for client in replies}, EXPECTED).aggregate(replies)
    assert "good" in tally.examples and sorted([*tally.examples, *tally.dropped]) == sorted(replies)
    assert math.isfinite(tally.mean_loss())
    Snapshot.of(tally.each).pack()  # a strategy may keep what it was sent
    if "odd" in tally.dropped:
        assert tally.sums["weights"]["w"].tolist() == [[3, 3], [3, 3]]
        assert 5 < len(tally.dropped["odd"].encode()) < 1000
    return tally.dropped.get("odd")


def with_array(data=ARRAY.data, dtype=ARRAY.dtype, stype=ARRAY.stype):
    content = records.encode_reply(GOOD)
    content["arrays"]["w"] = Array(dtype, ARRAY.shape, stype, data)
    return content


def with_note(text):
    content = records.encode_reply(GOOD)
    content["json-parts"]["note"] = text
    return content


@fuzz(20, PARTS, st.integers(1, 2**40), st.none() | st.floats(-1e9, 1e9))
def test_a_reply_arrives_as_it_was_sent(parts, examples, loss):
    by_flower = through_flower(records.encode_reply(Reply(parts, examples, loss)))
    by_wire = through_wire(wire.seal(wire.Receipt(examples=examples, loss=loss), parts))
    for arrived in by_flower, by_wire:
        assert (described(arrived.parts), arrived.examples, arrived.loss) == (described(parts), examples, loss)


@fuzz(30, altered(st.just(vars(GOOD)), ODD_TENSORS | JSON))
def test_any_reply_counts_or_is_left_out_with_a_reason(fields):
    reason_for(Reply(fields.get("parts"), fields.get("examples"), fields.get("loss")))


@st.composite
def odd_records(draw):
    content, numbers = dict(records.encode_reply(GOOD)), NUMBERS | st.just(10**400) | st.just([1, 2])
    arrays = st.sampled_from(["<f4", ">f4", "i1", "c8", "U2", "M8[s]", "f4,f4", "g"]).flatmap(
        lambda dtype: SHAPES.map(lambda shape: Array(np.zeros(shape, dtype)))
    )
    content[draw(st.sampled_from([*content, "part:", "part:weights", "other"]))] = draw(
        st.dictionaries(NAMES, arrays, max_size=2).map(ArrayRecord)
        | st.dictionaries(NAMES, numbers | DEEP | JSON.map(json.dumps) | st.binary(), max_size=2).map(ConfigRecord)
        | st.fixed_dictionaries({records.EXAMPLES: st.just(1) | numbers, records.LOSS: numbers}).map(MetricRecord)
    )
    return RecordDict(content)


DAMAGED_ARRAYS = st.builds(
    with_array,
    damaged(st.just(ARRAY.data), PIECES) | st.sampled_from([*PIECES, b"", records.to_record(WEIGHTS)["steps"].data]),
    st.sampled_from(["float32", "bfloat16", ""]),
    st.sampled_from([ARRAY.stype] * 5 + ["other"]),
)


@fuzz(35, odd_records() | DAMAGED_ARRAYS | (DEEP | JSON.map(json.dumps)).map(with_note))
def test_any_flower_message_counts_or_is_left_out_with_a_reason(content):
    reason_for(through_flower(content))


@st.composite
def with_odd_header(draw, content):
    """A safetensors file whose header is still JSON."""
    end = 8 + int.from_bytes(content[:8], "little")
    dtypes = st.sampled_from(["I32", "U32", "C64", "F8_E8M0", "F4", "F6_E2M3", "BOOL", [0, 2**62], [2**63, 0]])
    header = json.dumps(draw(altered(st.just(json.loads(content[8:end])), JSON | dtypes))).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


@st.composite
def odd_letters(draw):
    head, blocks = SEALED.head, dict(SEALED.blocks)
    match draw(st.sampled_from(["head", "head", *blocks])):
        case "head":
            covers = altered(st.just(json.loads(head)), JSON).map(lambda cover: json.dumps(cover).encode())
            head = draw(covers | damaged(st.just(head), PIECES))
        case "note":
            blocks["note"] = draw((DEEP | JSON.map(json.dumps)).map(str.encode) | damaged(st.just(blocks["note"])))
        case name:
            blocks[name] = draw(with_odd_header(blocks[name]) | damaged(st.just(blocks[name]), PIECES))
    return Envelope(head, blocks)


@fuzz(35, odd_letters())
def test_any_letter_counts_or_is_left_out_with_a_reason(letter):
    reason_for(through_wire(letter))


ARRAYS = st.builds(np.ones, SHAPES, st.sampled_from(["?", "u2", "i8", "f2", "f8"]))
KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.booleans(), st.none())
STATES = st.recursive(
    FINITE | ODD | TENSORS | ARRAYS,
    lambda inner: (
        st.builds(lambda kind, items: kind(items), st.sampled_from([list, tuple, deque]), st.lists(inner, max_size=3))
        | st.builds(
            lambda kind, items: kind(items),
            st.sampled_from([dict, OrderedDict, Counter]),
            st.dictionaries(KEYS, inner, max_size=3),
        )
    ),
    max_leaves=6,
)
STATE = Snapshot.of({"a": [torch.ones(2), np.ones(2), np.int8(1)], 2: (deque([{1}], 3), Snapshot.of(torch.ones(1)))})


@fuzz(20, STATES)
def test_a_state_is_restored_as_it_was_stored(state):
    assert described(Snapshot.unpack(Snapshot.of(state).pack()).restore()) == described(state)


ODD_OUTLINES = altered(st.just(STATE.outline), JSON).map(lambda outline: Snapshot(outline, STATE.tensors).pack())


@fuzz(30, damaged(st.just(STATE.pack()), PIECES) | with_odd_header(STATE.pack()) | ODD_OUTLINES)
def test_a_damaged_state_is_restored_or_refused(content):
    with clearly_refused():
        Snapshot.unpack(content).restore()


@fuzz(10, st.data())
def test_a_site_notices_any_damage_to_its_state(data):
    store = SiteStore(Path("site"), "digest", takes_new_rows=False)
    store.put("a", STATE)
    whole = (path := Path("site/state/a")).read_bytes()
    path.write_bytes(data.draw(damaged(st.just(whole)).filter(lambda content: content != whole)))
    with pytest.raises(InputError, match="missing or damaged"):
        store.get("a")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (with_array(ARRAY.data.replace(b"'shape", b"(shape")), "cannot be read"),
        (with_array(b"PK\x03\x04"), "cannot be read: BadZipFile"),
        (with_array(Array(np.ones((2, 1), "f4")).data, "bfloat16"), "marked as bfloat16, but holds torch.float32"),
        (with_note(nested(65)), "nested more than 64 deep"),
        (with_note(nested(600)), "nested more than 64 deep"),
        (records.encode_reply(Reply(GOOD.parts, 1, 1e308)), "too large to add up"),
        (records.encode_reply(Reply({str(name): 1 for name in range(999)}, 1)), "'5', ...], but the strategy expects"),
    ],
)
def test_a_faulty_message_is_left_out(content, reason):
    assert reason in reason_for(through_flower(content))


def test_a_loss_beyond_any_float_is_left_out_and_the_deepest_json_counts():
    assert "too large to add up" in reason_for(Reply(GOOD.parts, 1, 10**400))
    assert reason_for(through_flower(with_note(f"[{nested(63)}, []]"))) is None


@pytest.mark.parametrize("content", [b"", STATE.pack()[:-1], Snapshot(["tensor", 5], []).pack()], ids=range(3))
def test_a_state_that_fedsim_did_not_write_is_refused(content):
    with pytest.raises(InputError, match="a stored state is not as fedsim writes one"):
        Snapshot.unpack(content).restore()
