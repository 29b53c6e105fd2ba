"""How many bits images have, and what that means for their scale."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from fedsim.common.errors import InputError
from fedsim.data import lazy
from fedsim.data.sheet import Sheet

FLOATS, AS_STORED = 0, 32
"""Depths beside 8 and 16: arrays that their owner has scaled, and measurements that have no white."""
DEPTHS = {8: "8 bits", 16: "16 bits", AS_STORED: "signed or 32-bit values", FLOATS: "floats"}


class Pixels(BaseModel):
    """What a run has decided about its images."""

    depth: int
    are_stretched: bool = False
    """Whether a file of other proportions is stretched to the rows' shape, and not padded."""


def fills_16_bits(brightest: float) -> bool:
    """Say whether a 16-bit image uses its whole range, so that 65,535 is white.

    Scanners often keep 10, 12 or 14 bits in a 16-bit file.

    Args:
        brightest: The image's largest pixel value.
    """
    return brightest >= 2**14


def no_common_scale(name: str, depth: int, others: str, other_depth: int) -> InputError:
    return InputError(
        f"{name}: its pixels have {DEPTHS[depth]}, but {others} {DEPTHS[other_depth]}, and they have no common "
        "scale. Save all the images alike."
    )


def find_whites(sheets: Sequence[Sheet], trained: int | None) -> tuple[int, list[int]]:
    """The depth of these images together, and what each sheet's values are divided by. `trained` is a run's depth."""
    in_bytes = [holds_bytes(sheet) for sheet in sheets]
    as_bytes = all(in_bytes) if trained is None else trained in (8, FLOATS)
    depths = [8 if as_bytes and fits else _stored_depth(sheet) for sheet, fits in zip(sheets, in_bytes, strict=True)]
    depth = trained if trained is not None else 8 if 8 in depths else depths[0]
    for sheet, own in zip(sheets, depths, strict=True):
        # New arrays of floats are taken to be scaled as the run's rows were.
        is_trusted = trained == FLOATS or (own == FLOATS and trained in (8, AS_STORED))
        if own != depth and not is_trusted and not ((own, depth) == (16, 8) and is_bright(sheet)):
            others = f"those of {sheets[depths.index(depth)].origin} have" if trained is None else "the run's had"
            raise no_common_scale(sheet.origin, own, others, depth)
    whites = [{8: 255, 16: 65535}.get(own, 1) for own in depths]
    # Files of 8 and 16 bits that were read together are all held in 16.
    return depth, [65535 if _is_widened(sheet) else white for sheet, white in zip(sheets, whites, strict=True)]


def holds_bytes(sheet: Sheet) -> bool:
    """Whether a sheet holds images of whole numbers from 0 to 255, in any integer type."""
    if (x := sheet.x) is None or x.ndim != 4 or x.dtype.kind not in "iu":
        return False
    if sheet.depth or x.dtype == np.uint8:
        return _stored_depth(sheet) == 8
    return all(block.min() >= 0 and block.max() <= 255 for block in lazy.blocks(x))


def is_bright(sheet: Sheet) -> bool:
    return sheet.x is not None and any(fills_16_bits(block.max()) for block in lazy.blocks(sheet.x))


def _stored_depth(sheet: Sheet) -> int:
    assert sheet.x is not None
    if sheet.depth:
        return sheet.depth
    kind = sheet.x.dtype
    return (
        FLOATS if kind.kind not in "iu" else 8 * kind.itemsize if kind.kind == "u" and kind.itemsize < 4 else AS_STORED
    )


def _is_widened(sheet: Sheet) -> bool:
    return sheet.depth == 8 and sheet.x is not None and sheet.x.dtype == np.uint16
