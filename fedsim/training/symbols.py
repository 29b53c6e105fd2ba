"""Tensors without values, on which a client's hooks run to show what they compute."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

Factors = Mapping[int | str, float]
"""A sum of multiples of some tensors: the factor on each, by the key that its symbol was given."""

_CANCELLED = 1e-13


class OtherKind(BaseException):
    """Raised when a hook does what its symbols cannot follow. It is no Exception, so the hook cannot catch it."""


def refuse(*_: object, **__: object) -> NoReturn:
    raise OtherKind


def as_number(value: object) -> float:
    is_number = isinstance(value, int | float) or (type(value) is Tensor and not (value.ndim or value.requires_grad))
    return float(cast(float, value)) if is_number else refuse()


def added(first: Factors, second: Factors, factor: float = 1.0) -> Factors:
    """`first + factor * second`. A term that cancels up to rounding is left out, so its tensor is never read."""
    total = dict(first)
    for key, value in second.items():
        before = total.pop(key, 0.0)
        if not math.isfinite(after := before + factor * value):
            refuse()
        if abs(after) > _CANCELLED * abs(before):
            total[key] = after
    return total


class Linear(Tensor):
    """A sum of multiples of other symbols. It can be added, scaled and copied, also in place, and refuses the rest.

    It is a Tensor, so that code which sorts values by their type treats it as the tensor that it stands for.
    """

    factors: Factors
    like: Tensor
    """A real tensor of its shape and dtype."""

    @classmethod
    def of(cls, factors: Factors, like: Tensor) -> "Linear":
        symbol = torch.empty(0, device="meta").as_subclass(cls)
        symbol.factors, symbol.like = factors, like
        return symbol

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a symbol of another kind knows what to do
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        symbol = args[0] if args and isinstance(args[0], Linear) else refuse()
        if name in _OF_THE_FORM:
            return function(symbol.like, *args[1:], **kwargs or {})
        factors = _RULES.get(name.strip("_"), refuse)(*args, **kwargs or {})
        if factors is None:
            return symbol
        if name.endswith("_") and not name.endswith("__"):
            symbol.factors = factors
            return symbol
        return Linear.of(factors, symbol.like)


def _sum(first: Linear, second: object, *, alpha: object = 1) -> Factors:
    is_alike = isinstance(second, Linear) and (first.shape, first.dtype) == (second.shape, second.dtype)
    return added(first.factors, cast(Linear, second).factors, as_number(alpha)) if is_alike else refuse()


def _scaled(symbol: Linear, factor: object) -> Factors:
    # Integers would round, and a factor could change their dtype.
    return added({}, symbol.factors, as_number(factor)) if symbol.is_floating_point() else refuse()


def _converted(symbol: Linear, *arguments: Any, copy: bool = False) -> Factors | None:
    empty = symbol.like.new_empty(0)
    if any(isinstance(each, Tensor) for each in arguments) or empty.to(*arguments) is not empty:
        refuse()
    return symbol.factors if copy else None


_OF_THE_FORM = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "requires_grad", "is_sparse", "is_floating_point"}
)
_RULES: dict[str, Callable[..., Factors | None]] = {
    "add": _sum,
    "sub": lambda first, second, *, alpha=1: _sum(first, second, alpha=-as_number(alpha)),
    "mul": _scaled,
    "div": lambda symbol, divisor: _scaled(symbol, 1 / as_number(divisor)),
    "neg": lambda symbol: _scaled(symbol, -1),
    "zeros_like": lambda symbol: {},
    "clone": lambda symbol, memory_format=None: symbol.factors,
    "detach": lambda symbol: None,
    "to": _converted,
}
"""Each gives the result's factors, or None where the result is the very same tensor."""
