"""The ReLU network of one point. These constructions are ours; the paper proves that some exist for far more cases.

Unit 0 of every hidden layer after the first is the indicator: 1 at the point and 0 at any other float. It passes no
gradient, because it reads only units that rest at exactly 0, where torch takes ReLU's slope to be 0. A carrier is
active at the point alone, with a value so tiny that the output's rounding hides it, and with the slope that we choose.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from fedsim.clients.optimization.float_networks.point import DOWN, Block, Layer, Point, gap_below, layer
from fedsim.clients.optimization.float_networks.targets import Floats, RowError


class Relu:
    module: type[nn.Module] = nn.ReLU

    def block(self, point: Point) -> Block:
        value = point.value
        hidden = 8 * float((np.abs(point.gradients) * gap_below(point.input)).sum(dtype=np.float64) / point.upstream[0])
        if 0 < abs(value) < hidden:
            problem = (
                f"is too small to hide this gradient in its rounding. Make it 0, or at least {hidden:.3g} in size."
            )
            raise RowError(point.first_row, "value", problem)
        is_offset = value == 0 and point.gradients.size > 1 and bool(point.loss_rows)
        if is_offset:
            value = 2.0 ** math.ceil(math.log2(max(hidden, 1)))
        block = _several_losses(point, value) if len(point.upstream) > 1 else _one_loss(point, value)
        return _less_its_value(block, value) if is_offset else block

    def relay(self, width: int) -> Layer:
        """No activation is negative, so an identity and a ReLU change neither it nor its gradient."""
        return layer(np.eye(width))


def _detectors(point: Floats, axes: Sequence[int], slopes: Floats) -> Block:
    """Two layers: how far each input lies above and below the point, and then the indicator and a carrier a slope."""
    below, identity, size = gap_below(point), np.eye(len(point)), len(point)
    nearest = np.minimum(below, gap_below(-point))
    distances = layer(np.vstack([identity, -identity, identity]), np.concatenate([-point, point, below - point]))
    away = np.concatenate([1 / nearest, 1 / nearest, 0 * point])
    weights, biases = [-away], [np.float32(1)]
    for axis, slope in zip(axes, slopes, strict=True):
        carrier = -(slope * below[axis]) * away
        carrier[axis::size] = -4 * slope, 0, slope
        weights.append(carrier)
        biases.append(-np.nextafter(slope * below[axis], DOWN))
    return [distances, layer(weights, biases)]


def _one_loss(point: Point, value: float) -> Block:
    inverse, factors = point.factors()
    slopes = np.where(factors == 0, np.float32(1), np.abs(factors))
    outgoing, block = np.sign(factors) * inverse, _detectors(point.input, range(len(slopes)), slopes)
    carried = slopes[0] * gap_below(point.input)[0] + block[1][1][1]
    return [*block, layer([np.float32(value) - outgoing[0] * carried if len(slopes) == 1 else value, *outgoing])]


def _several_losses(point: Point, value: float) -> Block:
    """Going backward, a signal underflows to 0 unless the upstream gradient passes a threshold. Two make a band."""
    gradients, thresholds, count = point.gradients[:, 0], [*point.thresholds(), np.inf], len(point.upstream)
    for row, gradient in zip(point.loss_rows, gradients, strict=True):
        if abs(gradient) * gap_below(point.input)[0] > 0.25:
            raise RowError(row, "gradient", "changes the value by over 1/4 from one float to the next. Rescale it.")
    twins, bands = np.zeros((1 + 2 * count, 1 + count)), np.zeros((1 + count, 1 + 2 * count))
    twins[0, 0] = bands[0, 0] = 1
    for loss in range(count):
        pair = slice(1 + 2 * loss, 3 + 2 * loss)
        twins[pair, 1 + loss] = 2.0**100
        bands[1 + loss, pair] = 2.0**-50 / thresholds[loss], -(2.0**-50) / thresholds[loss + 1]
    slopes = np.float32(2.0**49) * np.where(gradients == 0, np.float32(1), np.abs(gradients))
    outgoing = [value, *(np.sign(gradients).astype(np.float64) * 2.0**-100)]
    return [*_detectors(point.input, [0] * count, slopes), layer(twins), layer(bands), layer(outgoing)]


def _less_its_value(block: Block, value: float) -> Block:
    """Zero hides nothing in its rounding. So a larger value hides the carriers, and one more layer subtracts it."""
    (outgoing,) = block[-1][0]
    return [*block[:-1], layer([np.eye(len(outgoing))[0], outgoing]), layer([-value, 1])]
