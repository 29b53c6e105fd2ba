"""The pixels of one image file."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.data.pixels import AS_STORED, fills_16_bits

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_BITS, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, (1,)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_GREY_OF_RGB = np.array([0.299, 0.587, 0.114])
"""ITU-R 601, which Pillow uses for 8 bits."""
_FILTERS = threading.Lock()
"""Clients decode in threads, which share the filters of warnings."""


@contextmanager
def opened(file: Any, name: str) -> Iterator["Image"]:
    """Open an image with Pillow, as a context manager.

    Pillow decodes only when the pixels are used, so an error inside the block is also reported as the file's.

    Args:
        file: A path or a binary file object.
        name: What an error message calls the file.

    Raises:
        InputError: If the image cannot be read, or is a decompression bomb.
    """
    from PIL import Image

    with naming_errors(name):
        with _FILTERS, warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        with image:
            yield image


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, Warning) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{name}: not a readable image ({cause}). Replace or remove it.") from None


def depth_of(stored: "Image") -> int:
    """Find an image's bit depth without decoding it."""
    if stored.mode in ("I", "F"):  # Pillow widens a 16-bit PGM to 32 bits
        return 16 if stored.mode == "I" and stored.format in ("PNG", "PPM") else AS_STORED
    tiles, tags = getattr(stored, "tile", []), getattr(stored, "tag_v2", {})
    # A colour image has the same mode at either depth. Only what its decoder is told shows the difference.
    told = tiles[0].args if tiles else None
    is_deep_ppm = stored.format == "PPM" and isinstance(told, tuple) and told[-1] > 255
    is_deep = is_deep_ppm or re.search(r";16[BLN]", str(told)) or 16 in tags.get(_BITS, ())
    return 16 if stored.mode.startswith("I") or is_deep else 8


def upright_size(stored: "Image") -> tuple[int, int]:
    """Height and width, once it is turned as its camera noted."""
    is_turned = stored.getexif().get(_ORIENTATION) in _QUARTER_TURNS
    width, height = (_turned(stored) if is_turned else stored).size
    return height, width


def _turned(stored: Any) -> "Image":
    from PIL import ImageOps

    stored.filename = ""  # else Pillow maps an uncompressed TIFF from disk, and scrambles one that is turned
    return ImageOps.exif_transpose(stored)


def refuse_frames(stored: "Image", name: str) -> None:
    """Raise an `InputError` that begins with `name` if an image has several frames.

    A camera's second picture and a TIFF's smaller pages are previews of the first frame, and are allowed.
    """
    if stored.format == "MPO" or not getattr(stored, "is_animated", False):
        return
    from PIL import ImageSequence

    sizes = [frame.width * frame.height for frame in ImageSequence.Iterator(stored)]
    stored.seek(0)
    if max(sizes[1:]) >= sizes[0]:
        raise InputError(
            f"{name}: it holds {len(sizes)} frames, and a row is one image. Save each frame that is wanted as a "
            "file of its own, or the stacks as an array in an .npz file."
        )


def upright(stored: "Image") -> "Image":
    """Decode an image to 8 bits a channel, as a viewer shows it.

    It is turned as its EXIF data says, transparent parts get a background, and a dim deep image is stretched to be
    visible.
    """
    from PIL import Image

    if stored.mode.startswith(("I", "F")):  # Pillow would clip these
        is_16_bits, values = depth_of(stored) == 16, _values(stored).astype(np.float64)
        low, high = (0, 65535) if is_16_bits and fills_16_bits(values.max()) else (values.min(), values.max())
        return Image.fromarray(np.rint((values - low) * 255 / (high - low or 1)).astype(np.uint8))
    image = _turned(stored)
    if not image.has_transparency_data:
        return image
    layer = image.convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if shown.convert("L").getextrema() == (255, 255) and layer.getchannel("A").getextrema() == (0, 255):
        shown = Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)  # it is drawn in white
    return shown.convert("L" if Image.getmodebase(image.mode) == "L" else "RGB")


def decode(file: Callable[[], Any], name: str, channels: int) -> NDArray[Any]:
    """(channels, height, width), as uint8, uint16 or float32 by its depth."""
    with opened(file(), name) as stored:
        if (depth := depth_of(stored)) == 8:
            image = upright(stored).convert("L" if channels == 1 else "RGB")
            return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        is_grey, values = stored.mode.startswith(("I", "F")), _values(stored)
    if not np.isfinite(values).all():
        raise InputError(f"{name}: it holds NaN or infinity. Fill those pixels in, or remove it.")
    if is_grey:
        return np.stack([values.astype(np.uint16 if depth == 16 else np.float32)] * channels)
    colours = values.astype(np.uint16) * 256 + _low_bytes(file(), name)
    if colours.shape[2] == 4:
        opacity = colours[..., 3:] / 65535
        colours = colours[..., :3] * opacity + 65535 * (1 - opacity)
    colours = colours if channels == 3 else (colours @ _GREY_OF_RGB)[..., None]
    return np.asarray(np.rint(colours, dtype=np.float64), np.uint16).transpose(2, 0, 1)


def _values(stored: "Image") -> NDArray[Any]:
    tags, values = getattr(stored, "tag_v2", None), np.asarray(_turned(stored))
    is_unsigned = stored.mode == "I" and tags is not None and tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
    return values.view(np.uint32) if is_unsigned else values


def _low_bytes(file: Any, name: str) -> NDArray[Any]:
    """Pillow keeps only the high byte of a 16-bit colour. Told the other order of bytes, it keeps the low one."""
    with opened(file, name) as image:
        stored: Any = image
        for number, tile in enumerate(stored.tile):
            mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
            if not (found := _DEEP_COLOUR.fullmatch(mode)):
                raise InputError(f"{name}: its 16-bit channels cannot be read whole. Save it as a grey or RGB PNG.")
            is_big = found[2] == "B" or (found[2] == "N" and not np.little_endian)
            stored.tile[number] = tile._replace(args=(found[1] + ("L" if is_big else "B"), *rest))
        return _values(image)


def decode_as_format_1(file: Any, name: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The pixels that a stored run of format 1 was trained on: 8 bits, the first frame, no alpha, and stretched."""
    from PIL import Image, ImageOps

    with opened(file, name) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
        image = image.convert("L" if shape[0] == 1 else "RGB").resize((shape[2], shape[1]))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
