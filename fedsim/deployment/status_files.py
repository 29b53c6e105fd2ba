"""What a running server or site leaves in its kit, so that `fedsim deploy status` needs no connection to it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedsim.common.errors import InputError
from fedsim.common.files import write_atomically

MISSING_SECONDS = 15.0
"""A site that has been silent for this long is missing. A live one speaks every few seconds, also while it works."""
STATUS, PROGRESS = "status.json", "progress.json"
_LOCK, _HEARD = "lock", "heard"
Stored = TypeVar("Stored", bound=BaseModel)


class SiteProgress(BaseModel):
    round: int = 0
    metrics: dict[str, float | None] = {}
    """On the site's own rows, before the floor withholds any."""


class SiteStatus(BaseModel):
    """A site as its server knows it."""

    presence: str = "missing"
    data: list[str] = []
    """The names of the further files that it offers."""
    epsilon: float | None = None
    """What DP-SGD has spent there over all studies, if it has run and has a bound."""


class StudyStatus(BaseModel):
    state: str = "waiting"
    sites: dict[str, str] = {}
    """Where each site stands, in words."""


class ServerStatus(BaseModel):
    sites: dict[str, SiteStatus] = {}
    studies: dict[str, StudyStatus] = {}
    """The studies that have not ended."""
    run: Path | None = None
    """The run folder of a kit with its own scenario."""


def read(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check its permissions.") from None
    except ValueError:
        raise InputError(f"{path}: it is damaged. Restore it from a copy, or delete it.") from None


def write(path: Path, value: BaseModel) -> None:
    """A file that already says this is left alone."""
    content = value.model_dump_json(indent=2).encode() + b"\n"
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)


def finished_summary(folder: Path) -> dict[str, Any] | None:
    """Read a run folder's summary.json if the run has finished. Unlike `Run`, this needs no torch."""
    with suppress(OSError, ValueError, TypeError):
        if (summary := dict(json.loads((folder / "summary.json").read_bytes()))).get("status") == "finished":
            return summary
    return None


@contextmanager
def running(folder: Path) -> Iterator[None]:
    """Only one process serves from a folder. The system releases its lock however that process ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            stack.enter_context(FileLock(folder / _LOCK, timeout=1))  # `is_running` holds it for a moment
        except Timeout:
            raise InputError(f"{folder}: another process already runs this kit. Stop it first.") from None
        yield


def is_running(folder: Path) -> bool:
    with suppress(FileNotFoundError, PermissionError):
        try:
            if folder.is_dir():
                with FileLock(folder / _LOCK, timeout=0.2):
                    pass
        except Timeout:
            return True
    return False


def note_heard(folder: Path) -> None:
    """A site has heard from its server."""
    with suppress(OSError):
        (folder / _HEARD).touch()


def is_connected(folder: Path) -> bool:
    heard = folder / _HEARD
    return heard.exists() and time.time() - heard.stat().st_mtime < MISSING_SECONDS and is_running(folder)
