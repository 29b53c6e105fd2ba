"""The sparse, quantised table that a site uploads."""

import math

import numpy as np
import torch

from fedsim import Weights
from fedsim.clients.explaining.tables import Array, leading

LEVELS = 127


def blank(classes: int, features: int, top_k: int) -> Weights:
    """An artifact's form: C k pairs of an index and one byte, and a scale of four bytes."""
    shape = classes, min(top_k, features)
    return {
        "indices": torch.zeros(shape, dtype=torch.uint16 if features <= 2**16 else torch.uint32),
        "values": torch.zeros(shape, dtype=torch.uint8),
        "scale": torch.zeros((), dtype=torch.float32),
    }


def sparsify(sizes: Array, top_k: int, clip: float) -> Array:
    """Each row's `top_k` largest entries, scaled down to a Euclidean length of at most `clip`."""
    kept, indices = np.zeros_like(sizes), leading(sizes, top_k)
    np.put_along_axis(kept, indices, np.take_along_axis(sizes, indices, axis=1), axis=1)
    clipped: Array = kept * (clip / np.linalg.norm(kept, axis=1, keepdims=True).clip(min=clip))
    return clipped


def sensitivity(classes: int, clip: float) -> float:
    """How far other data can move `sparsify`'s result. Two rows with no negative entry are within sqrt(2) clip."""
    return clip * math.sqrt(2 * classes)


def add_noise(sizes: Array, sigma: float, rng: np.random.Generator) -> Array:
    """Add noise to every entry, because noise on the kept entries alone would reveal which they are."""
    return (sizes + sigma * rng.standard_normal(sizes.shape)).clip(min=0)


def pack(sizes: Array, top_k: int) -> Weights:
    if not np.isfinite(sizes).all():
        raise ValueError("the importances hold NaN or infinity")
    artifact, indices = blank(len(sizes), sizes.shape[1], top_k), leading(sizes, top_k)
    step = artifact["scale"].fill_(sizes.max() / LEVELS).item()
    levels = np.rint(np.take_along_axis(sizes, indices, axis=1) / (step or 1)).clip(max=LEVELS)
    artifact["indices"].copy_(torch.from_numpy(indices))
    artifact["values"].copy_(torch.from_numpy(levels))
    return artifact


def unpack(artifact: Weights, features: int) -> Array:
    """The dense table. Raises ValueError, with the reason, for one that `pack` cannot have made."""
    indices, levels, step = artifact["indices"].long().numpy(), artifact["values"].numpy(), artifact["scale"].item()
    if not (math.isfinite(step) and step >= 0):
        raise ValueError(f"its scale is {step}, not a finite number from 0 up")
    if not ((levels >= 0) & (levels <= LEVELS)).all():
        raise ValueError(f"it has a value outside 0 to {LEVELS}")
    if indices.min() < 0 or indices.max() >= features:
        raise ValueError(f"it has an index outside 0 to {features - 1}")
    if not np.diff(np.sort(indices, axis=1), axis=1).all():
        raise ValueError("it lists a feature twice")
    sizes = np.zeros((len(indices), features))
    np.put_along_axis(sizes, indices, levels * step, axis=1)
    return sizes
