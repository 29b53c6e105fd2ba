"""Images with pixels from 0 to 1, as the autoencoder and its prior take and write them."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedsim import InputError, Model, Rows, SettingError

_VALUES_AT_ONCE = 2**18


def in_blocks(rows: Rows) -> Iterator[Tensor]:
    size = max(_VALUES_AT_ONCE // math.prod(rows.x.shape[1:]), 1)
    return (rows.x[start : start + size] for start in range(0, len(rows), size))


def refuse_normalizing(model: Model) -> None:
    if model.preparation.array_mean:
        raise SettingError("data.normalize", "the autoencoder takes pixels from 0 to 1. Set it to false.")


def check_pixels(rows: Rows) -> None:
    if rows.x.ndim != 4 or any(x.min() < 0 or x.max() > 1 for x in in_blocks(rows)):
        raise InputError(
            f"{rows.cells.origin}: its rows are not images with pixels from 0 to 1, or whole numbers up to 255. "
            "Convert them."
        )


def save_sheet(lines: Sequence[Tensor], path: Path) -> None:
    """One picture, with each batch of images side by side on a line."""
    from PIL import Image

    sheet = torch.cat([torch.cat(list(images), dim=2) for images in lines], dim=1)
    colours = sheet[:3] if len(sheet) >= 3 else sheet[:1].expand(3, -1, -1)
    Image.fromarray((255 * colours).round().byte().permute(1, 2, 0).numpy()).save(path)
