"""The data files that a standing site offers, and how they are read."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsim.common.errors import InputError, SettingError
from fedsim.data.readers.listing import base_of, matches
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.sources import find_origin
from fedsim.deployment import kit
from fedsim.deployment.kit import Kit, check_overrides
from fedsim.deployment.limits import Limits
from fedsim.deployment.own_rows import OWN_KEYS

_NAMED = re.compile(r"([^\W_][\w.-]*)=(.+)")


@dataclass(frozen=True)
class Offer:
    name: str
    """Empty for the one that a study gets unless it asks for another."""
    data: str
    """The source, in a form that is found from any folder. `test` has the same form."""
    test: str | None
    code: tuple[Path, ...]
    """The files behind a source that is a function of the site's own."""

    @property
    def sources(self) -> list[str]:
        return list(filter(None, [self.data, self.test]))

    @property
    def paths(self) -> list[Path]:
        """The files and folders that its sources stand for today."""
        return [*self.code, *(path for pattern in self._patterns for path in matches(pattern))]

    @property
    def searched(self) -> list[Path]:
        """The folders in which its patterns look."""
        return [base_of(pattern) for pattern in self._patterns if not pattern.exists()]

    @property
    def _patterns(self) -> list[Path]:
        return [Path(source) for source in self.sources if os.path.isabs(source)]

    def mapping(self, own: Kit) -> Path:
        """Each has its own, because a column of one name may have other units in another file."""
        return own.path / (f"mapping.{self.name}.yaml" if self.name else kit.MAPPING)


@dataclass(frozen=True)
class Offering:
    """What the site's command says."""

    offers: dict[str, Offer]
    overrides: tuple[str, ...] = ()

    @classmethod
    def checked(cls, own: Kit, data: Sequence[str], tests: Sequence[str] = (), overrides: Sequence[str] = ()) -> Self:
        """Refuse now whatever would fail every study. Each file is given as FILE or as NAME=FILE."""
        offering = cls(_offers(data, tests), tuple(overrides))
        if not (data or offering.settings_for(loads_own_data=True)):
            raise InputError("--data: missing. Name this site's rows, for example --data patients.csv.")
        check_overrides(overrides, OWN_KEYS)
        Limits.read(own.path / kit.LIMITS)
        for path in mappings_in(own):
            SiteMapping.read(own.manifest.site, path)
        return offering

    def settings_for(self, loads_own_data: bool) -> tuple[str, ...]:
        """Select the overrides that apply: `client` ones if the client loads its own data, and else `data` ones."""
        return tuple(each for each in self.overrides if not each.startswith("data." if loads_own_data else "client."))


def mappings_in(own: Kit) -> list[Path]:
    return sorted(own.path.glob("mapping*.yaml"))


def _offers(data: Sequence[str], tests: Sequence[str]) -> dict[str, Offer]:
    sources, tested = _by_name("--data", data), _by_name("--test", tests)
    if strays := tested.keys() - sources.keys():
        form = f"{min(strays)}=FILE" if min(strays) else "FILE without a name"
        raise InputError(f"--test: there is no `--data {form}` for it to belong to. Give both the same name.")
    offers = {}
    for name, source in sources.items():
        given = {"--data": source} | ({"--test": tested[name]} if name in tested else {})
        try:
            origins = {key: find_origin(key, text, Path.cwd()) for key, text in given.items()}
        except SettingError as error:
            raise InputError(str(error)) from None
        code = tuple(Path(path) for origin in origins.values() for path in origin.digests())
        test = str(origins["--test"].stored) if name in tested else None
        offers[name] = Offer(name, str(origins["--data"].stored), test, code)
    return offers


def _by_name(option: str, arguments: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for argument in arguments:
        is_path = matches(Path(argument).absolute())  # a folder may be called year=2024
        named = None if is_path else _NAMED.fullmatch(argument)
        name, source = named.groups() if named else ("", argument)
        if name in found:
            twice = f"two are called {name!r}" if name else "two have no name"
            raise InputError(f"{option}: {twice}. Write each further one as NAME=FILE, such as labs=labs.csv.")
        found[name] = source
    return found
