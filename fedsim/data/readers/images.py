"""Image files, and a folder of them for each class."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data import sheet
from fedsim.data.readers.arrays import array_sheet
from fedsim.data.sheet import ARRAY_LABEL, Reading, Sheet
from fedsim.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger("fedsim")

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
FILE = "file"
_LARGEST_KEPT, _RESIZED_TO = 256, 64


def image_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def read_images(folder: Path, files: Sequence[Path], reading: Reading) -> Sheet:
    """An image's label is the folder that it lies in, just below `folder`."""
    names = [path.relative_to(folder) for path in files]
    columns = {FILE: [name.as_posix() for name in names]}
    if any(len(name.parts) > 1 for name in names):
        columns[ARRAY_LABEL] = [name.parts[0] if len(name.parts) > 1 else "" for name in names]
    x = load_images(len(files), files.__getitem__, lambda row: str(files[row]), reading)
    return array_sheet(str(folder), folder.name, x, columns, place=lambda row: names[row].as_posix())


def load_images(
    count: int, file_of: Callable[[int], Any], name_of: Callable[[int], str], reading: Reading
) -> NDArray[np.uint8]:
    """(images, channels, height, width). They are grey only if all of them are."""
    from PIL import Image

    shape = reading.image_shape
    if len(shape) != 3:
        sizes, is_grey = set(), True
        for row in range(count):
            with opened(file_of(row), name_of(row)) as image:
                sizes.add(image.size[::-1])
                is_grey &= Image.getmodebase(image.mode) == "L"
        shape = (1 if is_grey else 3, *(shape or _common_size(sizes)))
    if count * np.prod(shape) > sheet.MAX_BYTES:
        raise sheet.too_large(name_of(0))
    pixels = np.empty((count, *shape), np.uint8)
    for row in range(count):
        with opened(file_of(row), name_of(row)) as stored:
            image = upright(stored).convert("L" if shape[0] == 1 else "RGB").resize((shape[2], shape[1]))
            pixels[row] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return pixels


@contextmanager
def opened(file: Any, name: str) -> Iterator["Image"]:
    """Pillow decodes only when the pixels are used, so a fault inside the block is the file's too."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        with image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Warning) as error:
        raise InputError(f"{name}: not a readable image ({error}). Replace or remove it.") from None


def upright(stored: "Image") -> "Image":
    """A decoded copy of 8 bits a channel, turned as its camera noted."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
        return Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    return image


def _common_size(sizes: set[tuple[int, int]]) -> tuple[int, int]:
    if len(sizes) == 1 and max(min(sizes)) <= _LARGEST_KEPT:
        return sizes.pop()
    logger.info("The images are resized to %d x %d. For another size, set data.image_size.", _RESIZED_TO, _RESIZED_TO)
    return _RESIZED_TO, _RESIZED_TO
