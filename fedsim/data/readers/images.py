"""Image files, brought to one shape and one depth."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data import sheet
from fedsim.data.pixels import AS_STORED, fills_16_bits, no_common_scale
from fedsim.data.readers import image_file
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.readers.layout import Place
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet

logger = logging.getLogger("fedsim")

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pbm", ".pgm", ".ppm", ".pnm")
FILE = "file"
_LARGEST_KEPT, _RESIZED_TO = 256, 64
_TYPES = {8: np.uint8, 16: np.uint16, AS_STORED: np.float32}
Size = tuple[int, int]


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_images(folder: Path, places: Sequence[Place], reading: Reading, site: str) -> list[Sheet]:
    """A sheet for each site. `site` is that of the images whose folders give none."""
    places = sorted(places, key=lambda place: place.site or site)
    x, depth = load_images(len(places), lambda row: places[row].path, lambda row: str(places[row].path), reading)
    sheets, start, has_people = [], 0, not reading.as_format_1 and any(place.person for place in places)
    for own_site, group in groupby(places, key=lambda place: place.site):
        own = list(group)
        names = [place.path.relative_to(folder).as_posix() for place in own]
        columns = {FILE: names}
        if any(place.label for place in own):
            columns[ARRAY_LABEL] = [place.label for place in own]
        if has_people:
            columns["person id"] = [place.person for place in own]
        rows, start = x[start : start + len(own)], start + len(own)
        sheets.append(array_sheet(str(folder), own_site or site, rows, columns, place=names.__getitem__, depth=depth))
    return sheets


def load_images(
    count: int, file_of: Callable[[int], Any], name_of: Callable[[int], str], reading: Reading
) -> tuple[NDArray[Any], int]:
    """(images, channels, height, width), and their least depth. They are grey only if all of them are."""
    from PIL import Image

    sizes, first_of_depth, is_grey = set(), dict[int, str](), True
    for row in range(count):
        with image_file.opened(file_of(row), name_of(row)) as image:
            is_grey &= Image.getmodebase(image.mode) == "L"
            first_of_depth.setdefault(8 if reading.as_format_1 else image_file.depth_of(image), name_of(row))
            if not reading.as_format_1:
                image_file.refuse_frames(image, name_of(row))
            if not reading.image_shape:
                sizes.add((image.height, image.width) if reading.as_format_1 else image_file.upright_size(image))
    shape = (1 if is_grey else 3, *(reading.image_shape or _common_size(sizes, reading)))[-3:]
    least, most = min(first_of_depth, default=8), max(first_of_depth, default=8)
    if count * np.prod(shape) * most // 8 > sheet.MAX_BYTES:
        raise sheet.too_large(name_of(0))
    pixels, brightest = np.empty((count, *shape), _TYPES[most]), 0
    for row in range(count):
        if reading.as_format_1:
            pixels[row] = image_file.decode_as_format_1(file_of(row), name_of(row), shape)
            continue
        own = image_file.decode(partial(file_of, row), name_of(row), shape[0])
        pixels[row] = _fitted(own, (shape[1], shape[2]), reading.stretches)
        if own.dtype == np.uint16:
            brightest = max(brightest, own.max())
        elif most == 16:
            pixels[row] *= 257  # 255 becomes 65,535
    if least != most and not (most == 16 and fills_16_bits(brightest)):
        raise no_common_scale(first_of_depth[most], most, f"those of {first_of_depth[least]} have", least)
    return pixels, least


def _common_size(sizes: set[Size], reading: Reading) -> Size:
    if len(sizes) == 1 and max(min(sizes)) <= _LARGEST_KEPT:
        return sizes.pop()
    square = _RESIZED_TO, _RESIZED_TO
    fitted = {_within(size, square) for size in sizes}
    size = fitted.pop() if len(fitted) == 1 and not reading.as_format_1 else square
    logger.info("The images are resized to %d x %d. For another size, set data.image_size.", *size)
    return size


def _within(size: Size, frame: Size) -> Size:
    """The largest size of the same proportions."""
    factor = min(frame[0] / size[0], frame[1] / size[1])
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def _fitted(pixels: NDArray[Any], frame: Size, stretches: bool) -> NDArray[Any]:
    """The margin has the image's mean colour. Black would dwarf the differences within a scan of a narrow range."""
    if (size := (pixels.shape[1], pixels.shape[2])) == frame:
        return pixels
    height, width = frame if stretches else _within(size, frame)
    resized = np.stack([_resized(channel, height, width) for channel in pixels])
    fitted = np.empty((len(pixels), *frame))
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    fitted[:] = resized.mean(axis=(1, 2), keepdims=True)
    fitted[:, top : top + height, left : left + width] = resized
    return fitted if pixels.dtype.kind == "f" else np.rint(fitted)


def _resized(channel: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    from PIL import Image

    if channel.dtype == np.uint8:
        return np.asarray(Image.fromarray(channel).resize((width, height)))
    resized = Image.fromarray(channel.astype(np.float32)).resize((width, height))
    return np.asarray(resized).clip(float(channel.min()), float(channel.max()))  # the filter overshoots at an edge
