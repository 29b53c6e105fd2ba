"""Image files, brought to one shape and one depth as they are decoded."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data import mapping
from fedsim.data.indices import Indices
from fedsim.data.lazy import LazyArray, Survey
from fedsim.data.pixels import AS_STORED, fills_16_bits, no_common_scale
from fedsim.data.readers import image_file
from fedsim.data.readers.encoded import ImageFiles
from fedsim.data.sheet import Reading, Sheet

logger = logging.getLogger("fedsim")

_LARGEST_KEPT, _RESIZED_TO = 256, 64
_TYPES = {8: np.uint8, 16: np.uint16, AS_STORED: np.float32}
_DIGEST_BYTES = 16
Size = tuple[int, int]


@dataclass(frozen=True)
class _Headers:
    """What some files say of themselves before they are decoded."""

    sizes: set[Size]
    is_grey: bool
    first_of_depth: dict[int, str]


class Images(LazyArray):
    """(images, channels, height, width)."""

    def __init__(
        self, files: ImageFiles, headers: _Headers, reading: Reading, row_shape: tuple[int, ...], dtype: Any
    ) -> None:
        self.shape, self.dtype = (files.count, *row_shape), np.dtype(dtype)
        self._files, self._headers, self._reading = files, headers, reading
        self._survey: Survey | None = None

    def take(self, rows: Indices) -> NDArray[Any]:
        pixels = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index, row in enumerate(rows.tolist()):
            if self._reading.as_format_1:
                file, name = self._files.file_of(row), self._files.name_of(row)
                pixels[index] = image_file.decode_as_format_1(file, name, self.shape[1:])
                continue
            own = self._decoded(row)
            pixels[index] = _fitted(own, (self.shape[2], self.shape[3]), self._reading.stretches)
            if own.dtype == np.uint8 and self.dtype == np.uint16:
                pixels[index] *= 257  # 255 becomes 65,535
        return pixels

    def survey(self) -> Survey:
        if self._survey is None:
            sums, squares = np.empty((2, *self.shape[:2]))
            digests = np.empty((len(self), _DIGEST_BYTES), np.uint8)
            white = 1 if self.dtype.kind == "f" else np.iinfo(self.dtype).max
            for row in range(len(self)):
                pixels = self.take(np.array([row])).reshape(self.shape[1], -1)
                digests[row] = np.frombuffer(sha256(pixels.data).digest(), np.uint8, _DIGEST_BYTES)
                values = np.divide(pixels, white, dtype=np.float32)
                sums[row] = values.sum(axis=1, dtype=np.float64)
                squares[row] = np.square(values - sums[row, :, None] / values.shape[1]).sum(axis=1)
            self._survey = Survey(sums, squares, digests)
        return self._survey

    def packed(self) -> list[NDArray[Any]]:
        self._files.pack()
        return self._files.contents

    @property
    def is_mapped(self) -> bool:
        return any(map(mapping.is_mapped, self._files.contents))

    def _decoded(self, row: int) -> NDArray[Any]:
        return image_file.decode(partial(self._files.file_of, row), self._files.name_of(row), self.shape[1])

    def _deep_maxima(self) -> Iterator[int]:
        decoded = map(self._decoded, range(len(self)) if 16 in self._headers.first_of_depth else ())
        return (pixels.max() for pixels in decoded if pixels.dtype == np.uint16)


def open_images(groups: Sequence[ImageFiles], reading: Reading) -> tuple[list[Images], int]:
    """Each group in the shape that is common to all, and their least depth. They are grey only if all of them are."""
    headers = [_read_headers(files, reading) for files in groups]
    first_of_depth = {depth: name for own in reversed(headers) for depth, name in own.first_of_depth.items()}
    least, most = min(first_of_depth, default=8), max(first_of_depth, default=8)
    shape = _common_shape(headers, reading)
    opened = [Images(*pair, reading, shape, _TYPES[most]) for pair in zip(groups, headers, strict=True)]
    maxima = (value for images in opened for value in images._deep_maxima())
    if least != most and not (most == 16 and any(map(fills_16_bits, maxima))):
        raise no_common_scale(first_of_depth[most], most, f"those of {first_of_depth[least]} have", least)
    return opened, least


def in_one_shape(splits: list[list[Sheet]]) -> list[list[Sheet]]:
    """Images that were read in parts, in the shape that they would have had together. The training split is first."""
    training = [sheet.x for sheet in splits[0] if isinstance(sheet.x, Images)]
    if len(training) < len(splits[0]) or len({images.shape[1:] for images in training}) < 2:
        return splits
    shape = _common_shape([images._headers for images in training], training[0]._reading)

    def reshaped(sheet: Sheet) -> Sheet:
        x = sheet.x
        return (
            replace(sheet, x=Images(x._files, x._headers, x._reading, shape, x.dtype)) if type(x) is Images else sheet
        )

    return [list(map(reshaped, split)) for split in splits]


def tell_of_resizing(sheets: Sequence[Sheet]) -> None:
    """Once for all the parts, and only where no setting or model has chosen the size."""
    chosen = [sheet.x for sheet in sheets if isinstance(sheet.x, Images) and not sheet.x._reading.image_shape]
    if any(images._headers.sizes != {images.shape[2:]} for images in chosen):
        logger.info("The images are resized to %d x %d. For another size, set data.image_size.", *chosen[0].shape[2:])


def _read_headers(files: ImageFiles, reading: Reading) -> _Headers:
    from PIL import Image

    sizes, first_of_depth, is_grey = set(), dict[int, str](), True
    for row in range(files.count):
        with image_file.opened(files.file_of(row), name := files.name_of(row)) as image:
            is_grey &= Image.getmodebase(image.mode) == "L"
            first_of_depth.setdefault(8 if reading.as_format_1 else image_file.depth_of(image), name)
            if not reading.as_format_1:
                image_file.refuse_frames(image, name)
            if not reading.image_shape:
                sizes.add((image.height, image.width) if reading.as_format_1 else image_file.upright_size(image))
    return _Headers(sizes, is_grey, first_of_depth)


def _common_shape(headers: Sequence[_Headers], reading: Reading) -> tuple[int, ...]:
    size = reading.image_shape or _common_size({size for own in headers for size in own.sizes}, reading)
    return (1 if all(own.is_grey for own in headers) else 3, *size)[-3:]


def _common_size(sizes: set[Size], reading: Reading) -> Size:
    if len(sizes) == 1 and max(min(sizes)) <= _LARGEST_KEPT:
        return sizes.pop()
    square = _RESIZED_TO, _RESIZED_TO
    fitted = {_within(size, square) for size in sizes}
    return fitted.pop() if len(fitted) == 1 and not reading.as_format_1 else square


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
