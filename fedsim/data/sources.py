"""What `data.source` or `data.test` stands for, and reading it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import isroutine
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedsim.common.errors import SettingError, blaming, suggest
from fedsim.common.files import absolute
from fedsim.common.randomness import keyed_globals
from fedsim.data import NAMED_SETS
from fedsim.data.named import NamedSet, local_folder
from fedsim.data.readers import hub
from fedsim.data.readers.listing import matches
from fedsim.data.readers.objects import read_object
from fedsim.data.readers.paths import read_path
from fedsim.data.readers.splits import SPLITS, TRAIN, read_splits, together
from fedsim.data.sheet import Reading, Source
from fedsim.data.spelling import name_key
from fedsim.scenario.data import DataSettings
from fedsim.scenario.document import Document
from fedsim.scenario.options import FUNCTION_NAME, check_option, parameters_of
from fedsim.scenario.plugins import Code, find_code
from fedsim.scenario.schema import Settings

AT_THE_SITES = "<the sites' own rows>"
"""The `data.source` of a deployment."""
_RUN_SEED = "run_seed"
"""The argument by which a function asks for the scenario's seed, so that each seed has other rows."""
Sources = dict[tuple[str, Reading], Source]
_shared: list[Sources] = []


@dataclass(frozen=True)
class Origin:
    stored: str | list[str] | dict[str, Any]
    """The source as the resolved scenario stores it."""
    read: Callable[[Reading], Source]
    named: NamedSet | None = None
    code: Code | None = None
    is_in_memory: bool = False
    arguments: str = ""
    """The arguments of a source that is a function, as text."""
    parts: tuple["Origin", ...] = ()

    def digests(self) -> dict[str, str]:
        found = self.code.digests() if self.code else {}
        return found | {path: digest for part in self.parts for path, digest in part.digests().items()}


@contextmanager
def sharing_sources(known: Sources | None = None) -> Iterator[Sources]:
    """Inside this block, each file is read once however many runs use it. `known` is what another process has read."""
    _shared.append(known or (_shared[-1] if _shared else {}))
    try:
        yield _shared[-1]
    finally:
        _shared.pop()


def read_source(origin: Origin, reading: Reading) -> Source:
    """Read a source. Within a comparison, each source is read only once.

    Args:
        origin: The source, from `find_origin`.
        reading: The options for reading it.

    Returns:
        An object with the lists `sheets`, `test` and `validation`. `Table(source.sheets)` gives the training rows.
    """
    memo = _shared[-1] if _shared and not origin.is_in_memory else {}
    if (key := (f"{origin.stored}{origin.arguments}", reading)) not in memo:
        memo[key] = origin.read(reading)
    return memo[key]


def with_inputs(reading: Reading, data: DataSettings) -> Reading:
    """Add the scenario's choice of input columns to a `Reading`. If it names some, no other is read as images."""
    named = data.keep or [*data.text, *filter(None, [data.messages])]
    return replace(reading, kept=tuple(map(name_key, named)) or None, dropped=tuple(map(name_key, data.drop)))


def find_origin(key: str, value: Any, folder: Path) -> Origin:
    """Resolve anything that `data.source` accepts, without reading its rows.

    Args:
        key: The scenario key that names the source, for errors.
        value: A path, a pattern, a list of them, a named set, a function or an object in memory.
        folder: The folder from which a relative path starts.

    Returns:
        The source, to pass to `read_source`.

    Raises:
        SettingError: If there is no such file or named set.
    """
    is_function = callable(value) and not hasattr(value, "__getitem__")
    if is_function or (isinstance(value, str) and FUNCTION_NAME.fullmatch(value)):
        code = find_code("data", value, folder, place=key)
        return Origin(code.name, partial(_call, key, code, {}), code=code)
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        parts = [find_origin(key, item, folder) for item in value]
        return Origin([str(part.stored) for part in parts], partial(_read_together, parts))
    if _names_parts(value) and _names_files(value):
        named_parts = {name: find_origin(f"{key}.{name}", part, folder) for name, part in value.items()}
        stored, own = {name: part.stored for name, part in named_parts.items()}, tuple(named_parts.values())
        is_in_memory = any(part.is_in_memory for part in own)
        return Origin(stored, partial(_read_value, named_parts, key), is_in_memory=is_in_memory, parts=own)
    if not isinstance(value, str):
        name = f"<{type(value).__name__}>"
        return Origin(name, partial(_read_value, value, key), is_in_memory=True)
    if value.startswith(hub.PREFIX):
        return Origin(value, partial(hub.read_hub, hub.parse(key, value)))
    if value in NAMED_SETS:
        named = resolve_name(NAMED_SETS[value].target)
        return Origin(value, partial(named.read, value), named)
    path = absolute(value, folder)
    if not value.strip() or not matches(path):
        path = (value.isidentifier() and local_folder(value)) or _refuse(key, value, path)
    return Origin(str(path), partial(read_path, path))


def with_arguments(origin: Origin, settings: Settings, document: Document) -> tuple[Origin, dict[str, Any]]:
    """The source with `data.options`, and those as they are stored. They lapse when an override replaces it."""
    key = "data.options"
    parameters = parameters_of(origin.code.target) if origin.code else {}
    arguments: dict[str, Any] = {_RUN_SEED: settings.seed} if parameters.pop(_RUN_SEED, None) else {}
    stored = {}
    for name, value in settings.data.options.items():
        place = f"{key}.{name}"
        if name in parameters:
            arguments[name], stored[name] = check_option(place, parameters[name], value, document.folder_of(place))
        elif document.is_overridden(place) or not document.is_overridden("data.source"):
            raise SettingError(place, f"{origin.stored} has no such option. {suggest(name, parameters)}")
    if origin.code and arguments:
        origin = replace(origin, read=partial(_call, "data.source", origin.code, arguments), arguments=repr(arguments))
    return origin, stored


def _names_parts(value: Any) -> bool:
    """Whether it has a source for each split, or for each site."""
    return isinstance(value, Mapping) and bool(value) and "x" not in value


def _names_files(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str)
    return any(map(_names_files, value.values())) if _names_parts(value) else isinstance(value, str) or isroutine(value)


def _read_value(value: Any, origin: str, reading: Reading) -> Source:
    if isinstance(value, Origin):
        return value.read(reading)
    if not _names_parts(value) or (TRAIN in value and not isinstance(value[TRAIN], Origin)):
        return read_object(value, origin, reading)
    if TRAIN in value:
        if others := [name for name in value if name not in SPLITS]:
            raise SettingError(f"{origin}.{others[0]}", "beside `train`, only `validation` and `test` can be named.")
        splits = {SPLITS[name]: part for name, part in value.items()}
        return read_splits(splits, lambda split, reading: splits[split].read(reading).sheets, reading)
    sites = {
        str(name): _read_value(part, f"{origin}, {name}", reading).changed(site=str(name), shares_site=True)
        for name, part in value.items()
    }
    sheets, test, validation = (
        [sheet for site in sites.values() for sheet in getattr(site, split)]
        for split in ("sheets", "test", "validation")
    )
    return Source(sheets, test, validation, frozenset(name for name, site in sites.items() if test and not site.test))


def _read_together(parts: list[Origin], reading: Reading) -> Source:
    return together([part.read(reading) for part in parts])


def _call(key: str, code: Code, arguments: dict[str, Any], reading: Reading) -> Source:
    # One key for every seed: the seed varies the split and the training, not the data.
    with blaming(key, f"calling {code.name}"), keyed_globals(0, "data function"):
        return _read_value(code.target(**arguments), code.name, reading)


def _refuse(key: str, text: str, path: Path) -> Path:
    if text == AT_THE_SITES:
        raise SettingError(key, "the rows are at the sites. Use `fedsim deploy`, or name rows to simulate with.")
    if text.startswith("<"):
        raise SettingError(key, f"the run was given a {text[1:-1]} from Python. Pass it again as an override.")
    if key == "data.test" and not path.suffix:
        raise SettingError(key, f"{text!r} is neither a share nor a file. Write a share as 0.2.")
    if text.isidentifier() or not text.strip():
        raise SettingError(key, f"{text!r} is neither a named set nor a file. {suggest(text, NAMED_SETS)}")
    # Only the prefix reaches the network: a name without it may be a mistyped path.
    on_hub = f", or write {hub.PREFIX}{text} for a data set on the Hugging Face hub" * hub.could_be_name(text)
    raise SettingError(key, f"there is no file {path}. Correct the path{on_hub}.")
