"""The network of one point for ELU, GELU, Swish, sigmoid and tanh. These constructions are ours.

Libraries round these functions differently, so a unit that matters is only ever at one of three places where all
agree. Far below 0 it is *off*: a constant, with a slope of exactly 0. Far above 0 it is *on*: 1, or its argument. At
exactly 0 it *rests*: it is 0 or 1/2, and its slope is 1, 1/2 or 1/4.

Detectors are off at the point and nowhere else. The indicator, unit 0 of each later layer, reads them: it is on at the
point, and carries the value with no gradient. The carriers beside it rest at the point, so that the backward signal
goes through them and is only scaled by powers of two. At any other input, the detectors turn both off.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedsim.clients.optimization.float_networks.point import Block, Layer, Point, gap_below, layer
from fedsim.clients.optimization.float_networks.targets import Floats

_FAR = 256.0
"""All five are off at minus this."""
_ON = 64.0
_TINY = 2.0**-88
"""A weight by which a resting carrier adds less to the output than the rounding of any admissible value."""
_LEAST_FLOAT = 2.0**-149


class Smooth:
    def __init__(self, module: type[nn.Module], off: float, rest: float, slope: float, on: float) -> None:
        """The function's values when off, at rest and at 64, and its slope at rest."""
        self.module, self._off, self._rest, self._slope, self._on = module, off, rest, slope, on

    def block(self, point: Point) -> Block:
        layers, outgoing = self._several_losses(point) if len(point.upstream) > 1 else self._one_loss(point)
        value = np.float32(point.value) - outgoing * np.float32(self._rest)
        return [*layers, layer([value / self._on, outgoing])]

    def relay(self, width: int) -> Layer:
        return self._stage(np.eye(width - 1) / self._slope)

    def _one_loss(self, point: Point) -> tuple[Block, np.float32]:
        inverse, factors = point.factors()
        layers = self._detectors(point.input, np.diag(factors))
        lost = self._slope ** (len(layers) + 1)
        return [*layers, self._stage(np.full((1, len(factors)), 1 / _TINY / lost), self._off)], inverse * _TINY

    def _several_losses(self, point: Point) -> tuple[Block, np.float32]:
        """Going backward, one layer's signals underflow to whole multiples of the least float.

        Unit l of that layer gets 0 from the losses before l, and 1 from loss l. So the table of these whole numbers
        has an inverse of whole numbers, by which the layer below gives each loss's signal to its own carrier alone.
        """
        layers, outgoing = self._detectors(point.input, point.gradients), np.float32(2.0**-100)
        # A slope under 1 rounds the signal again. A tie goes to the even number, so 1/2 is lost and 3/2 becomes 2.
        least = {1: 0.5, 0.5: 1.5, 0.25: 2.5}[self._slope]
        weights = (least * _LEAST_FLOAT / (float(outgoing) * self._slope * point.thresholds())).astype(np.float32)
        counts = self._backward(self._backward(point.upstream * outgoing)[:, None] * weights) / np.float64(_LEAST_FLOAT)
        unmixing = np.linalg.inv(counts).round() if np.linalg.det(counts) else 0 * counts  # the compiler refuses that
        lost = self._slope ** (len(layers) + 1)
        first = self._stage(np.eye(len(weights)) * 2.0**49 / lost, self._off)
        return [*layers, first, self._stage(unmixing * 2.0**100), self._stage([weights])], outgoing

    def _backward(self, signal: Floats) -> Floats:
        """The backward signal after it passes through a resting unit."""
        with torch.enable_grad():
            resting = torch.zeros(signal.shape, requires_grad=True)
            return torch.autograd.grad(self.module()(resting), resting, torch.from_numpy(signal))[0].numpy()

    def _detectors(self, point: Floats, slopes: Floats) -> Block:
        """The layers up to the indicator and a carrier for each row of `slopes`, which has one slope at most."""
        size, identity = len(point), np.eye(len(point))
        gaps = np.concatenate([gap_below(-point), gap_below(point)]).astype(np.float64)
        sides, scales = np.vstack([identity, -identity]), 2 * _FAR / gaps
        if self._off != self._rest:
            # These rest at the point's neighbours, and so are off at the point.
            edges, after = sides @ point + gaps, []
        else:
            # GELU and Swish are 0 at rest as when off. So these rest at the point, and a second layer has the detector.
            edges, joined = sides @ point, np.zeros((size + 1, 3 * size))
            joined[:size, :size], joined[size, size:] = identity, 1
            after = [layer(joined, [*np.zeros(size), -_FAR])]
        first = layer(np.vstack([identity, sides * scales[:, None]]), np.concatenate([-point, -edges * scales]))
        count = 1 if after else 2 * size
        # A detector that is not off outweighs its carrier's other input, however far away that is.
        least = 1 if after else 2 * _FAR
        gates = np.array([2 * _FAR, *(least * _power_above(4 * max(abs(row).max(), 1)) for row in slopes)])
        reading = np.vstack([np.zeros(size), slopes])
        biases = gates * count * self._off - reading.sum(axis=1) * self._rest
        biases[0] += _ON + self._off
        return [first, *after, layer(np.hstack([reading, -np.outer(gates, np.ones(count))]), biases)]

    def _stage(self, mixing: ArrayLike, off: float = 0) -> Layer:
        """A layer whose carriers are `mixing` times those before. Away from the point it takes `off` to 0."""
        carriers: NDArray[np.float64] = np.asarray(mixing, np.float64)
        on = _ON + off if self._on == _ON else 1
        if self._rest:  # sigmoid is 0 only when it is off
            quiet = -_FAR
            gates = np.array([_power_above(_FAR + abs(row).sum()) for row in carriers])
        else:
            quiet, gates = 0, carriers.sum(axis=1) * off / (on - off)
        rise = (_ON - quiet) / (on - off)
        weight = np.block([[rise, np.zeros(carriers.shape[1])], [gates[:, None], carriers]])
        return layer(weight, [_ON - rise * on, *(-gates * on - carriers.sum(axis=1) * self._rest)])


def _power_above(number: float) -> float:
    return float(2.0 ** math.ceil(math.log2(number)))
