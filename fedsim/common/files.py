"""File operations that several parts of the framework share."""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path


def write_atomically(path: Path, content: bytes | Iterator[bytes]) -> None:
    """Replace a file so that a crash or a full disk leaves either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(content if isinstance(content, Iterator) else [content])
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def absolute(text: str | os.PathLike[str], folder: Path) -> Path:
    """The path that a user means by `text`, written in `folder`."""
    return (folder / os.path.expanduser(text)).resolve()


def safe_name(text: str) -> str:
    """Turn a user's text into a file name that is valid on any system. Other characters are written as %XX."""
    unsafe = r'[\x00-\x1f\x7f<>:"/\\|?*%]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).'
    name = re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", text, flags=re.IGNORECASE)
    return name if len(name.encode()) <= 200 else f"{name[:40]}-{sha256(text.encode()).hexdigest()[:16]}"


def from_here(path: Path) -> Path:
    """A path as a message shows it: relative, if it lies under the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
