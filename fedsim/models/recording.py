"""What a network's `forward` does, as a list of operations that many clients can do together."""

import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.randomness import globals_position, keyed_globals
from fedsim.data.batch import leaves_of
from fedsim.models.modules import named_tensors
from fedsim.models.operations import Kind, Operation, Recording, Value, mapped

_POOLS = [f"{how}_pool{axes}d" for how in ("max", "avg", "adaptive_max", "adaptive_avg") for axes in (1, 2)]
_KINDS = {
    name: kind
    for kind, names in {
        Kind.ELEMENTWISE: "relu relu6 leaky_relu elu selu gelu silu mish tanh sigmoid softplus hardtanh hardswish "
        "hardsigmoid add sub mul div neg abs exp square pow clamp sin cos __rsub__ __rdiv__",
        Kind.BY_CHANNEL: " ".join(_POOLS),
        Kind.BY_ROW: "softmax log_softmax normalize cat stack mean sum amax transpose permute pad __getitem__",
        Kind.RESHAPE: "view reshape flatten unflatten squeeze unsqueeze contiguous",
        Kind.DROPOUT: "dropout dropout1d dropout2d",
        Kind.LINEAR: "linear",
        Kind.CONVOLUTION: "conv1d conv2d",
        Kind.EMBEDDING: "embedding",
        Kind.LAYER_NORM: "layer_norm",
        Kind.GROUP_NORM: "group_norm",
        Kind.BATCH_NORM: "batch_norm",
        Kind.RECURRENT: "lstm gru rnn_tanh rnn_relu",
        Kind.ATTENTION: "multi_head_attention_forward",
        Kind.ZEROS: "zeros new_zeros",
    }.items()
    for name in names.split()
}
_ARGUMENTS = {
    kind: names.split()
    for kind, names in {
        Kind.DROPOUT: "input p training inplace",
        Kind.LINEAR: "input weight bias",
        Kind.CONVOLUTION: "input weight bias stride padding dilation groups",
        Kind.EMBEDDING: "input weight",
        Kind.LAYER_NORM: "input normalized_shape weight bias eps",
        Kind.GROUP_NORM: "input num_groups weight bias eps",
        Kind.BATCH_NORM: "input running_mean running_var",
        Kind.RECURRENT: "input states matrices has_biases layers dropout training is_bidirectional batch_first",
        Kind.ATTENTION: " ".join(inspect.signature(nn.functional.multi_head_attention_forward).parameters),
    }.items()
}
_NOT_REPLAYED = "max_norm", "scale_grad_by_freq", "sparse", "bias_k", "add_zero_attn", "use_separate_proj_weight"
_STATISTICS = "running_mean", "running_var"
_LOOKS = frozenset({"size", "dim", "numel", "__len__", "__get__", "is_floating_point"})
_CASTS = frozenset({"float", "double", "long", "to"})


class _Unknown(Exception):
    """The network does something that a list of operations would not repeat."""


def record(module: nn.Module, names: Collection[str], row: Tensor, batch: int) -> Recording:
    """The operations of a pass in the present mode, or none unless all are known and the same for any batch.

    `names` are those of the tensors that each client has for itself.
    """
    layers, sizes = list(module.modules()), sorted({1, 2, 3, batch})
    if any(map(_has_hooks, layers)):
        return Recording()
    for layer in layers:
        if isinstance(layer, nn.RNNBase):  # it would otherwise renew its list of weights in the pass
            layer._update_flat_weights()
    attributes = [dict(vars(layer)) for layer in layers]
    try:
        with keyed_globals(0, "recording"), torch.enable_grad():
            position = globals_position()
            operations = _for_any_batch([_Recorder(module, names).run(row, rows) for rows in sizes], sizes, row)
            is_steady = globals_position() == position
    except CODE_FAILURES:
        is_steady = False
    for layer, before in zip(layers, attributes, strict=True):
        if vars(layer).keys() != before.keys() or any(vars(layer)[key] is not before[key] for key in before):
            vars(layer).clear()
            vars(layer).update(before)
            is_steady = False
    return Recording(operations if is_steady else ())


def _has_hooks(layer: nn.Module) -> bool:
    """Whether a layer has hooks, whose side effects a recording would not repeat."""
    return any(value for name, value in vars(layer).items() if name.endswith("_hooks"))


def _require(holds: object) -> None:
    if not holds:
        raise _Unknown


class _Recorder(TorchFunctionMode):
    """One pass. Its operations have their results' whole shapes, since it cannot show where the rows are."""

    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        self._module = module
        self._unused = {id(tensor): name for name, tensor in named_tensors(module).items() if name in names}
        self._known: dict[int, tuple[Tensor, int, int]] = {}
        """By id: the tensor, which keeps its id taken; its index; and its version when it was given that index."""
        self._operations: list[Operation] = []
        self._counter: dict[str, str] = {}
        """The count of batches that a BatchNorm has raised, until it normalises."""
        self._dtype = next(module.parameters()).dtype
        self._is_spoilt = False

    def run(self, row: Tensor, rows: int) -> list[Operation]:
        self._name(x := row.expand(rows, *row.shape).clone())
        with self:
            outputs = self._module(x)
        _require(self._operations and not (self._is_spoilt or self._counter))
        _require(self._index_of(outputs) == len(self._operations))
        return self._operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_spoilt, self._is_spoilt = self._is_spoilt, True  # in case the network's own code catches the exception
        result = self._follow(func, args, kwargs or {})
        self._is_spoilt = was_spoilt
        return result

    def _follow(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = function.__name__
        if name in _LOOKS or name in _CASTS:
            result = function(*arguments, **options)
            _require(not isinstance(result, Tensor) or result is arguments[0])
            return result
        if name == "add_" and id(arguments[0]) in self._unused and not arguments[0].is_floating_point():
            _require(arguments[1:] == (1,) and not (options or self._counter))
            self._counter = {"num_batches_tracked": self._unused.pop(id(arguments[0]))}
            return arguments[0]
        overwrites = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if overwrites else name
        _require(not (overwrites and id(arguments[0]) in self._unused))
        _require(name in _KINDS and torch.is_grad_enabled())  # an autograd.Function runs without gradients
        kind = _KINDS[name]
        named = dict(zip(_ARGUMENTS.get(kind, ()), arguments, strict=False)) | options
        details = self._layer(kind, dict(named)) if kind in _ARGUMENTS else self._call(kind, arguments, options)
        result = _without_effects(kind, function, arguments, options, named)
        function = getattr(Tensor, name) if overwrites and kind is not Kind.DROPOUT else function
        first, *further = result if kind in (Kind.RECURRENT, Kind.ATTENTION) else [result]
        _require(isinstance(first, Tensor))
        self._add(Operation(kind, function, name, tuple(first.shape), **details), first)
        index = len(self._operations)
        for number, each in enumerate(further):
            if each is not None:
                self._add(Operation(Kind.FURTHER_RESULT, function, name, tuple(each.shape), (index,), (number,)), each)
        return result

    def _call(self, kind: Kind, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """Describe a call of a function that has no weights."""
        _require(options.get("out") is None)
        if kind is Kind.ZEROS:
            return {}
        if kind is Kind.RESHAPE:
            return {"inputs": (self._index_of(arguments[0]),)}
        tensors = [item for item in leaves_of((arguments, options)) if isinstance(item, Tensor)]
        indices = {id(tensor): self._index_of(tensor) for tensor in tensors if id(tensor) in self._known}
        if others := [tensor for tensor in tensors if id(tensor) not in indices]:
            _require(kind is Kind.ELEMENTWISE and len(tensors) == 2 and indices)
            indices[id(others[0])] = self._parameter(others[0], beside=next(iter(indices.values())))
        given = mapped(
            lambda item: Value(indices[id(item)]) if isinstance(item, Tensor) else item, (arguments, options)
        )
        apart = {"inplace": False} if "inplace" in options else {}  # an earlier value may be needed again
        return {"inputs": tuple(indices.values()), "arguments": given[0], "options": given[1] | apart}

    def _layer(self, kind: Kind, named: dict[str, Any]) -> dict[str, Any]:
        _require(not any(named.get(option) for option in _NOT_REPLAYED) and named.get("max_norm") is None)
        tensors = {}
        if kind is Kind.ATTENTION:
            _require(named.pop("key") is named["query"] is named.pop("value"))
            inputs = [named.pop("query")]
        elif kind is Kind.RECURRENT:
            inputs = [named.pop("input"), *leaves_of(named.pop("states"))]
            named |= {str(number): matrix for number, matrix in enumerate(named.pop("matrices"))}
            _require(len({state.shape for state in inputs[1:]}) == 1)  # they differ in an LSTM with projections
        else:
            inputs = [named.pop("input")]
        if kind is Kind.BATCH_NORM:
            _require(all(id(named[role]) in self._unused for role in _STATISTICS))
            tensors, self._counter = self._counter, {}
            tensors |= {role: self._unused.pop(id(named.pop(role))) for role in _STATISTICS}
        tensors |= {role: self._weight(value) for role, value in named.items() if isinstance(value, Tensor)}
        _require(not any(role.endswith("_mask") or role.startswith("static_") for role in tensors))
        options = {key: value for key, value in named.items() if key not in (*tensors, "weight", "bias")}
        return {"inputs": tuple(map(self._index_of, inputs)), "options": options, "tensors": tensors}

    def _parameter(self, tensor: Tensor, beside: int) -> int:
        """Record a parameter, broadcast to the shape of the value with the index `beside`."""
        like = next(value for value, index, _ in self._known.values() if index == beside)
        shape, tensors = tuple(tensor.expand(like.shape).shape), {"weight": self._weight(tensor)}
        self._operations.append(Operation(Kind.PARAMETER, Tensor.expand, "expand", shape, tensors=tensors))
        return len(self._operations)

    def _add(self, operation: Operation, result: Tensor) -> None:
        _require(result.dtype == self._dtype or (result.dtype == torch.int64 and operation.kind is not Kind.ZEROS))
        self._operations.append(operation)
        self._name(result)

    def _name(self, tensor: Tensor) -> None:
        self._known[id(tensor)] = tensor, len(self._operations), tensor._version

    def _index_of(self, tensor: Any) -> int:
        _, index, version = self._known.get(id(tensor), (None, 0, None))
        _require(version is not None and version == tensor._version)  # no constant, nor changed through another view
        return index

    def _weight(self, tensor: Tensor) -> str:
        _require(id(tensor) in self._unused and tensor.requires_grad)  # not frozen, tied or computed
        return self._unused.pop(id(tensor))


def _without_effects(
    kind: Kind, function: Any, arguments: tuple[Any, ...], options: dict[str, Any], named: dict[str, Any]
) -> Any:
    """Compute a result of the right shape, without drawing random numbers or updating statistics."""
    if kind is Kind.DROPOUT and (named.get("inplace") or function.__name__.endswith("_")):
        return arguments[0].mul_(1)
    if kind in (Kind.DROPOUT, Kind.BATCH_NORM):
        return arguments[0].clone()
    if kind is Kind.RECURRENT:
        return function(*(named | {"dropout": 0.0}).values())
    return function(**named | {"dropout_p": 0.0}) if kind is Kind.ATTENTION else function(*arguments, **options)


def _for_any_batch(passes: Sequence[list[Operation]], sizes: list[int], row: Tensor) -> list[Operation]:
    """The passes must differ in nothing but one axis of each value, which is where its rows are."""
    operations: list[Operation] = []
    shapes, axes = [tuple(row.shape)], [0]
    for versions in zip(*passes, strict=True):
        first, lengths = versions[0], list(zip(*(one.shape for one in versions), strict=True))
        _require(all(replace(one, shape=first.shape) == first for one in versions))
        (axis,) = (axis for axis, each in enumerate(lengths) if len(set(each)) > 1)
        _require(list(lengths[axis]) == sizes)
        shape, row_axes = first.shape[:axis] + first.shape[axis + 1 :], (*(axes[each] for each in first.inputs), axis)
        operation, given = replace(first, shape=shape, row_axes=row_axes), [shapes[index] for index in first.inputs]
        if operation.kind is Kind.ELEMENTWISE and (set(given) != {shape} or len(set(row_axes)) > 1):
            operation = replace(operation, kind=Kind.BY_ROW)
        _require(_keeps_rows_apart(operation, given, max(sizes)))
        operations.append(operation)
        shapes.append(shape)
        axes.append(axis)
    _require(axes[-1] == 0)
    return operations


def _keeps_rows_apart(operation: Operation, shapes: list[tuple[int, ...]], most_rows: int) -> bool:
    """Whether an operation treats the rows as separate examples. `shapes` are those of one row of each input."""
    axes, rank, options = operation.row_axes, len(operation.shape) + 1, operation.options
    match operation.kind:
        case Kind.DROPOUT if operation.name == "dropout":
            return True
        case Kind.BY_CHANNEL | Kind.CONVOLUTION | Kind.DROPOUT:  # each would read too few axes as one image
            return not any(axes) and rank == int(operation.name[-2]) + 2
        case Kind.GROUP_NORM | Kind.BATCH_NORM:
            return not any(axes)
        case Kind.LAYER_NORM:
            return axes[0] < rank - len(options["normalized_shape"])
        case Kind.LINEAR:
            return axes[0] < rank - 1
        case Kind.RESHAPE:
            return math.prod(shapes[0][: axes[0]]) == math.prod(operation.shape[: axes[1]])
        case Kind.RECURRENT:
            return rank == 3 and axes[0] == (0 if options["batch_first"] else 1) and set(axes[1:-1]) == {1}
        case Kind.ATTENTION:
            return rank == 3 and axes[0] == 1
        case Kind.BY_ROW:
            return _acts_by_row(operation, shapes, most_rows)
    return True


def _acts_by_row(operation: Operation, shapes: list[tuple[int, ...]], most_rows: int) -> bool:
    """Test on random values that rows stay independent, using more rows than any recorded pass had."""
    draws, rows = torch.Generator().manual_seed(0), 2 * most_rows + 3
    values = {
        index: torch.rand(rows, *shape, generator=draws, dtype=torch.float64)
        for index, shape in zip(operation.inputs, shapes, strict=True)
    }
    whole, last = operation.apply(values), operation.apply({index: value[-1:] for index, value in values.items()})
    fits = whole.shape == (rows, *operation.shape) and last.shape == whole[-1:].shape
    return fits and torch.allclose(whole[-1:], last)
