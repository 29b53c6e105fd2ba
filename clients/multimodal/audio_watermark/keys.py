"""Key files. A run never reads one, so nothing in its folder or its report can give a key away."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from fedsim import InputError
from fedsim.clients.multimodal.audio_watermark.mark import KEY_BYTES

_LARGEST_FILE = 1024


def create_key(path: str | os.PathLike[str]) -> bytes:
    """Create a random 256-bit key, and save it as hexadecimal text that only its owner can read.

    Args:
        path: The file to create.

    Returns:
        The key.

    Raises:
        InputError: If the file exists or cannot be written.
    """
    key = secrets.token_bytes(32)
    try:
        with open(path, "x", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key.hex() + "\n")
    except FileExistsError:
        raise InputError(f"{path}: it exists, and audio may be marked with it. Name another file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}. Name another file.") from None
    return key


def read_key(path: str | os.PathLike[str]) -> bytes:
    """Read a key that `create_key` or the command `new-key` saved.

    Args:
        path: The key's file.

    Raises:
        InputError: If the file cannot be read or is not a key. The message never quotes a key.
    """
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        if re.fullmatch(r"[0-9a-fA-F]{32,}", str(path)):
            raise InputError("a key was given in place of a file's name. Put it in a file, and name that.") from None
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    with suppress(ValueError):
        if len(content) <= _LARGEST_FILE and len(key := bytes.fromhex(content.decode("utf-8-sig"))) in KEY_BYTES:
            return key
    raise InputError(f"{path}: it is not a key. A key is 32 to 128 hexadecimal digits in UTF-8. Use `new-key`.")
