"""Image files as the rows of sheets."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data import sheet
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.readers.decoded import open_images
from fedsim.data.readers.encoded import ImageFiles
from fedsim.data.readers.layout import Place
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pbm", ".pgm", ".ppm", ".pnm")
"""The suffixes of the image files that fedsim reads."""
FILE = "file"


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_images(folder: Path, places: Sequence[Place], reading: Reading, site: str) -> list[Sheet]:
    """A sheet for each site. `site` is that of the images whose folders give none."""
    places = sorted(places, key=lambda place: place.site or site)
    groups = [list(group) for _, group in groupby(places, key=lambda place: place.site)]
    names = [[place.path.relative_to(folder).as_posix() for place in own] for own in groups]
    images, depth = open_images([_files_in(folder, own) for own in names], reading)
    sheets, has_people = [], not reading.as_format_1 and any(place.person for place in places)
    for own, files, x in zip(groups, names, images, strict=True):
        columns = {FILE: files}
        if any(place.label for place in own):
            columns[ARRAY_LABEL] = [place.label for place in own]
        if has_people:
            columns["person id"] = [place.person for place in own]
        sheets.append(array_sheet(str(folder), own[0].site or site, x, columns, place=files.__getitem__, depth=depth))
    return sheets


def _files_in(folder: Path, names: list[str]) -> ImageFiles:
    def path_of(row: int) -> str:
        return str(folder / names[row])

    return ImageFiles(len(names), path_of, path_of)


def load_images(
    count: int, file_of: Callable[[int], Any], name_of: Callable[[int], str], reading: Reading
) -> tuple[NDArray[Any], int]:
    """Decode image files into one array of a common shape. The array is grey only if all the images are.

    Args:
        count: How many images there are.
        file_of: Gives the path or the file object of the image at an index.
        name_of: Gives what an error message calls that image.
        reading: Its `image_shape` and `stretches` decide how the images are resized.

    Returns:
        The pixels in the shape (images, channels, height, width), and the smallest bit depth among the files.
    """
    (images,), depth = open_images([ImageFiles(count, file_of, name_of)], reading)
    if np.prod(images.shape) * images.dtype.itemsize > sheet.MAX_BYTES:
        raise sheet.too_large(name_of(0))
    return images.whole, depth
