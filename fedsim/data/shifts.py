"""Making clients differ in their inputs or in how they label, on top of any partition."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import affine_grid, grid_sample

from fedsim.common.errors import SettingError
from fedsim.common.randomness import stream
from fedsim.data.indices import Indices
from fedsim.data.partitioners import group_rows


def _degree(owners: Indices, clients: int) -> NDArray[np.float64]:
    """0 for the first client's rows, rising evenly to 1 for the last's."""
    return np.asarray(owners.clip(min=0) / max(clients - 1, 1))


def rotate(x: NDArray[Any], owners: Indices, clients: int, degrees: float) -> None:
    """Turn each client's images anticlockwise by its own angle."""
    if x.ndim != 4:
        raise SettingError("partition.rotate", "only images can be rotated. Remove it, or use partition.noise.")
    angles = torch.from_numpy(np.radians(degrees * _degree(owners, clients)))
    aspect = x.shape[2] / x.shape[3]
    for images, angle in zip(torch.from_numpy(x).split(1024), angles.split(1024), strict=True):
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        turn = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1).view(-1, 2, 3).to(images)
        images.copy_(grid_sample(images, affine_grid(turn, list(images.shape), False), align_corners=False))


def add_noise(x: NDArray[Any], owners: Indices, names: list[str], spread: float, seed: int) -> None:
    """Add fixed Gaussian noise to each client's prepared inputs, with its own standard deviation."""
    if x.dtype.kind != "f":
        raise SettingError("partition.noise", "characters cannot take noise. Remove it.")
    levels = spread * _degree(owners, len(names))
    for rows in group_rows(owners):
        x[rows] += levels[rows[0]] * stream(seed, "noise", names[owners[rows[0]]]).standard_normal(x[rows].shape)


def shift_concepts(y: Indices, owners: Indices, classes: int, concepts: int) -> Indices:
    """Client k is in group k mod `concepts`, and group g calls class c class (c + g) mod the number of classes."""
    if concepts > classes:
        limit = f"there are only {classes} classes. Lower it to {classes}" if classes else "it needs classes. Remove it"
        raise SettingError("partition.concepts", f"{limit}.")
    return np.asarray((y + owners.clip(min=0) % concepts) % classes)
