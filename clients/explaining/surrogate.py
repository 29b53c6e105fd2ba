"""A linear model that imitates a network on one site's inputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.clients.explaining.tables import Array

_POWER_ROWS, _POWER_STEPS = 256, 6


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

    def __call__(self, x: Array) -> Array:
        outputs: Array = x @ self.weights.T + self.bias
        return outputs


def softmax(scores: Array, axis: int = 1) -> Array:
    shares: Array = np.exp(scores - scores.max(axis=axis, keepdims=True))
    shares /= shares.sum(axis=axis, keepdims=True)
    return shares


def fit_surrogate(x: Array, teacher: Array, fitting: Fitting) -> Surrogate:
    """SGD from zero on mean(max_c p_c KL(p || q)) + l1 sum |W|, where p and q are softmaxes at the temperature.

    A teacher of one output is a regression, and its loss is half the squared error. The batches are consecutive
    rows, so shuffle them first. The gradient is written out, because autograd would cost five times the arithmetic.
    """
    is_regression = teacher.shape[1] == 1
    temperature = 1 if is_regression else fitting.temperature
    # Otherwise a column that is constant at this site would act as a second bias, and look important.
    mean = x.mean(axis=0)
    x, teacher = x - mean, teacher.astype(x.dtype)
    targets = teacher if is_regression else softmax(teacher / temperature)
    emphasis = np.ones_like(teacher) if is_regression else targets.max(axis=1, keepdims=True) / temperature
    lr = fitting.lr
    if lr == "auto":  # a softmax's curvature is at most 1 / 2
        lr = (1 if is_regression else 2) * temperature**2 / _curvature(x, fitting.batch_size)
    count = -(-len(x) // fitting.batch_size)
    # The loop holds W / T and puts the classes first, which spares numpy work in every step.
    batches = [
        (rows, wanted.T.copy(), scale.T * (lr / temperature / len(rows)))
        for rows, wanted, scale in zip(*(np.array_split(part, count) for part in (x, targets, emphasis)), strict=True)
    ]
    weights, bias = np.zeros((teacher.shape[1], x.shape[1]), x.dtype), np.zeros((teacher.shape[1], 1), x.dtype)
    shrink = lr * fitting.l1 / temperature
    for step in range(fitting.steps):
        rows, wanted, scale = batches[step % count]
        outputs = weights @ rows.T + bias
        errors = ((outputs if is_regression else softmax(outputs, axis=0)) - wanted) * scale
        weights -= errors @ rows
        bias -= errors.sum(axis=1, keepdims=True)
        weights -= weights.clip(-shrink, shrink)  # the proximal step, which gives exact zeros
    return Surrogate(temperature * weights, temperature * (bias[:, 0] - weights @ mean))


def _curvature(x: Array, batch_size: int) -> float:
    """About the largest eigenvalue of a batch's x^T x / n, with the bias as one more input."""
    sample = x[:_POWER_ROWS]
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
