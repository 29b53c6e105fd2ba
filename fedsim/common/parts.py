"""Weights and message parts. A part is a tensor, a dict of tensors, or JSON."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

Weights = dict[str, Tensor]
"""A model's tensors by name, as in a `state_dict`, or a change to them."""
Parts = dict[str, Any]
"""A message: a dict of named parts. A part is a tensor, a dict of tensors, or JSON."""

WEIGHTS = "weights"
"""The name of the part that holds the model's weights. In a reply, the strategy reads it as an update."""
_DIGESTED_AT_ONCE = 2**21
_JSON = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def tensors_of(part: object) -> Weights | None:
    """A part's tensors by name, where a lone tensor has the empty name. None for a JSON part."""
    if isinstance(part, Tensor):
        return {"": part}
    if isinstance(part, dict) and part and all(isinstance(value, Tensor) for value in part.values()):
        return part
    return None


def as_part(tensors: Weights) -> Any:
    """Turn a dict of tensors back into a part. A lone tensor is stored under the empty name."""
    return tensors.get("", tensors)


def map_tensors(function: Callable[[Tensor], Tensor], tensors: Weights) -> Weights:
    """Apply a function to each tensor of a dict, and return a new dict."""
    return {name: function(tensor) for name, tensor in tensors.items()}


def json_text(name: str, part: object) -> str:
    try:
        return _JSON.encode(part)
    except (TypeError, ValueError) as error:
        raise TypeError(f"part {name!r} is not a tensor, a dict of tensors or finite JSON: {error}") from None


def part_bytes(name: str, part: object) -> int:
    """The size of a part's payload, without names or framing."""
    tensors = tensors_of(part)
    return len(json_text(name, part)) if tensors is None else sum(tensor.nbytes for tensor in tensors.values())


def copy_parts(parts: Parts) -> Parts:
    """The parts as a receiver would have them: its own tensors, and JSON after a round trip."""
    copies = {}
    for name, part in parts.items():
        tensors = tensors_of(part)
        copies[name] = json.loads(json_text(name, part)) if tensors is None else as_part(map_tensors(own, tensors))
    return copies


def are_equal(first: Parts, second: Parts) -> bool:
    """Whether they would arrive the same."""

    def is_same(name: str) -> bool:
        one, other = tensors_of(first[name]), tensors_of(second[name])
        if one is None or other is None:
            return one is other and json_text(name, first[name]) == json_text(name, second[name])
        return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)

    return first.keys() == second.keys() and all(map(is_same, first))


def own(tensor: Tensor) -> Tensor:
    """Copy a tensor, contiguous and detached from autograd's graph."""
    return (tensor.detach() if tensor.requires_grad else tensor).clone(memory_format=torch.contiguous_format)


def change_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that holds a difference of two tensors of this dtype: at least float32, or int64."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def apply_change(weights: Weights, change: Weights) -> Weights:
    """Add a change to weights, and return new weights with the old dtypes. Tensors that it does not name are kept.

    Examples:
        >>> import torch
        >>> from fedsim.toolkit.tensors import apply_change
        >>> apply_change({"w": torch.ones(2), "b": torch.ones(1)}, {"w": torch.tensor([1.0, -1.0])})
        {'w': tensor([2., 0.]), 'b': tensor([1.])}
    """
    changed = dict(weights)
    for name, step in change.items():
        old = weights[name]
        if old.is_floating_point():
            new = old.to(change_dtype(old.dtype)) + step.detach()
        else:
            new = old.long() + step.detach().double().round().long()
        changed[name] = new.to(old.dtype).contiguous()
    return changed


def append_change(weights: Weights, change: Weights) -> Weights:
    """Append a change's rows to each tensor of a model that grows."""
    grown = {name: torch.cat([weights[name], rows.detach().to(weights[name].dtype)]) for name, rows in change.items()}
    return weights | grown


def as_rows(stacks: Weights) -> Tensor:
    """Flatten stacked tensors, as from `updates.stacked()`, into one float64 matrix with a row for each client.

    The columns follow the sorted names of the tensors.
    """
    return torch.cat([stacks[name].reshape(len(stacks[name]), -1).double() for name in sorted(stacks)], dim=1)


def as_vector(tensors: Weights) -> Tensor:
    return as_rows({name: tensor.detach()[None] for name, tensor in tensors.items()})[0]


def from_vector(vector: Tensor, like: Weights) -> Weights:
    """Split one row of `as_rows` back into tensors with the names and shapes of `like`, in the vector's dtype."""
    names = sorted(like)
    pieces = dict(zip(names, vector.split([like[name].numel() for name in names]), strict=True))
    return {name: pieces[name].reshape(tensor.shape) for name, tensor in like.items()}


def as_change(values: Weights, like: Weights) -> Weights:
    """Cast values to the dtypes that the mean update of the weights `like` has."""
    return {
        name: value.to(change_dtype(like[name].dtype) if like[name].is_floating_point() else torch.float64)
        for name, value in values.items()
    }


def shapes_digest(tensors: Weights) -> int:
    """Equal for tensors whose vectors can be added up. It fits in an int64."""
    shapes = [[name, list(tensors[name].shape)] for name in sorted(tensors)]
    return int.from_bytes(sha256(json.dumps(shapes).encode()).digest()[:6])


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """A digest of names, types, shapes and values, whatever their order or memory layout."""
    digest = sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        rows = len(tensor) if tensor.ndim else 1
        step = max(_DIGESTED_AT_ONCE * rows // max(tensor.numel(), 1), 1)  # rows of data may be on disk
        for start in range(0, rows if tensor.numel() else 0, step):
            part = tensor[start : start + step] if tensor.ndim else tensor
            digest.update(part.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def clip_rows(rows: Tensor, clip: float) -> Tensor:
    """Scale down each row of a matrix whose L2 norm is above `clip`, so that its norm is `clip`."""
    # Dividing first keeps the squares of huge values finite.
    largest = rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-300)
    directions = rows / largest
    return directions * largest.minimum(clip / directions.norm(dim=-1, keepdim=True).clamp(min=1))


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The first `shape[i]` entries along each axis i of a tensor, as a view that can be written into."""
    return tensor[tuple(map(slice, shape))]


def padded(corners: Weights, like: Weights) -> Weights:
    """Pad each tensor with zeros at the end of every axis, up to the shape of the same name in `like`."""
    whole = {name: tensor.new_zeros(like[name].shape) for name, tensor in corners.items()}
    for name, tensor in corners.items():
        corner(whole[name], tensor.shape).copy_(tensor)
    return whole


def form(value: Any) -> Hashable:
    """A hashable summary of a value's structure. Values with equal summaries can be stacked into one batch."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, dict):
        return tuple((key, form(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(form, value)
    if type(value) in (int, float):
        return float
    return value if value is None or isinstance(value, str | bool) else id(value)


def parameters_in(tensors: Weights, buffers: Iterable[str]) -> Weights:
    left_out = set(buffers)
    return {name: tensor for name, tensor in tensors.items() if name not in left_out}
