"""The operations of a recorded training pass, each of which can be done for many clients at once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from torch import Tensor


class Kind(Enum):
    ELEMENTWISE = auto()
    BY_CHANNEL = auto()
    BY_ROW = auto()
    RESHAPE = auto()
    DROPOUT = auto()
    LINEAR = auto()
    CONVOLUTION = auto()
    EMBEDDING = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()
    BATCH_NORM = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    FURTHER_RESULT = auto()
    """An extra result of an operation that has several, such as a recurrent layer's last state."""
    PARAMETER = auto()
    """One that arithmetic reads, as a value that every row of a client shares."""
    ZEROS = auto()


@dataclass(frozen=True)
class Value:
    """The result of the operation with this index, counted from 1. The network's input has index 0."""

    index: int


@dataclass(frozen=True)
class Operation:
    kind: Kind
    function: Callable[..., Tensor] = field(compare=False)
    name: str
    shape: tuple[int, ...]
    """The shape of one row of its result."""
    inputs: tuple[int, ...] = ()
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    """The names of the parameters and buffers that it uses, by their roles."""
    row_axes: tuple[int, ...] = ()
    """The axis that holds the rows in each input, and then in the result."""

    @property
    def weight(self) -> str | None:
        return self.tensors.get("weight")

    @property
    def bias(self) -> str | None:
        return self.tensors.get("bias")

    def apply(self, values: Mapping[int, Tensor]) -> Tensor:
        """Apply the operation to values by index. The values and the result have their rows on the first axis."""
        is_turned = self.kind is Kind.BY_ROW and any(self.row_axes)
        if is_turned:
            axes = zip(self.inputs, self.row_axes, strict=False)
            values = {index: values[index].movedim(0, axis) for index, axis in axes}

        def filled(item: Any) -> Any:
            return values[item.index] if isinstance(item, Value) else item

        result = self.function(*mapped(filled, self.arguments), **mapped(filled, self.options))
        return result.movedim(self.row_axes[-1], 0) if is_turned else result

    def reading(self, index: int) -> "Operation":
        """A copy of an operation with one input, which reads the value `index` instead."""
        arguments, options = mapped(
            lambda item: Value(index) if isinstance(item, Value) else item, (self.arguments, self.options)
        )
        return replace(self, inputs=(index,), arguments=arguments, options=options)


class Recording(tuple[Operation, ...]):
    """A network's training pass."""

    @cached_property
    def matrices(self) -> dict[str, int]:
        """For each linear layer's weight that the output depends on, how many vectors of a row it multiplies."""
        needed = {len(self)}
        for index in range(len(self), 0, -1):
            needed.update(self[index - 1].inputs if index in needed else ())
        linear = (one for index, one in enumerate(self, 1) if index in needed and one.kind is Kind.LINEAR)
        return {one.tensors["weight"]: math.prod(one.shape[:-1]) for one in linear}

    @cached_property
    def first_matrices(self) -> frozenset[str]:
        """The weights of the linear layers that read the network's input itself, at most reshaped."""
        raw = {0}
        for index, one in enumerate(self, 1):
            raw |= {index} if one.kind is Kind.RESHAPE and one.inputs[0] in raw else set()
        return frozenset(one.tensors["weight"] for one in self if one.kind is Kind.LINEAR and one.inputs[0] in raw)

    @cached_property
    def kernels(self) -> frozenset[str]:
        return frozenset(one.tensors["weight"] for one in self if one.kind is Kind.CONVOLUTION)


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: mapped(function, value) for key, value in item.items()}
    return type(item)([mapped(function, value) for value in item]) if isinstance(item, list | tuple) else function(item)
