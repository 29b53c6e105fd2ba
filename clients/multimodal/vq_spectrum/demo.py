"""Inputs that need no file."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.toolkit.randomness import stream

_SIDE, _FIRST_HELD_OUT = 32, 480


def patches(
    rows: Annotated[int, Field(ge=10, le=100_000, description="Training patches. A quarter as many test.")] = 4000,
) -> dict[str, Any]:
    """Crops of scikit-learn's two photographs, labelled by photograph. The right quarter of each is held out."""
    from sklearn.datasets import load_sample_images

    photographs, rng = np.stack(load_sample_images().images), stream(0, "patches")
    _, height, width, _ = photographs.shape

    def crops(count: int, start: int, end: int) -> tuple[NDArray[Any], NDArray[Any]]:
        places = rng.integers([0, 0, start], [2, height - _SIDE + 1, end - _SIDE + 1], (count, 3))
        return np.stack([photographs[n, y : y + _SIDE, x : x + _SIDE] for n, y, x in places]), places[:, 0]

    return {"train": crops(rows, 0, _FIRST_HELD_OUT), "test": crops(rows // 4, _FIRST_HELD_OUT, width)}


def collapsed_codebook() -> NDArray[np.float64]:
    """1,024 made-up codes of 32 numbers, in which each direction has 0.7 of the spread of the one before."""
    rng = stream(0, "collapsed codebook")
    directions = np.linalg.qr(rng.normal(size=(32, 32))).Q
    return np.asarray(rng.normal(size=(1024, 32)) * 0.7 ** np.arange(32) @ directions)
