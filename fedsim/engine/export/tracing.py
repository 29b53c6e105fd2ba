"""The model and its `predictions` as ONNX nodes, from one traced pass."""

import builtins
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.engine.export.graph import OPSET, Graph, Value
from fedsim.tasks.columns import SEPARATOR, Traced

Predict = Callable[[Tensor], dict[str, Any]]
"""From the model's inputs to the columns of `fedsim predict`."""


class _StayingInTorch(TorchFunctionMode):
    """`predictions` ends each column with `.numpy()`, which a traced tensor has no values for."""

    def __torch_function__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        return given[0] if function is Tensor.numpy else function(*given, **(named or {}))


def _length(sized: Any, plain: Callable[[Any], int] = len) -> int:
    """Python's own `len` would fix the graph's number of rows at that of the traced batch."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)


class _Pass(nn.Module):
    def __init__(self, predict: Predict, columns: dict[str, Traced]) -> None:
        super().__init__()
        self._predict, self._found = predict, columns.update

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        with _StayingInTorch(), patch.object(builtins, "len", _length):
            columns = {name: own if isinstance(own, Traced) else Traced(own) for name, own in self._predict(x).items()}
        if others := [name for name, own in columns.items() if not isinstance(own.values, Tensor)]:
            raise TypeError(f"its column {others[0]!r} is not computed in torch")
        self._found(columns)
        return tuple(own.values.clone() for own in columns.values())


def add_model(graph: Graph, x: Value, predict: Predict, sample: Tensor) -> tuple[dict[str, Value], onnx.ModelProto]:
    """Each column in the graph, and the traced model, which has the versions that its nodes need."""
    columns: dict[str, Traced] = {}
    with _silenced(), torch.no_grad():
        rows = ({0: torch.export.Dim.DYNAMIC},)
        traced = torch.export.export(_Pass(predict, columns).eval(), (sample,), dynamic_shapes=rows, strict=False)
        program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, verbose=False)
    assert program
    model = onnx.compose.add_prefix(program.model_proto, "fedsim/model/", rename_functions=False)
    for node in model.graph.node:
        del node.metadata_props[:]  # they quote the paths and the code of this machine
    graph.nodes += [onnx.helper.make_node("Identity", [x], [model.graph.input[0].name]), *model.graph.node]
    graph.constants += model.graph.initializer
    outputs = zip(columns.items(), model.graph.output, strict=True)
    return {name: _in_users_terms(graph, Value(output.name), own) for (name, own), output in outputs}, model


def _in_users_terms(graph: Graph, values: Value, column: Traced) -> Value:
    if column.labels is None:
        return values
    if column.values.dtype != torch.bool:
        are_numbers = all(isinstance(label, int | float) for label in column.labels)
        return graph("Gather", np.array(column.labels if are_numbers else list(map(str, column.labels))), values)
    joined, has_any = None, None
    for index, label in enumerate(column.labels):
        has_it = graph("Gather", values, index, axis=1)
        choice = graph("Where", has_it, 1 if has_any is None else graph("Where", has_any, 2, 1), 0)
        text = graph("Gather", ["", label, SEPARATOR + label], choice)
        joined = text if joined is None else graph("StringConcat", joined, text)
        has_any = has_it if has_any is None else graph("Or", has_any, has_it)
    assert joined
    return joined


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter reports on its own steps, and prints the whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
