"""The simulated data and the network of the shipped scenarios."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedsim.toolkit.randomness import stream

if TYPE_CHECKING:
    import pandas


def blank_rows() -> NDArray[np.float64]:
    """Placeholder rows for a problem that reads none, enough for the largest graph allowed."""
    return np.zeros((2000, 1))


def sines() -> "pandas.DataFrame":
    """Eight tasks of 200 points on A sin(u + phase), with A ~ U(0.1, 5), phase ~ U(0, pi) and u ~ U(-5, 5)."""
    import pandas

    rng, task = stream(0, "sines"), np.repeat(np.arange(8), 200)
    amplitude, phase, u = rng.uniform(0.1, 5, 8), rng.uniform(0, np.pi, 8), rng.uniform(-5, 5, len(task))
    return pandas.DataFrame({"task": task, "u": u, "y": amplitude[task] * np.sin(u + phase[task])})


def returns() -> "pandas.DataFrame":
    """Daily returns in percent of ten assets that follow one market, over eight periods of different volatility."""
    import pandas

    rng, period = stream(0, "returns"), np.repeat(np.arange(8), 500)
    market = rng.normal(0.03, rng.uniform(0.5, 1.5, 8)[period])
    own = rng.normal(rng.uniform(0, 0.08, 10), rng.uniform(0.5, 1.5, (8, 10))[period] * np.linspace(0.6, 1.6, 10))
    return pandas.DataFrame(market[:, None] * rng.uniform(0.3, 1.3, 10) + own, columns=list("ABCDEFGHIJ"))


def tanh_network(inputs: int, outputs: int, width: int = 40) -> nn.Module:
    """Two smooth hidden layers. A hypergradient takes second derivatives, which ReLU hides."""
    hidden = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, outputs))
