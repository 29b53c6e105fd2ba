"""The forms that a batch may have, and which part of the user's own is the model's and which is the target."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import Tensor

from fedsim.common.errors import suggest

USUAL_TARGETS = "label", "labels", "y", "target", "targets", "mask"


class Batch(NamedTuple):
    """What a `Task` gets of a table, of arrays or of image files."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Arguments:
    """The inputs of a module that takes more than one tensor."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    @classmethod
    def of(cls, *positional: Any, **named: Any) -> Any:
        """A single tensor stays as it is."""
        is_one = len(positional) == 1 and not named and isinstance(positional[0], Tensor)
        return positional[0] if is_one else cls(positional, named)


def call(module: Callable[..., Any], x: Any) -> Any:
    return module(*x.positional, **x.named) if isinstance(x, Arguments) else module(x)


class BatchForm(BaseModel):
    """What a run knows of batches that fedsim has not prepared, for a server or a stored run that has none."""

    shape: list[int] | None = None
    """The shape of one example's inputs, if those are one tensor of a fixed shape."""
    dtype: str | None = None
    fields: int | None = None
    """The length of a tuple batch, including its target."""
    batch_size: int | None = None
    """The batch size of the user's DataLoader."""
    layers: list[str] = []
    """The network's layers, as `Model.layers` gives them."""


def target_key(batch: Mapping[str, Any], label: str | None) -> str:
    key = label or next((name for name in USUAL_TARGETS if name in batch), "")
    if key not in batch:
        raise LookupError(f"name the batch's target in data.label. {suggest(key, map(str, batch))}".rstrip("."))
    return key


def target_of(batch: Any, label: str | None) -> Any:
    """The last entry of a tuple, or the one of a dict that `label` or a usual name gives."""
    if isinstance(batch, Mapping):
        return batch[target_key(batch, label)]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError(f"a {type(batch).__name__} has no inputs and target. Give data.task a fedsim.Task")
    return batch[-1]


def inputs_of(batch: Any, label: str | None, fields: int | None = None) -> Any:
    """All but the target, which new rows may lack. A dict's several inputs go by name, and its ids and texts not at
    all."""
    if isinstance(batch, Mapping):
        named = {key: value for key, value in batch.items() if key != label and _is_input(value)}
        return Arguments.of(*named.values()) if len(named) == 1 else Arguments.of(**named)
    if not isinstance(batch, tuple | list):
        return Arguments.of(batch)
    return Arguments.of(*(batch if fields and len(batch) < fields else batch[:-1]))


def _is_input(value: Any) -> bool:
    return any(hasattr(leaf, "to") for leaf in leaves_of(value))


def map_batch(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers, with `function` applied to whatever else is in them."""
    if isinstance(value, Arguments):
        return Arguments(map_batch(function, value.positional), map_batch(function, value.named))
    if isinstance(value, Mapping):
        mapped: Any = copy.copy(value)
        mapped.update({key: map_batch(function, item) for key, item in value.items()})
        return mapped
    if not isinstance(value, tuple | list) or hasattr(value, "to"):  # a PackedSequence knows what must not move
        return function(value)
    items = [map_batch(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_batch(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found
