"""The folder that one machine gets, and what it may trust of it."""

import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedsim.common.errors import InputError
from fedsim.deployment.address import Address
from fedsim.scenario import schema, user_code
from fedsim.scenario.document import Document, Overrides, read_document

logger = logging.getLogger("fedsim")

KIT_FORMAT = 1
MANIFEST, SCENARIO, FILES, STUDY = "kit.json", "scenario.yaml", "files", "study.json"
CA, CA_KEY, CERTIFICATE, SERVER_KEY, SITE_KEY = "ca.crt", "ca.key", "server.crt", "server.key", "site.key"
ADMITTED, LIMITS, MAPPING, RUNS = "admitted", "limits.yaml", "mapping.yaml", "runs"
Role = Literal["server", "site"]


class Manifest(BaseModel):
    format: int = KIT_FORMAT
    role: Role
    address: str
    site: str = ""
    sites: list[str] = []
    """For a site, those that there were when its kit was made."""
    columns: list[str] = []
    """The columns that the simulated model read."""
    server_rows: str | list[str] | dict[str, Any] | None = None
    """The scenario's `data.server`. Only the server's kit has it."""


@dataclass(frozen=True)
class Kit:
    path: Path
    manifest: Manifest
    content: Path
    """The folder of the scenario and its files: the kit's own, or that of one study."""

    @classmethod
    def open(cls, path: Path, role: Role | None = None) -> "Kit":
        usual = {"server": "KITS/server", "site": "KITS/sites/NAME", None: "KITS/server or KITS/sites/NAME"}[role]
        try:
            written = json.loads((path / MANIFEST).read_bytes())
            if written["format"] > KIT_FORMAT:
                raise InputError(f"{path}: a later fedsim made this kit. Upgrade fedsim.")
            manifest = Manifest.model_validate(written)
        except OSError:
            raise InputError(f"{path}: there is no kit here. Name {usual}, which `fedsim deploy init` makes.") from None
        except (ValueError, ValidationError, KeyError, TypeError, RecursionError):
            raise InputError(f"{path / MANIFEST}: it is damaged. Copy the kit again.") from None
        if role and manifest.role != role:
            raise InputError(f"{path}: this kit is for `fedsim deploy {manifest.role}`. Use that, or name {usual}.")
        return cls(path, manifest, path)

    @property
    def is_standing(self) -> bool:
        """Whether it serves the studies that are submitted, and not one scenario of its own."""
        return not (self.path / SCENARIO).exists()

    @cached_property
    def address(self) -> Address:
        return Address.parse(self.manifest.address, str(self.path / MANIFEST))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.content)

    def document(self, overrides: Overrides, allowed: tuple[str, ...]) -> Document:
        document = read_document(self.content / SCENARIO, overrides)
        _refuse_fixed(document, allowed)
        user_code.make_importable((self.content / FILES).resolve())
        document.name = "deployment"
        return document

    def admitted(self) -> dict[bytes, str]:
        """A server's sites, by public key. It follows the folder, so a revocation counts at once."""
        try:
            folder = self.path / ADMITTED
            return _read_keys(folder, folder.stat().st_mtime_ns, int(time.monotonic()))
        except FileNotFoundError:
            return {}

    def warn_if_exposed(self, name: str) -> None:
        path = self.path / name
        if os.name == "posix" and path.exists() and path.stat().st_mode & 0o077 and self.path.stat().st_mode & 0o011:
            logger.warning("%s: other users of this machine can read it. Run: chmod 600 %s", path, path)


def check_overrides(overrides: Overrides, allowed: tuple[str, ...]) -> None:
    """For a standing machine, which has no scenario yet to apply them to."""
    with (document := read_document({"data": "any"}, overrides)).locating():
        _refuse_fixed(document, allowed)
        schema.validate(document.values)


def _refuse_fixed(document: Document, allowed: tuple[str, ...]) -> None:
    if fixed := document.overridden_outside(allowed):
        raise InputError(
            f"override {fixed[0]}: every machine must have the same, so it belongs in the coordinator's scenario. "
            f"Here only these can change: {', '.join(allowed)}."
        )


@lru_cache(maxsize=1)
def _read_keys(folder: Path, changed: int, second: int) -> dict[bytes, str]:
    """The other arguments only end the caching. The second is for file systems whose times are coarse."""
    keys = {}
    for path in folder.glob("*.pub"):
        with suppress(FileNotFoundError):
            keys[path.read_bytes().replace(b"\r\n", b"\n")] = path.stem
    return keys


def content_of(folder: Path) -> list[str]:
    """The names of all the files that decide what a machine computes."""
    paths = [folder / SCENARIO, folder / STUDY, *(folder / FILES).rglob("*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file() and not _is_litter(path))


def fingerprint_of(folder: Path) -> str:
    digest = sha256()
    for name in content_of(folder):
        content = (folder / name).read_bytes()
        is_text = name.endswith((".py", ".yaml", ".csv"))  # a copy to Windows may change its line ends
        content = content.replace(b"\r\n", b"\n") if is_text else content
        digest.update(sha256(name.encode() + b"\0" + content).digest())
    return digest.hexdigest()


def _is_litter(path: Path) -> bool:
    return path.parent.name == "__pycache__" or path.name in (".DS_Store", "Thumbs.db")
