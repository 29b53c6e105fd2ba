"""A study in a kit: its content, which the server and the sites hold alike, and what each of them notes beside it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel

from fedsim.common.errors import InputError, brief, suggest
from fedsim.common.files import safe_name
from fedsim.deployment import kit, status_files
from fedsim.deployment.issuing import is_name
from fedsim.deployment.kit import Kit

SUBMITTED, STUDIES, CONTENT = "submitted", "studies", "content"
MOST_BYTES, MOST_FILES = 512 * 1024**2, 10_000
SUBMISSION, ROSTER, OUTCOME = "submission.json", "roster.json", "outcome.json"
SERVER_KEYS = "quorum", "runtime.timeout", "runtime.threads", "runtime.device"
"""The settings that a standing server may give a study."""
_LOCK = "lock"


class Cover(BaseModel):
    """`study.json`, which an approval covers with the scenario and its files."""

    name: str
    data: str = ""
    """The name under which the sites offer the rows. Their unnamed `--data` has none."""
    sites: list[str]
    """The sites that the study was submitted to."""
    columns: list[str] = []
    """The columns that a simulation read."""


class Submission(BaseModel):
    """What only the server knows of a study."""

    nanoseconds: int
    """When it was submitted, which decides its turn."""
    is_restricted: bool
    """Whether it is for the sites of its cover alone, and for none that is added."""
    server_rows: str | list[str] | dict[str, Any] | None = None
    overrides: list[str] = []
    """The overrides from `fedsim deploy retry`."""


class Roster(BaseModel):
    """The sites of a study that has begun."""

    sites: list[str]
    closed_because: str | None
    """Why no further site can join."""


class Outcome(BaseModel):
    state: Literal["finished", "failed", "cancelled"]
    error: str = ""
    sites: dict[str, str] = {}
    """Where each site stood, in words."""


@dataclass(frozen=True)
class Study:
    kit: Kit
    name: str

    @property
    def folder(self) -> Path:
        return self.kit.path / SUBMITTED / self.name

    @property
    def content(self) -> Path:
        return self.folder / CONTENT

    @property
    def results(self) -> Path:
        """A run folder at the server. At a site it holds the state, and in the end the site's model."""
        return self.kit.path / STUDIES / self.name

    @property
    def digest(self) -> str:
        """The digest of the content as it is on disk now, or empty if there is none."""
        try:
            paths = [self.content / name for name in kit.content_of(self.content)]
            return _fingerprint(self.content, stamps(paths)) if paths else ""
        except OSError:  # it is being replaced
            return ""

    @property
    def cover(self) -> Cover:
        if (cover := status_files.read(self.content / kit.STUDY, Cover)) is None:
            raise InputError(f"{self.content}: it has no {kit.STUDY}. Submit the study again.")
        return cover

    @property
    def submission(self) -> Submission:
        if (submission := status_files.read(self.folder / SUBMISSION, Submission)) is None:
            raise InputError(f"{self.folder}: it has no {SUBMISSION}. Submit the study again.")
        return submission

    @property
    def roster(self) -> Roster | None:
        return status_files.read(self.folder / ROSTER, Roster)

    @property
    def outcome(self) -> Outcome | None:
        try:
            return status_files.read(self.folder / OUTCOME, Outcome)
        except InputError as error:
            return Outcome(state="failed", error=str(error))

    def end(self, outcome: Outcome) -> None:
        """Record the outcome at the server, unless the coordinator has cancelled the study in the meantime."""
        with FileLock(self.folder / _LOCK):
            if not (self.folder / OUTCOME).exists():
                status_files.write(self.folder / OUTCOME, outcome)

    def cancel(self) -> None:
        with FileLock(self.folder / _LOCK):
            if (outcome := self.outcome) and outcome.state != "failed":
                raise InputError(f"study {self.name} is already {outcome.state}.")
            status_files.write(self.folder / OUTCOME, Outcome(state="cancelled"))

    def retry(self, overrides: Sequence[str] = ()) -> None:
        """The settings are those that only the server uses, so no site need approve again."""
        kit.check_overrides(overrides, SERVER_KEYS)
        if (outcome := self.outcome) and outcome.state != "failed":
            raise InputError(
                f"study {self.name} is {outcome.state}, and only a failed one can be retried. Submit it again."
            )
        if not (outcome or overrides):
            raise InputError(f"study {self.name} is still in the queue. To go on without a site, add quorum=N.")
        (submission := self.submission).overrides.extend(overrides)
        status_files.write(self.folder / SUBMISSION, submission)
        (self.folder / OUTCOME).unlink(missing_ok=True)

    def as_kit(self, **manifest: Any) -> Kit:
        """Give the kit as if it had been made with this study. Its paths are absolute."""
        return replace(
            self.kit,
            path=self.kit.path.absolute(),
            manifest=self.kit.manifest.model_copy(update=manifest),
            content=self.content.absolute(),
        )


def stamps(paths: Iterable[Path]) -> tuple[tuple[str, int, int, int], ...]:
    """It changes whenever one of these files is written, made or removed."""
    found = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(found)


@lru_cache(maxsize=1024)
def _fingerprint(content: Path, stamped: object) -> str:
    return kit.fingerprint_of(content)


def studies_in(own: Kit) -> list[Study]:
    """Other folders are none, such as one that is still being written."""
    folder = own.path / SUBMITTED
    entries = os.scandir(folder) if folder.is_dir() else ()
    return [Study(own, name) for name in sorted(each.name for each in entries if each.is_dir()) if is_name(name)]


def find_study(own: Kit, name: str) -> Study:
    """The name of the study's file will do too."""
    require_standing(own)
    studies = {study.name: study for study in studies_in(own)}
    if found := studies.get(name) or studies.get(Path(name).name.removesuffix(".yaml")):
        return found
    raise InputError(f"{own.path}: it has no study {brief(name)}. {suggest(name, studies) if studies else ''}".strip())


def require_standing(own: Kit) -> None:
    if not own.is_standing:
        raise InputError(
            f"{own.path}: this kit runs its own {kit.SCENARIO}, and takes no studies. To make the federation a "
            "standing one, move that file out of every kit."
        )


def prospects_of_newcomer(server: Kit, site: str) -> list[str]:
    """Which studies a site that has just been added can join."""
    lines = []
    for study in studies_in(server):
        if study.outcome or study.submission.is_restricted:
            continue
        if (roster := study.roster) is None:
            lines.append(f"Site {site} joins study {study.name} if it is connected when that begins.")
        elif roster.closed_because:
            lines.append(f"Site {site} cannot join study {study.name}, which has begun: {roster.closed_because}.")
        else:
            lines.append(f"Site {site} can join study {study.name}, which has begun, once it has approved it.")
    return [*lines, f"Each study that is submitted from now on waits for {site}, unless `--sites` leaves it out."]


def check_content(sizes: dict[str, int]) -> None:
    """`sizes` has each file's bytes by its name. Every name must be safe on any system, and count in the digest."""
    if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
        raise InputError(
            f"the study has {len(sizes):,} files of {sum(sizes.values()) / 1024**2:,.0f} MiB together, and the limit "
            f"is {MOST_FILES:,} files and {MOST_BYTES // 1024**2} MiB. Name a large model by its name on the hub."
        )
    if missing := {kit.SCENARIO, kit.STUDY} - sizes.keys():
        raise InputError(f"the study has no {min(missing)}.")
    for name in sizes.keys() - {kit.SCENARIO, kit.STUDY}:
        first, *parts = name.split("/")
        is_safe = all(part and safe_name(part) == part and part != "__pycache__" for part in parts)
        if first != kit.FILES or not parts or not is_safe:
            raise InputError(f"a study cannot carry a file called {brief(name)}. Rename it.")
