"""What a study asks of a site, read from its scenario alone. Nothing that it names is opened or imported."""

from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

from fedsim.common.errors import SettingError, brief
from fedsim.common.registry import DEPLOYMENT
from fedsim.data.server_rows import AT_THE_SERVER
from fedsim.data.sources import AT_THE_SITES
from fedsim.scenario import schema
from fedsim.scenario.data import THE_CLIENTS_OWN
from fedsim.scenario.document import Document
from fedsim.scenario.options import FUNCTION_NAME

_CODE_IN_DATA = "task", "transform", "collate"
_ONLY_WORDS = "evaluate", "runtime", "privacy", "partition.column"
"""Their texts are choices and the names of columns, as are those of `data`."""


def refuse_outside(document: Document) -> None:
    """A relative path stays inside the study's content, because the site's process works in that folder."""
    settings, data = schema.validate(document.values), document.values.get("data") or {}
    allowed = {
        "data.source": data.get("source") in (AT_THE_SITES, THE_CLIENTS_OWN),
        "data.test": isinstance(settings.data.test, float | None),
        "data.server": settings.data.server in (None, 0.0, AT_THE_SERVER),
        "data.options": not data.get("options"),
        "data.mappings": not data.get("mappings"),
        "runtime.name": settings.runtime.name == DEPLOYMENT,  # under another, the noise would follow the seed
    }
    if key := next((key for key, is_allowed in allowed.items() if not is_allowed), None):
        raise SettingError(key, "each site decides this for itself, and a study cannot. Remove it.")
    for key, text in _texts("", document.values):
        path = PureWindowsPath(text)  # which knows both separators
        if path.anchor or text.startswith("~") or ".." in path.parts:
            problem = f"{brief(text)} lies outside the study, and a site reads only what it offers"
            raise SettingError(key, f"{problem}. Name a file of this machine, which then travels with the study.")


def code_named(document: Document) -> list[str]:
    """List the code that a scenario names, by file or by import path."""
    return list(dict.fromkeys(text for _, text in _texts("", document.values) if FUNCTION_NAME.fullmatch(text)))


def addresses_named(document: Document) -> list[str]:
    return list(dict.fromkeys(text for _, text in _texts("", document.values) if "://" in text))


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each text that might name a file or code, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(key, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            inner = f"{key}.{name}" if key else str(name)
            if inner not in _ONLY_WORDS and (key != "data" or name in _CODE_IN_DATA):
                yield from _texts(inner, item)
