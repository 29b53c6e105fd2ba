"""A site's mapping: the names, units and codes of its file, and those of the study that they stand for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.files import absolute
from fedsim.data.spelling import finder, name_key
from fedsim.scenario.block import Block, Name
from fedsim.scenario.document import Document
from fedsim.scenario.small_file import read_small_file, validated

KEY, FILE = "data.mappings", "mapping.yaml"
_EXAMPLE = "columns: {glucose: {from: GLU, scale: 18}}"


def _as_number(value: Any) -> Any:
    """No decimal is exactly a twelfth, so 1/12 is taken too."""
    with suppress(ValueError, ArithmeticError):
        if isinstance(value, str):
            above, below = value.split("/")
            return float(above) / float(below)
    return value


def _not_zero(scale: float) -> float:
    if not scale:
        raise ValueError("a number other than 0, which would make every value the same")
    return scale


class Column(Block):
    """The new value is the old one times `scale`, plus `offset`."""

    source: Name | None = Field(default=None, alias="from")
    scale: Annotated[float, BeforeValidator(_as_number), AfterValidator(_not_zero)] = 1.0
    offset: Annotated[float, BeforeValidator(_as_number)] = 0.0

    @property
    def converts(self) -> bool:
        return (self.scale, self.offset) != (1, 0)


class _Keys(Block):
    columns: Any = Field(default={})
    values: Any = Field(default={})


class _Value(Block):
    new: Name | None = None


@dataclass(frozen=True)
class SiteMapping:
    """`columns` and `values` are keyed by the study's name for a column."""

    site: str
    columns: dict[str, Column] = field(default_factory=dict)
    values: dict[str, dict[str, str | None]] = field(default_factory=dict)
    file: Document | None = None
    """Where it is written, unless that is the scenario."""
    usual: tuple[str, ...] = ()
    """The columns that a real site knows the study to have."""

    @classmethod
    def read(cls, site: str, path: Path) -> "SiteMapping":
        file = read_small_file(path, _EXAMPLE)
        return cls(site, file=file)._filled(file.values)

    @classmethod
    def none_in(cls, site: str, path: Path) -> "SiteMapping":
        """Make the empty mapping of a real site that has no such file."""
        return cls(site, file=Document({}, label=str(path)))

    @property
    def is_empty(self) -> bool:
        return not (self.columns or self.values)

    @property
    def origin(self) -> str:
        return self.file.label if self.file else f"{KEY}.{self.site}"

    def stored(self) -> dict[str, Any]:
        """Give the mapping as a scenario or a mapping.yaml holds it."""
        columns = {name: own.model_dump(by_alias=True, exclude_defaults=True) for name, own in self.columns.items()}
        return {key: block for key, block in {"columns": columns, "values": self.values}.items() if block}

    def column(self, name: str) -> Column:
        return next((own for new, own in self.columns.items() if name_key(new) == name_key(name)), Column())

    def source_of(self, name: str) -> str:
        """What the file calls one of the study's columns."""
        return self.column(name).source or name

    def values_of(self, name: str) -> dict[str, str | None]:
        return next((own for new, own in self.values.items() if name_key(new) == name_key(name)), {})

    def only(self, is_kept: Callable[[str], bool]) -> "SiteMapping":
        """Restrict the mapping to some of the study's columns."""
        columns = {name: own for name, own in self.columns.items() if is_kept(name)}
        return replace(self, columns=columns, values={name: own for name, own in self.values.items() if is_kept(name)})

    def describe(self) -> list[str]:
        """A line for each column that it changes."""
        lines = []
        for name in {name_key(name): name for name in (*self.columns, *self.values)}.values():
            own, pairs = self.column(name), self.values_of(name).items()
            steps = [f"{old!r} as {'missing' if new is None else repr(new)}" for old, new in pairs]
            if own.scale != 1:
                steps.append(f"times {own.scale:.10g}")
            if own.offset:
                steps.append(f"{'plus' if own.offset > 0 else 'minus'} {abs(own.offset):.10g}")
            lines.append(", ".join([f"{name!r} is the file's {self.source_of(name)!r}", *steps]))
        return lines

    @contextmanager
    def locating(self) -> Iterator[str]:
        """Gives what to put before a key such as `columns.age` in a SettingError, and adds the file and the line."""
        with self.file.locating() if self.file else nullcontext():
            yield "" if self.file else f"{KEY}.{self.site}."

    def _filled(self, written: dict[str, Any]) -> "SiteMapping":
        with self.locating() as prefix:
            keys = validated(_Keys, written, prefix)
            return replace(
                self,
                columns=_columns(keys.columns, f"{prefix}columns"),
                values=_values(keys.values, f"{prefix}values"),
            )


def read_mappings(written: Mapping[str, Any], document: Document) -> list[SiteMapping]:
    """Read `data.mappings`, in which each mapping is a block or the path of a file."""
    mappings = []
    for site, own in _by_name(written, KEY, "{north: north.yaml}").items():
        key = f"{KEY}.{site}"
        if isinstance(own, str):
            if not (path := absolute(own, document.folder_of(key))).is_file():
                raise SettingError(key, f"there is no file {path}. Correct the path, or write the mapping here.")
            mappings.append(SiteMapping.read(site, path))
        elif isinstance(own, dict):
            mappings.append(SiteMapping(site)._filled(own))
        elif own is not None:
            raise SettingError(key, f"it is {brief(own)}. Make it a path, or a block such as {{{_EXAMPLE}}}.")
    return mappings


def stored_by_site(mappings: list[SiteMapping], sites: list[str], is_strict: bool) -> dict[str, dict[str, Any]]:
    """Key the mappings by the names in `sites`. Unless `is_strict`, one may be for no site, as a test file's is."""
    find = finder(sites)
    for mapping in mappings:
        if is_strict and find(mapping.site) < 0:
            problem = f"there is no site {mapping.site!r}. {suggest(mapping.site, sites[:40])}"
            raise SettingError(f"{KEY}.{mapping.site}", problem)
    return {sites[find(own.site)]: own.stored() for own in mappings if find(own.site) >= 0 and not own.is_empty}


def _by_name(block: Any, key: str, example: str) -> dict[str, Any]:
    if not isinstance(block, dict):
        raise SettingError(key, f"it is {brief(block)}. Make it a block such as {example}.")
    names: dict[str, str] = {}
    for name in block:
        if (twin := names.setdefault(name_key(name), name)) != name:
            raise SettingError(
                f"{key}.{name}", f"it and {twin!r} are one name, since letter case is ignored. Keep one."
            )
    return block


def _columns(block: Any, key: str) -> dict[str, Column]:
    columns, taken = {}, dict[str, str]()
    for name, own in _by_name(block, key, "{glucose: {from: GLU, scale: 18}}").items():
        if own is None or not name.strip():
            raise SettingError(f"{key}.{name}", "it is empty. Write the study's name and the file's: `glucose: GLU`.")
        columns[name] = validated(Column, own if isinstance(own, dict) else {"from": own}, f"{key}.{name}.")
        source = columns[name].source or name
        if (twin := taken.setdefault(name_key(source), name)) != name:
            problem = f"it and {twin!r} both come from {source!r}, and a column can become only one. Keep one."
            raise SettingError(f"{key}.{name}", problem)
    return columns


def _values(block: Any, key: str) -> dict[str, dict[str, str | None]]:
    values: dict[str, dict[str, str | None]] = {}
    for name, pairs in _by_name(block, key, "{sex: {M: male, F: female}}").items():
        if not isinstance(pairs, dict):
            raise SettingError(
                f"{key}.{name}", f"it is {brief(pairs)}. Make it a block such as {{M: male, F: female}}."
            )
        for old, new in pairs.items():
            if isinstance(new, list | dict):
                problem = f"it is {brief(new)}. Make it the one value that {old!r} becomes, or null for missing."
                raise SettingError(f"{key}.{name}.{old}", problem)
            values.setdefault(name, {})[old] = validated(_Value, {"new": new}, f"{key}.{name}.{old}.").new
    return values
