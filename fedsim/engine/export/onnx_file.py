"""Building the file, trying it, and writing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper
from torch import Tensor

from fedsim.common.csv_text import Columns
from fedsim.common.errors import CODE_FAILURES, InputError, describe
from fedsim.common.files import write_atomically
from fedsim.common.version import __version__
from fedsim.data.new_rows import prepared_inputs, read_new_rows
from fedsim.data.site_mapping import read_mappings
from fedsim.engine.export import inputs, trial
from fedsim.engine.export.graph import OPSET, ROWS, Graph, Value, type_of
from fedsim.engine.export.tracing import add_model
from fedsim.engine.prediction import Predictor
from fedsim.engine.threshold import at_threshold
from fedsim.models.estimator import Estimator
from fedsim.scenario.document import Document


def write_onnx(predictor: Predictor, path: Path, threshold: float | None) -> str:
    """It gives a description of the file's inputs and outputs."""
    if path.suffix.lower() != ".onnx":  # so that a slip cannot replace the data or a file of the run
        raise InputError(f"{path}: the file's name must end in .onnx. Choose one such as model.onnx.")
    if reason := _unsupported(predictor):
        raise InputError(f"{predictor.folder}: it cannot be exported, because {reason}.")

    def columns_of(x: Tensor) -> Columns:
        found = predictor.columns_of(x)
        return found if threshold is None else at_threshold(found, predictor.client.model.preparation, threshold)

    graph = Graph()
    x, feed, prepared = _add_inputs(graph, predictor)
    with _refusing(predictor, "running the model"), torch.no_grad():
        expected = columns_of(prepared)
    with _refusing(predictor, "tracing the model"):
        columns, traced = add_model(graph, x, columns_of, prepared[:3].clone())
    with _refusing(predictor, "trying the graph in onnxruntime"):
        model = _assembled(graph, columns, traced, expected)
        found = _run(content := model.SerializeToString(), feed)
        difference = trial.largest_difference(expected, dict(zip(columns, found, strict=True)))
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}. Choose another file.") from None
    agreement = f"On {len(prepared)} made-up rows, its largest difference from fedsim predict is {difference:.1g}."
    inputs_and_outputs = [*_listed("input", model.graph.input), *_listed("output", model.graph.output)]
    return "\n".join([f"Wrote {path}. {agreement}", *inputs_and_outputs, *_mappings_left_out(predictor)])


def _mappings_left_out(predictor: Predictor) -> list[str]:
    lines = [
        f"  at site {mapping.site}, {line}"
        for mapping in read_mappings(predictor.settings.data.mappings, Document({}))
        for line in mapping.describe()
    ]
    heading = "The file takes the study's names, units and codes, and holds no mapping. Convert a site's rows first:"
    return [heading, *lines] if lines else []


def _unsupported(predictor: Predictor) -> str | None:
    model, instead = predictor.client.model, "Use fedsim predict"
    preparation = model.preparation
    if model.pretrained:
        return f"a pretrained model has its own tokenizer or processor. {instead}, or the model in {model.output}/"
    if isinstance(model.module, Estimator):
        return f"a scikit-learn estimator is no torch model. {instead}, or train `linear` or `mlp`"
    if predictor.reads_as_written or preparation.text:
        return f"the method or the task reads text in its own way. {instead}"
    if texts := [feature.name for feature in preparation.features if feature.kind == "text"]:
        return f"ONNX cannot hash the words of column {texts[0]!r}. {instead}, or train with it under data.drop"
    if predictor.examples.has_own_code or (preparation.form and preparation.form.shape is None):
        return "your own code makes its batches. Give run.model to torch.onnx.export, with one of those batches"
    return None


def _add_inputs(graph: Graph, predictor: Predictor) -> tuple[Value, trial.Feed, Tensor]:
    """The model's inputs in the graph, some rows to feed it, and what fedsim's own preprocessing makes of those."""
    preparation, settings = predictor.client.model.preparation, predictor.settings
    precision = settings.runtime.precision
    if not preparation.features:
        feed, arrays = trial.arrays_of(preparation, precision)
        return inputs.add_array(graph, preparation, precision), feed, torch.from_numpy(arrays)
    feed, frame = trial.table_of(preparation.features, settings.data)
    (block,) = read_new_rows(frame, settings, preparation, as_written=False)
    prepared = torch.cat([x for _, x in prepared_inputs(preparation, block.table, precision, None)])
    x = inputs.add_table(graph, preparation.features, settings.data, precision)
    return x, {name: cells[block.places] for name, cells in feed.items()}, prepared


def _assembled(graph: Graph, columns: dict[str, Value], traced: onnx.ModelProto, expected: Columns) -> onnx.ModelProto:
    outputs, taken = [], {each.name for each in graph.inputs}
    for wanted, value in columns.items():
        name, sample = wanted, np.asarray(expected[wanted])
        while name in taken:  # ONNX has one set of names for inputs and outputs
            name += "_"
        taken.add(name)
        dtype = object if sample.dtype.kind in "UO" else sample.dtype
        value = value if dtype is object else graph.cast(value, dtype)
        graph.nodes.append(helper.make_node("Identity", [value], [name]))
        note = f"{wanted}, whose name an input has" if name != wanted else ""
        outputs.append(helper.make_tensor_value_info(name, type_of(dtype), [ROWS, *sample.shape[1:]], note))
    whole = helper.make_graph(graph.nodes, "fedsim", graph.inputs, outputs, graph.constants)
    opsets = [helper.make_opsetid("", OPSET), *(own for own in traced.opset_import if own.domain)]
    about = {"producer_name": "fedsim", "producer_version": __version__, "ir_version": traced.ir_version}
    return helper.make_model(whole, opset_imports=opsets, functions=traced.functions, **about)


def _run(content: bytes, feed: trial.Feed) -> list[NDArray[Any]]:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    session.run(None, {name: cells[:1] for name, cells in feed.items()})  # tracing may have assumed several rows
    return list(session.run(None, feed))


@contextmanager
def _refusing(predictor: Predictor, action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except CODE_FAILURES as error:
        fix = "Use fedsim predict, or a model in plain torch that does not branch on its inputs' values."
        if predictor.settings.runtime.precision == "float64" and "NOT_IMPLEMENTED" in str(error):
            fix = "onnxruntime has few layers in float64, so train with runtime.precision: float32."
        problem = describe(error.__cause__ or error).rstrip(".")
        raise InputError(
            f"{predictor.folder}: nothing was written, because {action} failed: {problem}. {fix}"
        ) from error


def _listed(heading: str, values: Any) -> list[str]:
    rows = [(heading, "type", "")]
    for value in values:
        tensor = value.type.tensor_type
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.elem_type), tensor.shape.dim
        axes = ", ".join(str(axis.dim_param or axis.dim_value) for axis in shape)
        name = value.name if value.name.isprintable() else repr(value.name)
        rows.append((name, f"{'string' if dtype.kind == 'O' else dtype.name}[{axes}]", value.doc_string))
    names, types = (max(len(row[column]) for row in rows) for column in (0, 1))
    return ["", *(f"  {name:<{names}}  {kind:<{types}}  {note}".rstrip() for name, kind, note in rows)]
