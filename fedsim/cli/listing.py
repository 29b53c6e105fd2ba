"""The text of `fedsim list`."""

from fedsim.common.errors import InputError, suggest
from fedsim.common.registry import KINDS
from fedsim.data import NAMED_SETS
from fedsim.runtimes import RUNTIMES
from fedsim.scenario import shipped


def describe_names(kind: str | None) -> str:
    registries = {"data": NAMED_SETS} | {known.plural: known.entries() for known in KINDS.values()}
    registries["runtimes"] = RUNTIMES
    tables = {"scenarios": {name: shipped.summary(path) for name, path in shipped.scenarios().items()}}
    tables |= {title: {name: entry.summary for name, entry in found.items()} for title, found in registries.items()}
    if kind is not None:
        plural = next((title for title in tables if title in (kind, f"{kind}s", f"{kind[:-1]}ies")), None)
        if plural is None:
            raise InputError(f"{kind}: there is no such kind. {suggest(kind, tables)}")
        tables = {plural: tables[plural]}
    width = max(len(name) for table in tables.values() for name in table)
    return "\n\n".join(
        "\n".join([title, *(f"  {name:<{width}}  {summary}" for name, summary in table.items())])
        for title, table in tables.items()
    )
