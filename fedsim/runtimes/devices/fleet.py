"""Every client's device, from the scenario or from the user's table with a row for each client or online span."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.common.csv_text import Columns
from fedsim.common.errors import InputError, SettingError, brief, suggest
from fedsim.common.randomness import stream
from fedsim.data.readers.paths import read_path
from fedsim.data.sheet import Reading
from fedsim.data.spelling import finder
from fedsim.data.table import Table
from fedsim.runtimes.devices.availability import Availability, Floats, Numbers, Span
from fedsim.scenario.devices import CHANCES, FASTEST, RATES, SLOWEST, DeviceSettings

logger = logging.getLogger("fedsim")

_USUAL_PERIOD = 3600.0
_KEYED_BY_NAME = 10_000
"""Later clients share one generator, because making one for each would take most of a minute for a million."""


class Fleet:
    """Arrays in the order of the clients. A value comes from the trace, else the tier, else the block itself."""

    def __init__(self, settings: DeviceSettings, clients: Sequence[str], seed: int) -> None:
        self.settings = settings
        names = sorted(settings.tiers or ())
        tier_of = _assigned_tiers(settings.tiers, len(clients), seed) if settings.tiers else np.zeros(len(clients), int)
        self.tiers: list[str] = np.array(names, object)[tier_of].tolist() if names else []
        trace = read_trace(Path(settings.trace), clients, settings.period) if settings.trace else Trace()
        members = [np.flatnonzero(tier_of == index) for index in range(len(names) or 1)]
        values: dict[str, Floats] = {}
        for key in (*RATES, *CHANCES):
            usual, values[key] = getattr(settings, key), np.empty(len(clients))
            forms = [settings.tiers[name].get(key, usual) for name in names] or [usual]
            for form, numbers in zip(forms, members, strict=True):
                values[key][numbers] = _drawn(form, key, clients, numbers, seed)
            for number, value in trace.values.get(key, {}).items():
                values[key][number] = value
        self.speed, self.upload, self.download = (values[key] for key in RATES)
        self.dropout = values["dropout"]

        period, shares = settings.period or _USUAL_PERIOD, values["availability"]
        shares[list(trace.spans)] = 1
        numbers = np.flatnonzero(shares < 1)
        starts = period * _draws(np.random.Generator.random, "availability", clients, numbers, seed)
        regular = np.column_stack([numbers, starts, starts + period * shares[numbers], np.full(len(numbers), period)])
        spans = {number: (own, settings.period) for number, own in trace.spans.items()}
        self.availability = Availability(len(clients), spans, regular)

    def describe(self) -> Columns:
        """Columns for clients.csv."""
        rates = {key: getattr(self, key) for key in RATES}
        tier = {"tier": self.tiers} if self.tiers else {}
        return tier | {key: rate for key, rate in rates.items() if np.isfinite(rate).any()}


def _assigned_tiers(tiers: dict[str, Any], clients: int, seed: int) -> Numbers:
    """Indices into the sorted names: in the stated shares, to the nearest client, and in a random order."""
    shares = np.array([tiers[name]["share"] for name in sorted(tiers)], float)
    counts = np.diff(np.rint(np.cumsum(shares) / shares.sum() * clients).astype(int), prepend=0)
    return stream(seed, "tiers").permutation(np.repeat(np.arange(len(tiers)), counts))


def _drawn(form: Any, key: str, clients: Sequence[str], numbers: Numbers, seed: int) -> Any:
    if form is None:
        return math.inf
    if not isinstance(form, dict):
        return np.array(form, float)[numbers % len(form)] if isinstance(form, list) else float(form)
    if "low" in form:
        draws = _draws(np.random.Generator.random, key, clients, numbers, seed).tolist()
        return [form["low"] * (form["high"] / form["low"]) ** draw for draw in draws]  # numpy's power rounds otherwise
    return form["median"] * _draws(lambda rng, size: rng.lognormal(0, form["sigma"], size), key, clients, numbers, seed)


def _draws(draw: Callable[..., Any], key: str, clients: Sequence[str], numbers: Numbers, seed: int) -> Floats:
    """One for each of these ascending client numbers. No draw depends on how many clients follow."""
    named, rest = np.split(numbers, [np.searchsorted(numbers, _KEYED_BY_NAME)])
    own = [draw(stream(seed, key, clients[number]), None) for number in named.tolist()]
    return np.concatenate([own, draw(stream(seed, key), rest[-1] + 1)[rest] if len(rest) else []])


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
    values: dict[str, dict[int, float]] = field(default_factory=dict)
    """By column, then by client number."""
    spans: dict[int, list[Span]] = field(default_factory=dict)


def read_trace(path: Path, clients: Sequence[str], period: float | None) -> Trace:
    table = _read(path)
    owners = _owners(table, clients)
    columns = {key: _column(table, key) for key in _RANGES if key in table.sheets[0].cells}
    trace, blank = Trace(), np.full(len(table), np.nan)
    starts, ends = columns.pop("start", blank), columns.pop("end", blank)
    for key, values in columns.items():
        known = trace.values[key] = {}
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
