"""The limit on how far a packed file may expand, so that a small one cannot use up the memory."""

from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.data import sheet

FLOOR = 256 * 1024**2
"""Any file may expand to this many bytes."""
RATIO = 200
"""Beyond the floor, a file may expand to this many times its size."""


def limit_for(packed: int) -> int:
    """The bytes to which `packed` bytes may expand."""
    return min(max(FLOOR, RATIO * packed), sheet.MAX_BYTES)


def check_expansion(path: Path, unpacked: int, fix: str, packed: int | None = None) -> None:
    """Refuse a file whose content takes `unpacked` bytes, if that passes the limit. `fix` ends the message.

    A reader that cannot know the size beforehand calls this as it goes, with the bytes read so far as `packed`.
    """
    packed = path.stat().st_size if packed is None else packed
    if unpacked > (limit := limit_for(packed)):
        bound = (
            f"{FLOOR >> 20} MiB and to over {RATIO} times its size" if limit < sheet.MAX_BYTES else f"{limit >> 30} GiB"
        )
        raise InputError(f"{path}: it expands to over {bound}, the limit. {fix}")
