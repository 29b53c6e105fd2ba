"""Embeddings that need no file and no download."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.toolkit.randomness import stream


def views(images: NDArray[Any], blur: float) -> dict[str, NDArray[Any]]:
    """Three views of images of shape (rows, height, width): plain, rotated and blurred. `blur` is in pixels."""
    from scipy import ndimage

    return {
        "plain": images,
        "turned": ndimage.rotate(images, 20, axes=(1, 2), reshape=False, order=1),
        "blurred": ndimage.gaussian_filter(images, (0, blur, blur)),
    }


def digits(rows: Annotated[int, Field(ge=10, le=1797, description="How many digits.")] = 1797) -> list[dict[str, Any]]:
    """scikit-learn's digits, through three untrained ReLU networks that each have their own width and view."""
    from sklearn.datasets import load_digits

    data, columns = load_digits(), {}
    for (name, images), width in zip(views(data.images[:rows] / 16, 0.7).items(), (32, 48, 40), strict=True):
        x, rng = images.reshape(rows, -1), stream(0, "demo encoder", name)
        for outputs in (64, 64, width):
            x = np.maximum((x - x.mean(axis=0)) @ rng.normal(size=(x.shape[1], outputs)) / x.shape[1] ** 0.5, 0)
        columns[name] = x.round(6).tolist()
    return [{name: own[row] for name, own in columns.items()} | {"label": int(data.target[row])} for row in range(rows)]
