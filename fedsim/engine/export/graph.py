"""Writing an ONNX graph node by node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 20
"""The first with regular expressions."""
ROWS = "rows"
_PATTERNS_AT_ONCE = 200
"""RE2 limits the size of one expression."""


class Value(str):
    """The name of a tensor in the graph."""


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, dtype: DTypeLike, description: str, shape: Sequence[int] = ()) -> Value:
        self.inputs.append(helper.make_tensor_value_info(name, type_of(dtype), [ROWS, *shape], description))
        return Value(name)

    def __call__(self, operator: str, *operands: Any, name: str | None = None, **attributes: Any) -> Value:
        """An operand that is no `Value` becomes a constant. Python's floats are doubles, and its ints int64."""
        given = [operand if isinstance(operand, Value) else self._constant(operand) for operand in operands]
        result = Value(f"fedsim/{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, given, [result], name, **attributes))
        return result

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self("Cast", value, to=type_of(dtype))

    def is_any_of(self, numbers: Value, listed: Sequence[float]) -> Value:
        found = self("Equal", numbers, listed[0])
        for number in listed[1:]:
            found = self("Or", found, self("Equal", numbers, number))
        return found

    def matches(self, texts: Value, patterns: Sequence[str]) -> Value:
        """Whether each text is matched in full by any of the patterns."""
        starts = range(0, len(patterns), _PATTERNS_AT_ONCE)
        parts = ("|".join(patterns[start : start + _PATTERNS_AT_ONCE]) for start in starts)
        found, *others = (self("RegexFullMatch", texts, pattern=part) for part in parts)
        for other in others:
            found = self("Or", found, other)
        return found

    def number_from_bits(self, texts: Value, patterns: Mapping[int, Sequence[str]]) -> Value:
        """For each text, the sum of those keys whose patterns match it. ONNX has no way to extract part of a text."""
        terms = [self("Where", self.matches(texts, own), value, 0) for value, own in patterns.items() if own]
        total = terms[0] if terms else self("Where", self.matches(texts, ["^"]), 0, 0)
        for term in terms[1:]:
            total = self("Add", total, term)
        return total

    def require(self, is_sound: Value, numbers: Value, problem: str) -> Value:
        """The same doubles, or a failure of the runtime, whose message names the node and so states the problem."""
        return self("Add", numbers, self("Gather", np.zeros(1), self("Where", is_sound, 0, 1), name=problem))

    def _constant(self, values: Any) -> str:
        array, name = np.asarray(values), f"fedsim/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name))
        return name


def type_of(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def bits_below(limit: int) -> list[int]:
    return [1 << bit for bit in range((limit - 1).bit_length())]
