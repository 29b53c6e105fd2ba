"""The tables of the shipped scenario."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsim.clients.optimization.float_networks.targets import Floats
from fedsim.toolkit.randomness import stream

_LOSSES = 1.0, 1.3, 1.7, 2.5


def neighbours(centre: float, count: int) -> Floats:
    """Consecutive float32 numbers, half of them on each side of one that is not 0."""
    return (np.float32(centre).view(np.int32) + np.arange(count, dtype=np.int32) - count // 2).view(np.float32)


def table(
    kind: Literal["random", "identity", "sine", "losses"] = "random",
    points: Annotated[int, Field(ge=1, le=10_000)] = 512,
    run_seed: int = 0,
) -> list[dict[str, float]]:
    """On consecutive floats around 1: random values and gradients; f(x) = x with gradient -1; f = 0 with a sine for
    its gradient; or random values with an unrelated gradient for each of four losses."""
    rng, x, upstream = stream(run_seed, "float table"), neighbours(1, points), np.ones(points)
    value, gradient = rng.normal(size=(2, points))
    if kind == "identity":
        value, gradient = x, -upstream
    elif kind == "sine":
        value, gradient = 0 * x, np.sin(np.linspace(0, 4 * np.pi, points)).round(8)
    else:
        value += np.copysign(1e-4, value)  # a value within about 1e-6 of 0 cannot hide a gradient of this size
    if kind == "losses":
        x, value, gradient = np.tile(x, 4), np.tile(value, 4), rng.normal(size=4 * points)
        upstream = np.repeat(_LOSSES * rng.choice([-1, 1], 4), points)
    columns = (np.asarray(column, np.float32).tolist() for column in (x, value, gradient, upstream))
    return [dict(zip(("x", "value", "gradient", "upstream"), row, strict=True)) for row in zip(*columns, strict=True)]
