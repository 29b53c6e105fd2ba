"""The user's table of devices: a row for each client, or for each span in which it is online."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.spelling import finder
from fedsim.data.table import Table
from fedsim.runtimes.devices.availability import Floats, Span
from fedsim.scenario.devices import FASTEST, RATES, SLOWEST

logger = logging.getLogger("fedsim")

_CLIENT = "client"
_LATEST = 1e12
_RANGES = dict.fromkeys(RATES, (SLOWEST, FASTEST, "above 0")) | {
    "dropout": (0, 1, "from 0 to 1"),
    "start": (0, _LATEST, "of seconds from the start of the run"),
    "end": (0, _LATEST, "of seconds from the start of the run"),
}
_FORM = f"Give it the column client, and any of {', '.join(_RANGES)}."


@dataclass
class Trace:
    figures: dict[str, dict[int, float]] = field(default_factory=dict)
    """By column, then by client number."""
    spans: dict[int, list[Span]] = field(default_factory=dict)


def read_trace(path: Path, clients: Sequence[str], period: float | None) -> Trace:
    table = _read(path)
    owners = _owners(table, clients)
    columns = {key: _column(table, key) for key in _RANGES if key in table.sheets[0].cells}
    trace, blank = Trace(), np.full(len(table), np.nan)
    starts, ends = columns.pop("start", blank), columns.pop("end", blank)
    for key, values in columns.items():
        known = trace.figures[key] = {}
        for row in np.flatnonzero(~np.isnan(values)).tolist():
            if known.setdefault(owners[row], values[row]) != values[row]:
                problem = f"differs from this client's earlier {known[owners[row]]:g}. Give each client one {key}."
                raise table.fault_at(key, row, problem)
    for row in np.flatnonzero(~(np.isnan(starts) & np.isnan(ends))).tolist():
        start = 0.0 if math.isnan(starts[row]) else float(starts[row])
        end = (period or math.inf) if math.isnan(ends[row]) else float(ends[row])
        if period and max(start, end) > period:
            problem = (
                f"is beyond devices.period, {period:g}. Raise that, or remove it so that the trace does not repeat."
            )
            raise table.fault_at("start" if start > period else "end", row, problem)
        if end < start:
            raise table.fault_at("end", row, f"is before the start, {start:g}. Correct one of them.")
        trace.spans.setdefault(owners[row], []).append((start, end))
    if absent := sorted(set(range(len(clients))) - set(owners)):
        message = "%s has no row for %d of the clients, such as %r. They follow the other keys of `devices`."
        logger.warning(message, path, len(absent), clients[absent[0]])
    return trace


def _read(path: Path) -> Table:
    if not path.is_file():
        raise SettingError("devices.trace", f"there is no file {path}. Correct the path.")
    table = Table(read_path(path, Reading(wanted=(_CLIENT,), verbatim=(_CLIENT,))).sheets)
    headers = table.sheets[0].headers
    if _CLIENT not in headers or headers.keys().isdisjoint(_RANGES):
        raise InputError(f"{path}: it has the columns {brief(list(headers.values()))}. {_FORM}")
    for key in [key for key in headers if key != _CLIENT and key not in _RANGES][:5]:
        logger.warning("%s: the column %s is not read. %s", path, brief(headers[key]), suggest(key, _RANGES))
    return table


def _owners(table: Table, clients: Sequence[str]) -> list[int]:
    number_of, names = finder(clients), table.texts(_CLIENT)
    found = {name: number_of(name) for name in set(names)}
    owners = [found[name] for name in names]
    if -1 in owners:
        row = owners.index(-1)
        raise table.fault_at(_CLIENT, row, f"is not one of the clients. {suggest(names[row], clients[:40])}")
    return owners


def _column(table: Table, key: str) -> Floats:
    """NaN stands for an empty cell."""
    low, high, wanted = _RANGES[key]
    try:
        parsed = table.parse(key)
    except InputError as error:  # its advice is for the data's own files
        raise InputError(str(error).replace("Set data.decimal to ',' or '.'.", "Write 1234 or 1.5.")) from None
    values, is_bound = parsed.values, False if parsed.bounds is None else parsed.bounds != 0
    if (is_bad := parsed.is_other | is_bound | (values < low) | (values > high)).any():
        raise table.fault_at(key, int(is_bad.argmax()), f"is not a number {wanted}. Correct it, or leave it empty.")
    return values
