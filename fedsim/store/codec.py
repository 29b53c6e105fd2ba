"""Nested state in safetensors files, with no pickle: the tensors, and a JSON outline that says where each goes."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flwr.app import Array, ArrayRecord
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Parameter

from fedsim.common.errors import InputError, describe
from fedsim.common.parts import own

_OUTLINE = "outline"
_PART_BYTES = 1024**2
_BYTES_PER_TENSOR, _BYTES_PER_CHARACTER = 500, 8
_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, ArrayRecord)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SafetensorError


@dataclass(frozen=True)
class Snapshot:
    """A value at one moment. It shares no memory with the value, nor with what `restore` returns."""

    outline: Any
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        """Raises TypeError for a value that cannot be stored. A snapshot within it is restored as its value."""
        tensors: list[Tensor] = []
        try:
            return cls(_outline(value, tensors), tensors)
        except RecursionError:
            raise TypeError("a value that contains itself cannot be stored") from None

    def restore(self, device: str = "cpu") -> Any:
        """With its tensors on that device, wherever they were."""
        try:
            return _rebuild(self.outline, lambda index: self.tensors[index].to(device, copy=True))
        except _DAMAGE as error:
            raise _unreadable(error) from error

    @cached_property
    def nbytes(self) -> int:
        """Roughly its memory. For a small state that is mostly Python's and torch's own objects."""
        tensors = sum(tensor.nbytes + _BYTES_PER_TENSOR for tensor in self.tensors)
        return tensors + _BYTES_PER_CHARACTER * len(repr(self.outline)) + _BYTES_PER_TENSOR

    def pack(self) -> bytes:
        return b"".join(self.pack_in_parts())

    def pack_in_parts(self) -> Iterator[bytes]:
        """Safetensors files to put end to end, so that writing a large state does not hold it again in memory."""
        part = {_OUTLINE: torch.frombuffer(bytearray(json.dumps(self.outline).encode()), dtype=torch.uint8)}
        size = 0
        for index, tensor in enumerate(self.tensors):
            if size + tensor.nbytes >= _PART_BYTES:  # a large tensor has a part to itself, which changes only with it
                yield safetensors.torch.save(part)
                part, size = {}, 0
            part[str(index)], size = tensor.cpu(), size + tensor.nbytes
        yield safetensors.torch.save(part)

    @classmethod
    def unpack(cls, content: bytes) -> "Snapshot":
        try:
            tensors = {name: tensor for part in _parts_of(content) for name, tensor in part.items()}
            outline = json.loads(tensors.pop(_OUTLINE).numpy().tobytes())
            return cls(outline, [tensors[str(index)] for index in range(len(tensors))])
        except _DAMAGE as error:
            raise _unreadable(error) from error


def _parts_of(content: bytes) -> Iterator[dict[str, Tensor]]:
    start = 0
    while start < len(content):
        header_end = start + 8 + int.from_bytes(content[start : start + 8], "little")
        entries = json.loads(content[start + 8 : header_end]).values()
        end = header_end + max(entry["data_offsets"][1] for entry in entries)
        yield safetensors.torch.load(content[start:end])
        start = end


def _unreadable(error: Exception) -> InputError:
    """The stores' checksums catch accidents, with the file's name. This is for a state that something else wrote."""
    return InputError(
        f"a stored state is not as fedsim writes one ({describe(error)}). "
        "Restore the folder from a copy, or start in a new one."
    )


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """JSON scalars stand for themselves; anything else is [kind, ...]."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_outline(item, tensors) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [[_outline(key, tensors), _outline(item, tensors)] for key, item in value.items()]]
    if (kind is Tensor or (isinstance(value, Tensor) and not isinstance(value, Parameter))) and not value.is_sparse:
        tensors.append(own(value))
        return ["tensor", len(tensors) - 1]
    if kind is Snapshot:  # it never changes, so its tensors need no copy
        first = len(tensors)
        tensors += value.tensors
        return ["snapshot", value.outline, first]
    if kind is np.str_:
        return str(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["ndarray" if kind is np.ndarray else "scalar", _outline(torch.from_numpy(np.array(value)), tensors)]
    if kind is Array:
        return ["Array", _outline(value.numpy(), tensors)]
    if kind is deque:
        return ["deque", _outline(list(value), tensors), value.maxlen]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", _outline(dict(value), tensors), value.default_factory.__name__]
    raise TypeError(f"a {kind.__name__} cannot be stored; use tensors, arrays, numbers and text, in lists and dicts")


def _rebuild(outline: Any, tensor_at: Callable[[int], Tensor]) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, content, *detail = outline
    if kind == "tensor":
        return tensor_at(content)
    if kind == "snapshot":
        return _rebuild(content, lambda index: tensor_at(detail[0] + index))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_rebuild(item, tensor_at) for item in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_rebuild(key, tensor_at): _rebuild(item, tensor_at) for key, item in content})
    inner = _rebuild(content, tensor_at)
    if kind == "deque":
        return deque(inner, *detail)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail[0]], inner)
    if kind == "Array":
        return Array(inner)
    return inner.numpy(force=True) if kind == "ndarray" else inner.numpy(force=True)[()]
