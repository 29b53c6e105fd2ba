"""What a network's `forward` does, as a list of operations that treat every row on its own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.randomness import globals_position, keyed_globals


class Kind(Enum):
    ELEMENTWISE = auto()
    BY_CHANNEL = auto()
    BY_ROW = auto()
    RESHAPE = auto()
    LINEAR = auto()
    CONVOLUTION = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()


_POOLS = [f"{how}_pool{axes}d" for how in ("max", "avg", "adaptive_max", "adaptive_avg") for axes in (1, 2)]
_KINDS = {
    name: kind
    for kind, names in {
        Kind.ELEMENTWISE: "relu relu6 leaky_relu elu selu gelu silu mish tanh sigmoid softplus hardtanh hardswish "
        "hardsigmoid dropout add sub mul div neg abs exp square pow clamp sin cos __rsub__ __rdiv__",
        Kind.BY_CHANNEL: " ".join([*_POOLS, "dropout1d", "dropout2d"]),
        Kind.BY_ROW: "softmax log_softmax normalize cat stack mean sum amax transpose permute pad __getitem__",
        Kind.RESHAPE: "view reshape flatten unflatten squeeze unsqueeze contiguous",
        Kind.LINEAR: "linear",
        Kind.CONVOLUTION: "conv1d conv2d",
        Kind.LAYER_NORM: "layer_norm",
        Kind.GROUP_NORM: "group_norm",
    }.items()
    for name in names.split()
}
_ARGUMENTS = {
    Kind.LINEAR: ("input", "weight", "bias"),
    Kind.CONVOLUTION: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    Kind.LAYER_NORM: ("input", "normalized_shape", "weight", "bias", "eps"),
    Kind.GROUP_NORM: ("input", "num_groups", "weight", "bias", "eps"),
}
_LOOKS = frozenset({"size", "dim", "numel", "__len__", "__get__", "is_floating_point"})
_CASTS = frozenset({"float", "double", "to"})


@dataclass(frozen=True)
class Value:
    """The result of the operation at this place, counted from 1. The network's input is 0."""

    place: int


@dataclass(frozen=True)
class Operation:
    kind: Kind
    function: Callable[..., Tensor] = field(compare=False)
    name: str
    shape: tuple[int, ...]
    """Of one row of its result."""
    inputs: tuple[int, ...]
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    weight: str | None = None
    bias: str | None = None

    def apply(self, values: Mapping[int, Tensor]) -> Tensor:
        def filled(item: Any) -> Any:
            return values[item.place] if isinstance(item, Value) else item

        return self.function(*_mapped(filled, self.arguments), **_mapped(filled, self.options))

    def reading(self, index: int) -> "Operation":
        """An operation of one input, given another."""
        arguments, options = _mapped(
            lambda item: Value(index) if isinstance(item, Value) else item, (self.arguments, self.options)
        )
        return replace(self, inputs=(index,), arguments=arguments, options=options)


class _Unknown(Exception):
    """The network does something that a list of operations would not repeat."""


def record(module: nn.Module, trained: Collection[str], row: Tensor, batch: int) -> list[Operation] | None:
    """The operations of a pass in the present mode, or None if they are not all known and the same for any batch."""
    layers = list(module.modules())
    if not row.is_floating_point() or any(map(_has_hooks, layers)):
        return None
    attributes = [dict(vars(layer)) for layer in layers]
    try:
        with keyed_globals(0, "recording"), torch.enable_grad():
            position = globals_position()
            first, *others = (_Recorder(module, trained).run(row, rows) for rows in sorted({1, 2, 3, batch}))
            is_steady = globals_position() == position and all(other == first for other in others)
    except (_Unknown, *CODE_FAILURES):
        is_steady = False
    for layer, before in zip(layers, attributes, strict=True):
        if vars(layer).keys() != before.keys() or any(vars(layer)[key] is not before[key] for key in before):
            vars(layer).clear()
            vars(layer).update(before)
            is_steady = False
    return first if is_steady else None


def _has_hooks(layer: nn.Module) -> bool:
    """A hook may be there for what it does besides computing."""
    return any(value for name, value in vars(layer).items() if name.endswith("_hooks"))


class _Recorder(TorchFunctionMode):
    def __init__(self, module: nn.Module, trained: Collection[str]) -> None:
        self._module = module
        self._unused = {id(tensor): name for name, tensor in module.named_parameters() if name in trained}
        self._known: dict[int, tuple[Tensor, int, int]] = {}
        """By id: the tensor, which keeps its id taken; its place; and its version when it was given that place."""
        self._operations: list[Operation] = []
        self._rows = 0
        self._is_spoilt = False

    def run(self, row: Tensor, rows: int) -> list[Operation]:
        x, self._rows = row.expand(rows, *row.shape).clone(), rows
        self._name(x)
        with self:
            outputs = self._module(x)
        if self._is_spoilt or not self._operations or self._value(outputs) != Value(len(self._operations)):
            raise _Unknown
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
            if isinstance(result, Tensor) and result is not arguments[0]:
                raise _Unknown
            return result
        overwrites = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if overwrites else name
        if name not in _KINDS or not torch.is_grad_enabled():  # an autograd.Function runs without gradients
            raise _Unknown
        kind, details = _KINDS[name], self._details(_KINDS[name], arguments, options)
        # Whether a value is dropped does not matter here, and drawing would look like the network's own draw.
        is_random = name.startswith("dropout")
        result = arguments[0].clone() if is_random else function(*arguments, **options)
        if is_random and options.get("inplace"):
            result = arguments[0].copy_(result)
        if not isinstance(result, Tensor) or result.shape[:1] != (self._rows,) or result.dtype != self._dtype:
            raise _Unknown
        function = getattr(Tensor, name) if overwrites else function
        operation = Operation(kind, function, name, tuple(result.shape[1:]), **details)
        operands = {place: tensor for tensor, place, _ in self._known.values() if place in operation.inputs}
        if kind is Kind.ELEMENTWISE and any(tensor.shape != result.shape for tensor in operands.values()):
            operation = replace(operation, kind=Kind.BY_ROW)
        if not _keeps_rows_apart(operation, operands):
            raise _Unknown
        self._operations.append(operation)
        self._name(result)
        return result

    def _details(self, kind: Kind, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        if kind is Kind.RESHAPE:
            return {"inputs": (self._value(arguments[0]).place,)}
        if kind in _ARGUMENTS:
            named = dict(zip(_ARGUMENTS[kind], arguments, strict=False)) | options
            inputs = (self._value(named.pop("input")).place,)
            weights = {role: self._weight(named.pop(role, None)) for role in ("weight", "bias")}
            return {"inputs": inputs, "options": named, **weights}
        if "out" in options and options["out"] is not None:
            raise _Unknown
        given = _mapped(lambda item: self._value(item) if isinstance(item, Tensor) else item, (arguments, options))
        places = dict.fromkeys(item.place for item in _leaves(given) if isinstance(item, Value))
        apart = {"inplace": False} if "inplace" in options else {}  # an earlier value may be needed again
        return {"inputs": tuple(places), "arguments": given[0], "options": given[1] | apart}

    def _name(self, tensor: Tensor) -> None:
        self._known[id(tensor)] = tensor, len(self._operations), tensor._version
        self._dtype = tensor.dtype

    def _value(self, tensor: Any) -> Value:
        _, place, version = self._known.get(id(tensor), (None, 0, None))
        if version is None or version != tensor._version:  # a constant, or changed through another view of it
            raise _Unknown
        return Value(place)

    def _weight(self, tensor: Tensor | None) -> str | None:
        if tensor is not None and id(tensor) not in self._unused:  # frozen, tied or computed
            raise _Unknown
        return None if tensor is None else self._unused.pop(id(tensor))


def _keeps_rows_apart(operation: Operation, operands: Mapping[int, Tensor]) -> bool:
    """A pool or a convolution would read three axes as one image. Anything by row is tried on random values."""
    ranks = {tensor.ndim for tensor in operands.values()}
    if operation.kind in (Kind.BY_CHANNEL, Kind.CONVOLUTION):
        return ranks == {int(operation.name[-2]) + 2}
    if operation.kind is Kind.LAYER_NORM:
        return len(operation.options["normalized_shape"]) <= len(operation.shape)
    if operation.kind is Kind.LINEAR:
        return 1 not in ranks
    if operation.kind is not Kind.BY_ROW:
        return True
    draws = torch.Generator().manual_seed(0)
    # More rows than any recording has, since the rows of many clients will go through it together.
    values = {
        place: torch.rand(2 * len(tensor) + 3, *tensor.shape[1:], generator=draws, dtype=torch.float64)
        for place, tensor in operands.items()
    }
    whole, last = operation.apply(values), operation.apply({place: value[-1:] for place, value in values.items()})
    fits = whole.shape == (len(next(iter(values.values()))), *operation.shape) and last.shape == whole[-1:].shape
    return fits and torch.allclose(whole[-1:], last)


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _mapped(function, value) for key, value in item.items()}
    return (
        type(item)([_mapped(function, value) for value in item]) if isinstance(item, list | tuple) else function(item)
    )


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, dict | list | tuple):
        for value in item.values() if isinstance(item, dict) else item:
            yield from _leaves(value)
    else:
        yield item
