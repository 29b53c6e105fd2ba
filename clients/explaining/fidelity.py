"""Deletion and insertion curves: whether the features that a map ranks first are those that the model uses."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.surrogate import softmax
from fedsim.clients.explaining.tables import Array

STEPS = 20


def curves(
    scores: Callable[[Tensor], Array],
    x: Tensor,
    maps: Array,
    layout: Layout,
    rng: np.random.Generator,
    steps: int = STEPS,
) -> tuple[Array, Array]:
    """(steps + 1, rows): the probability of the predicted class with the top features removed, and with only them.

    Ties fall at random, and only the words that a text has are counted. A regression has no probability, so it is
    scored by exp(-d^2 / 2), where d is the move of its standardised prediction.
    """
    is_present = ~layout.is_word | (layout.magnitudes(x) > 0)
    order = np.lexsort((rng.random(maps.shape), -maps, ~is_present), axis=1)
    ranks, counts = order.argsort(axis=1), is_present.sum(axis=1, keepdims=True)
    whole = scores(x)

    def confidence(kept: Array) -> Array:
        outputs = scores(layout.keeping(x, kept))
        if layout.is_regression:
            return np.asarray(np.exp(-np.square(outputs - whole) / 2)[:, 0])
        return np.asarray(softmax(outputs)[np.arange(len(x)), whole.argmax(axis=1)])

    tops = (ranks < counts * step // steps for step in range(steps + 1))
    deletion, insertion = np.stack([(confidence(~top), confidence(top)) for top in tops], axis=1)
    return deletion, insertion


def area(curves: Array) -> Array:
    """Return the area under each row's curve."""
    return np.asarray(np.trapezoid(curves, dx=1 / (len(curves) - 1), axis=0))
