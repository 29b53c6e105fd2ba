"""Writing an ONNX graph node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 20
"""The first with regular expressions."""
ROWS = "rows"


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

    def distinct(self, texts: Value) -> tuple[Value, Value]:
        """The different texts, so that each is read once, and each row's index among them."""
        found, indices = (Value(f"fedsim/{part}_{len(self.nodes)}") for part in ("distinct", "indices"))
        self.nodes.append(helper.make_node("Unique", [texts], [found, "", indices], sorted=0))
        return found, indices

    def matches(self, texts: Value, *patterns: str) -> Value:
        """Whether each text is matched in full by any of the patterns."""
        return self("RegexFullMatch", texts, pattern="|".join(patterns))

    def require(self, is_sound: Value, numbers: Value, problem: str) -> Value:
        """The same doubles, or a failure of the runtime, whose message names the node and so states the problem."""
        return self("Add", numbers, self("Gather", np.zeros(1), self("Where", is_sound, 0, 1), name=problem))

    def _constant(self, values: Any) -> str:
        array, name = np.asarray(values), f"fedsim/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name))
        return name


def type_of(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
