"""Reading a client's `penalty` as algebra. Many are a pull towards some weights plus a fixed slope, as proximal terms
and control variates are, and the optimiser can then add their gradient without autograd."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.parts import Weights
from fedsim.common.randomness import globals_position
from fedsim.core.client import Client, TrainJob
from fedsim.training.symbols import Linear, OtherKind, as_number, refuse


@dataclass(frozen=True)
class Quadratic:
    """The part of a penalty whose gradient at a tensor w is `pull * (w - anchor) + slope`. None stands for zeros."""

    pull: float = 0.0
    anchor: Tensor | None = None
    slope: Tensor | None = None


def quadratic_penalties(client: Client, jobs: Sequence[TrainJob]) -> list[dict[str, Quadratic]] | None:
    """Return each job's penalty as a `Quadratic` for each tensor, or None if any penalty is not of that form.

    The penalty runs on symbols instead of the weights, so it cannot depend on their values unnoticed.
    """
    symbols = cast(Weights, {name: _Shifted(name, like) for name, like in jobs[0].start.items()})
    found, position = list[dict[str, Quadratic]](), globals_position()
    for job, before in zip(jobs, [None, *jobs], strict=False):
        if before and _is_same(job.state, before.state) and _is_same(job.instruction, before.instruction):
            found.append(found[-1])
            continue
        try:
            penalty: Any = client.penalty(symbols, job.instruction, job.state)
        except (OtherKind, *CODE_FAILURES):
            return None
        if not (penalty is None or isinstance(penalty, _Total)):
            return None
        found.append({} if penalty is None else penalty.parts)
    return found if globals_position() == position else None  # a random penalty would differ at each step


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    return first is second or (type(first) in (int, float, str) and type(second) is type(first) and first == second)


_OPERATORS = {"add": "__add__", "sub": "__sub__", "mul": "__mul__"}


class _Symbol:
    """A symbolic value that supports a few operations, and refuses every other."""

    __getattr__ = __bool__ = __eq__ = refuse
    __array_ufunc__ = None  # so that a numpy number leaves a product to the symbol

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *others) = function.__name__, args
        if name == "norm" and not any((kwargs or {}).get(key) for key in ("keepdim", "out", "dtype")):
            return first.norm(kwargs["p"]) if kwargs.get("dim") is None else refuse()
        if kwargs:
            refuse()
        if name == "stack" and not others and all(isinstance(each, _Total) for each in first):
            return _Values(sum(first, _Total({})), len(first))
        if not isinstance(first, _Symbol):
            return getattr(others[0], f"__r{name.strip('_')}__")(first)
        return getattr(first, _OPERATORS.get(name, name))(*others)

    def __mul__(self, other: Any) -> Any:
        refuse()

    def __rmul__(self, other: Any) -> Any:
        return self * other

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / as_number(other))

    def __neg__(self) -> Any:
        return self * -1


class _Shifted(_Symbol):
    """`factor * (w - anchor)` for one tensor w."""

    def __init__(self, name: str, like: Tensor, factor: float = 1.0, anchor: Tensor | None = None) -> None:
        self._name, self._like, self._factor, self._anchor = name, like, factor, anchor
        self.shape, self.ndim, self.dtype, self.device = like.shape, like.ndim, like.dtype, like.device

    def __sub__(self, other: Any) -> "_Shifted":
        moved = self._fitting(other) if self._factor == 1 else self._fitting(other) / self._factor
        return _Shifted(self._name, self._like, self._factor, moved if self._anchor is None else self._anchor + moved)

    def __add__(self, other: Any) -> "_Shifted":
        if self._anchor is None or self._factor != 1:
            return self - -self._fitting(other)
        return _Shifted(self._name, self._like, 1.0, self._anchor - self._fitting(other))

    __radd__ = __add__

    def __rsub__(self, other: Any) -> "_Shifted":
        # Written out, so that the anchor of `anchor - w` stays the very tensor that it is.
        return _Shifted(self._name, self._like, -self._factor, (self - other)._anchor)

    def __mul__(self, other: Any) -> Any:
        if other is self:
            return self.square()
        if type(other) in (Tensor, Linear) and other.ndim:
            slope = self._fitting(other) if self._factor == 1 else self._fitting(other) * self._factor
            return _Values(_Total({self._name: Quadratic(slope=slope)}), self._like.numel())
        return _Shifted(self._name, self._like, self._factor * (as_number(other) or refuse()), self._anchor)

    def square(self) -> "_Values":
        return _Values(_Total({self._name: Quadratic(2 * self._factor**2, self._anchor)}), self._like.numel())

    def pow(self, exponent: Any) -> "_Values":
        return self.square() if as_number(exponent) == 2 else refuse()

    __pow__ = pow

    def norm(self, p: Any = 2) -> "_Norm":
        return _Norm(self) if p in (2, "fro") else refuse()

    def _fitting(self, other: Any) -> Tensor:
        fits = type(other) in (Tensor, Linear) and (other.shape, other.dtype) == (self.shape, self.dtype)
        return cast(Tensor, other) if fits else refuse()


class _Norm(_Symbol):
    def __init__(self, of: _Shifted) -> None:
        self._of = of

    def square(self) -> "_Total":
        return self._of.square().sum()

    def pow(self, exponent: Any) -> "_Total":
        return self._of.pow(exponent).sum()

    __pow__ = pow


class _Values(_Symbol):
    """A tensor of which only the sum is known."""

    def __init__(self, total: "_Total", count: int) -> None:
        self._total, self._count = total, count

    def __mul__(self, other: Any) -> "_Values":
        return _Values(self._total * other, self._count)

    def sum(self) -> "_Total":
        return self._total

    def mean(self) -> "_Total":
        return self._total * (1 / self._count)


class _Total(_Symbol):
    """A number: the sum of some parts, and of a constant that no gradient shows."""

    def __init__(self, parts: dict[str, Quadratic]) -> None:
        self.parts = parts

    def __add__(self, other: Any) -> "_Total":
        if not isinstance(other, _Total):
            as_number(other)
            return self
        parts = self.parts | other.parts
        for name in self.parts.keys() & other.parts.keys():
            square, linear = sorted((self.parts[name], other.parts[name]), key=lambda part: part.slope is not None)
            if square.slope is not None or linear.slope is None or linear.pull:
                refuse()
            parts[name] = replace(square, slope=linear.slope)
        return _Total(parts)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __mul__(self, other: Any) -> "_Total":
        factor = as_number(other)
        return _Total(
            {
                name: Quadratic(part.pull * factor, part.anchor, None if part.slope is None else part.slope * factor)
                for name, part in self.parts.items()
            }
        )
