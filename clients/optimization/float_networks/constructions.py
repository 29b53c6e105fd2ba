"""The network of one point. These constructions are ours; the paper proves that some exist for far more cases.

Unit 0 of every hidden layer after the first is the indicator: 1 at the point and 0 at any other float. It passes no
gradient, because it reads only units that rest at exactly 0, where torch takes ReLU's slope to be 0. A carrier is
active at the point alone, with a value so tiny that the output's rounding hides it, and with the slope that we choose.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedsim.clients.optimization.float_networks.network import Block
from fedsim.clients.optimization.float_networks.targets import Floats, RowError, Targets

_GAP_AT_ZERO = 2.0**-54
"""The true gap has no float32 reciprocal. No other admissible input is this close to 0."""
_UP, _DOWN = np.float32(np.inf), np.float32(-np.inf)


def compile_point(targets: Targets, rows: Sequence[int]) -> Block:
    """For the rows that share one input."""
    first, losses = rows[0], _distinct_losses(targets, rows)
    point, value = targets.inputs[first], float(targets.values[first])
    if len(losses) > 1:
        _check_losses(targets, losses)
    upstream = np.abs(targets.upstream[losses])
    gradients = targets.gradients[losses] * np.sign(targets.upstream[losses])[:, None]
    hidden = 8 * float((np.abs(gradients) * _gaps(point)[0]).sum(dtype=np.float64) / upstream[0]) if losses else 0.0
    if 0 < abs(value) < hidden:
        problem = f"is too small to hide this gradient in its rounding. Make it 0, or at least {hidden:.3g} in size."
        raise RowError(first, "value", problem)
    is_offset = value == 0 and gradients.size > 1
    if is_offset:
        value = 2.0 ** math.ceil(math.log2(max(hidden, 1)))
    if len(losses) > 1:
        block = _several_losses(point, value, gradients[:, 0], upstream)
    else:
        block = _one_loss(point, value, *(gradients[0], upstream[0]) if losses else (0 * point, np.float32(1)))
    return _less_its_value(block, value) if is_offset else block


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
    for row in losses:
        if abs(targets.gradients[row, 0]) * _gaps(point)[0][0] > 0.25:
            raise RowError(row, "gradient", "changes the value by over 1/4 from one float to the next. Rescale it.")


def _gaps(point: Floats) -> tuple[Floats, Floats]:
    """To the float below, and to the nearer neighbour. Both are powers of two."""
    below, above = point - np.nextafter(point, _DOWN), np.nextafter(point, _UP) - point
    at_zero = np.float32(_GAP_AT_ZERO)
    return np.where(point == 0, at_zero, below), np.where(point == 0, at_zero, np.minimum(below, above))


def _layer(weight: ArrayLike, bias: ArrayLike | None = None) -> tuple[Floats, Floats]:
    matrix = np.atleast_2d(np.asarray(weight, np.float32))
    return matrix, np.zeros(len(matrix), np.float32) if bias is None else np.asarray(bias, np.float32)


def _detectors(point: Floats, axes: Sequence[int], slopes: Floats) -> Block:
    """Two layers: how far each input lies above and below the point, and then the indicator and a carrier a slope."""
    (below, nearest), identity, size = _gaps(point), np.eye(len(point)), len(point)
    distances = _layer(np.vstack([identity, -identity, identity]), np.concatenate([-point, point, below - point]))
    away = np.concatenate([1 / nearest, 1 / nearest, 0 * point])
    weights, biases = [-away], [np.float32(1)]
    for axis, slope in zip(axes, slopes, strict=True):
        carrier = -(slope * below[axis]) * away
        carrier[axis::size] = -4 * slope, 0, slope
        weights.append(carrier)
        biases.append(-np.nextafter(slope * below[axis], _DOWN))
    return [distances, _layer(weights, biases)]


def _one_loss(point: Floats, value: float, gradient: Floats, upstream: np.float32) -> Block:
    inverse, size = np.float32(1) / upstream, np.abs(gradient)
    # A float times its rounded reciprocal is 1 or the float below 1, and the latter takes next(g) to g.
    slopes = np.where(size == 0, np.float32(1), size if upstream * inverse == 1 else np.nextafter(size, _UP))
    outgoing, block = np.sign(gradient) * inverse, _detectors(point, range(len(point)), slopes)
    carried = slopes[0] * _gaps(point)[0][0] + block[1][1][1]
    return [*block, _layer([np.float32(value) - outgoing[0] * carried if len(point) == 1 else value, *outgoing])]


def _several_losses(point: Floats, value: float, gradients: Floats, upstream: Floats) -> Block:
    """Going backward, a signal underflows to 0 unless the upstream gradient passes a threshold. Two make a band."""
    count, sizes = len(gradients), upstream.astype(np.float64)
    thresholds = np.concatenate([[0.9 * sizes[0]], (sizes[:-1] + sizes[1:]) / 2, [np.inf]])
    twins, bands = np.zeros((1 + 2 * count, 1 + count)), np.zeros((1 + count, 1 + 2 * count))
    twins[0, 0] = bands[0, 0] = 1
    for loss in range(count):
        pair = slice(1 + 2 * loss, 3 + 2 * loss)
        twins[pair, 1 + loss] = 2.0**100
        bands[1 + loss, pair] = 2.0**-50 / thresholds[loss], -(2.0**-50) / thresholds[loss + 1]
    slopes = np.float32(2.0**49) * np.where(gradients == 0, np.float32(1), np.abs(gradients))
    outgoing = [value, *(np.sign(gradients).astype(np.float64) * 2.0**-100)]
    return [*_detectors(point, [0] * count, slopes), _layer(twins), _layer(bands), _layer(outgoing)]


def _less_its_value(block: Block, value: float) -> Block:
    """Zero hides nothing in its rounding. So a larger value hides the carriers, and one more layer subtracts it."""
    (outgoing,) = block[-1][0]
    return [*block[:-1], _layer([np.eye(len(outgoing))[0], outgoing]), _layer([-value, 1])]
