"""What a table asks of one input, and what the constructions of its network share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedsim.clients.optimization.float_networks.targets import Floats, RowError, Targets

Layer = tuple[Floats, Floats]
"""The weight and the bias of a linear layer."""
Block = list[Layer]
"""The network of one point. Its first units are x - point, one for each input."""

UP, DOWN = np.float32(np.inf), np.float32(-np.inf)
_GAP_AT_ZERO = 2.0**-54
"""The true gap has no float32 reciprocal. No other admissible input is this close to 0."""


@dataclass(frozen=True)
class Point:
    """The rows that share one input. It has a loss for each size of upstream gradient above 0, in rising order."""

    input: Floats
    value: float
    gradients: Floats
    """(losses, inputs), for a positive upstream gradient."""
    upstream: Floats
    first_row: int
    loss_rows: list[int]

    @classmethod
    def of(cls, targets: Targets, rows: Sequence[int]) -> "Point":
        first, losses = rows[0], _distinct_losses(targets, rows)
        if len(losses) > 1:
            _check_losses(targets, losses)
        gradients = targets.gradients[losses] * np.sign(targets.upstream[losses])[:, None]
        upstream = np.abs(targets.upstream[losses])
        if not losses:
            gradients, upstream = np.zeros_like(targets.gradients[:1]), np.ones(1, np.float32)
        return cls(targets.inputs[first], float(targets.values[first]), gradients, upstream, first, losses)

    def thresholds(self) -> NDArray[np.float64]:
        """For each loss, a size of upstream gradient that it passes and the loss before it does not."""
        sizes = self.upstream.astype(np.float64)
        return np.concatenate([[0.9 * sizes[0]], (sizes[:-1] + sizes[1:]) / 2])

    def factors(self) -> tuple[np.float32, Floats]:
        """For one loss: a first factor, and a second for each input, that take its upstream to its gradient."""
        (gradient,), (upstream,) = self.gradients, self.upstream
        inverse = np.float32(1) / upstream
        # A float times its rounded reciprocal is 1 or the float below 1, and the latter takes next(g) to g.
        is_whole = upstream * inverse == 1
        return inverse, gradient if is_whole else np.sign(gradient) * np.nextafter(np.abs(gradient), UP)


class Construction(Protocol):
    """How a point's network is built from one activation."""

    module: type[nn.Module]

    def block(self, point: Point) -> Block:
        """Build a point's network. At any other input, its last hidden units are 0 and pass no gradient."""

    def relay(self, width: int) -> Layer:
        """A hidden layer that repeats a block's last one, both forward and backward."""


def gap_below(point: Floats) -> Floats:
    """The distance from each number to the next float below it, which is a power of two."""
    return np.where(point == 0, np.float32(_GAP_AT_ZERO), point - np.nextafter(point, DOWN))


def layer(weight: ArrayLike, bias: ArrayLike | None = None) -> Layer:
    matrix = np.atleast_2d(np.asarray(weight, np.float32))
    return matrix, np.zeros(len(matrix), np.float32) if bias is None else np.asarray(bias, np.float32)


def _distinct_losses(targets: Targets, rows: Sequence[int]) -> list[int]:
    """A row for each size of upstream gradient above 0, in rising order. A network's gradient is odd in it."""
    losses: dict[float, int] = {}
    for row in rows:
        upstream, gradient = targets.upstream[row], targets.gradients[row]
        if targets.values[row] != targets.values[rows[0]]:
            raise RowError(row, "value", "differs from that of an earlier row with the same float32 input. Keep one.")
        if upstream == 0 and gradient.any():
            raise RowError(row, "upstream", "is 0, which makes every gradient 0. Change it, or make the gradient 0.")
        other = losses.setdefault(abs(float(upstream)), row)
        for axis in np.flatnonzero(
            gradient * np.sign(upstream) != targets.gradients[other] * np.sign(targets.upstream[other])
        ):
            problem = "contradicts an earlier row with the same float32 input and size of upstream. Keep one."
            raise RowError(row, "gradient", problem, int(axis))
    return [losses[size] for size in sorted(losses) if size]


def _check_losses(targets: Targets, losses: list[int]) -> None:
    sizes, point = np.abs(targets.upstream[losses]).astype(np.float64), targets.inputs[losses[0]]
    if len(point) > 1:
        raise RowError(losses[1], "upstream", "is a second loss at this point, which needs a single input. Keep one.")
    if not 2**-10 <= sizes[0] <= 2**10:
        raise RowError(losses[0], "upstream", "is the least at its point, and must be from 2^-10 to 2^10. Rescale it.")
    for row, before, size in zip(losses[1:], sizes, sizes[1:], strict=False):
        if not 1.01 * before <= size < 2.7 * sizes[0]:
            problem = (
                "must be 1% larger than the next below it at this point, and under 2.7 times the least. Change it."
            )
            raise RowError(row, "upstream", problem)
