import pytest
import torch

from fedsim.common.parts import apply_change, copy_parts, part_bytes, tensors_sha256


def test_a_change_keeps_each_type():
    weights = {
        "count": torch.tensor(2**60),
        "flag": torch.tensor([False, True]),
        "half": torch.tensor([1.0], dtype=torch.bfloat16),
        "unnamed": torch.tensor(7.0),
    }
    change = {"count": torch.tensor(2.6), "flag": torch.tensor([0.75, -0.25]), "half": torch.tensor([0.5])}
    changed = apply_change(weights, change)
    assert {name: value.tolist() for name, value in changed.items()} == {
        "count": 2**60 + 3,
        "flag": [True, True],
        "half": [1.5],
        "unnamed": 7.0,
    }
    assert [value.dtype for value in changed.values()] == [value.dtype for value in weights.values()]


def test_the_hash_covers_content_but_not_order_or_layout():
    a, b = torch.arange(6.0).view(2, 3), torch.zeros(2)
    digest = tensors_sha256({"a": a, "b": b})
    assert digest == tensors_sha256({"b": b, "a": a.T.contiguous().T})
    others = [{"a": a + 1, "b": b}, {"a": a.view(3, 2), "b": b}, {"a": a, "b": b.int()}, {"a": a, "c": b}]
    assert digest not in map(tensors_sha256, others)


def test_a_copy_is_what_a_receiver_would_get():
    parts = {"one": torch.ones(2), "many": {"w": torch.ones(1)}, "json": {1: (2, 3)}}
    copy = copy_parts(parts)
    copy["one"].zero_()
    assert parts["one"].tolist() == [1, 1]
    assert copy["json"] == {"1": [2, 3]}
    assert [part_bytes(name, part) for name, part in parts.items()] == [8, 4, len('{"1":[2,3]}')]


def test_a_list_of_tensors_is_no_part():
    with pytest.raises(TypeError, match="part 'x' is not a tensor"):
        copy_parts({"x": [torch.ones(1)]})
