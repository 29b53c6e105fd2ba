"""A linear model that imitates a network on one site's inputs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from fedsim.clients.explaining.tables import Array, Inputs

_POWER_ROWS, _POWER_STEPS = 256, 6
_SPARSE_SHARE, _SPARSE_WIDTH = 0.05, 1000
"""Wide rows with few inputs set, such as words, are multiplied many times as fast in sparse form."""


@dataclass(frozen=True)
class Fitting:
    temperature: float = 3.0
    l1: float = 1e-4
    steps: int = 100
    batch_size: int = 64
    lr: float | Literal["auto"] = "auto"


@dataclass(frozen=True)
class Surrogate:
    weights: Array
    """(classes, inputs)"""
    bias: Array

    def __call__(self, x: Inputs) -> Array:
        outputs: Array = x @ self.weights.T + self.bias
        return outputs


def softmax(scores: Array, axis: int = 1) -> Array:
    shares: Array = np.exp(scores - scores.max(axis=axis, keepdims=True))
    shares /= shares.sum(axis=axis, keepdims=True)
    return shares


class _Centred:
    """Rows minus a mean. Sparse ones stay sparse, and the mean is taken off in each product."""

    def __init__(self, rows: Inputs, mean: Array) -> None:
        is_dense = isinstance(rows, np.ndarray)
        self._rows = rows - mean if is_dense else rows
        self._mean: Array | None = None if is_dense else mean
        self._columns = self._rows.T

    def outputs(self, weights: Array) -> Array:
        """W x^T"""
        products: Array = weights @ self._columns if self._mean is None else (self._rows @ weights.T).T
        return products if self._mean is None else products - (weights @ self._mean)[:, None]

    def sums(self, errors: Array) -> Array:
        """errors x"""
        products: Array = errors @ self._rows if self._mean is None else (self._columns @ errors.T).T
        return products if self._mean is None else products - errors.sum(axis=1, keepdims=True) * self._mean


def fit_surrogate(x: Inputs, teacher: Array, fitting: Fitting) -> Surrogate:
    """SGD from zero on mean(max_c p_c KL(p || q)) + l1 sum |W|, where p and q are softmaxes at the temperature.

    A teacher of one output is a regression, and its loss is half the squared error. The batches are consecutive
    rows, so shuffle them first. The gradient is written out, because autograd would cost five times the arithmetic.
    """
    width, is_regression = x.shape[1], teacher.shape[1] == 1
    temperature = 1 if is_regression else fitting.temperature
    x, used = _compact(x)
    # Without centring, a column that is constant at this site would act as a second bias, and look important.
    mean, teacher = x.mean(axis=0, dtype=np.float64).astype(x.dtype), teacher.astype(x.dtype)
    targets = teacher if is_regression else softmax(teacher / temperature)
    emphasis = np.ones_like(teacher) if is_regression else targets.max(axis=1, keepdims=True) / temperature
    lr = fitting.lr
    if lr == "auto":  # a softmax's curvature is at most 1 / 2
        lr = (1 if is_regression else 2) * temperature**2 / _curvature(x, mean, fitting.batch_size)
    count = -(-len(teacher) // fitting.batch_size)
    edges = [len(teacher) * number // count for number in range(count + 1)]
    # The loop holds W / T and puts the classes first, which spares numpy work in every step.
    batches = [
        (_Centred(x[a:b], mean), targets[a:b].T.copy(), emphasis[a:b].T * (lr / temperature / (b - a)))
        for a, b in pairwise(edges)
    ]
    weights, bias = np.zeros((teacher.shape[1], x.shape[1]), x.dtype), np.zeros((teacher.shape[1], 1), x.dtype)
    shrink = lr * fitting.l1 / temperature
    for step in range(fitting.steps):
        rows, wanted, scale = batches[step % count]
        outputs = rows.outputs(weights) + bias
        errors = ((outputs if is_regression else softmax(outputs, axis=0)) - wanted) * scale
        weights -= rows.sums(errors)
        bias -= errors.sum(axis=1, keepdims=True)
        weights -= weights.clip(-shrink, shrink)  # the proximal step, which gives exact zeros
    whole = np.zeros((len(weights), width), x.dtype)
    whole[:, used] = temperature * weights
    return Surrogate(whole, temperature * (bias[:, 0] - weights @ mean))


def _compact(x: Inputs) -> tuple[Inputs, Array | slice]:
    """Sparse where that pays, and then without the inputs that no row sets. Also gives which inputs are left."""
    if isinstance(x, np.ndarray):
        if x.shape[1] < _SPARSE_WIDTH or np.count_nonzero(is_set := x != 0) > _SPARSE_SHARE * x.size:
            return x, slice(None)
        from scipy.sparse import csr_array

        indices = np.divmod(np.flatnonzero(is_set), x.shape[1])
        x = csr_array((x[indices], indices), x.shape)
    used = np.unique(x.indices[x.data != 0])
    return x[:, used], used


def _curvature(x: Inputs, mean: Array, batch_size: int) -> float:
    """About the largest eigenvalue of a batch's x^T x / n, with the bias as one more input."""
    sample = x[:_POWER_ROWS]
    sample = (sample if isinstance(sample, np.ndarray) else sample.toarray()) - mean
    lengths = np.einsum("ij,ij->i", sample, sample)
    direction, largest = sample[lengths.argmax()], 0.0
    for _ in range(_POWER_STEPS):
        direction = (sample @ (direction / (np.linalg.norm(direction) or 1))) @ sample / len(sample)
        largest = float(np.linalg.norm(direction))
    return max(largest + float(lengths.mean()) / batch_size, 1.0)


def agreement(outputs: Array, teacher: Array) -> float:
    """The share of rows with the teacher's class or, for a regression, the share of its variance (R^2)."""
    if teacher.shape[1] > 1:
        return float(np.mean(outputs.argmax(axis=1) == teacher.argmax(axis=1)))
    return float(1 - np.mean(np.square(outputs - teacher)) / teacher.var()) if teacher.var() else np.nan
