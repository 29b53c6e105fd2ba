"""Every client's device."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.common.csv_text import Columns
from fedsim.common.randomness import stream
from fedsim.runtimes.devices.availability import Availability, Floats, Numbers
from fedsim.runtimes.devices.trace import Trace, read_trace
from fedsim.scenario.devices import CHANCES, RATES, DeviceSettings

_USUAL_PERIOD = 3600.0
_KEYED_BY_NAME = 10_000
"""Later clients share one generator, because making one for each would take most of a minute for a million."""


class Fleet:
    """Arrays in the order of the clients. A figure comes from the trace, else the tier, else the block itself."""

    def __init__(self, settings: DeviceSettings, clients: Sequence[str], seed: int) -> None:
        self.settings = settings
        names = sorted(settings.tiers or ())
        tier_of = _dealt_tiers(settings.tiers, len(clients), seed) if settings.tiers else np.zeros(len(clients), int)
        self.tiers: list[str] = np.array(names, object)[tier_of].tolist() if names else []
        trace = read_trace(Path(settings.trace), clients, settings.period) if settings.trace else Trace()
        members = [np.flatnonzero(tier_of == place) for place in range(len(names) or 1)]
        figures: dict[str, Floats] = {}
        for key in (*RATES, *CHANCES):
            usual, figures[key] = getattr(settings, key), np.empty(len(clients))
            forms = [settings.tiers[name].get(key, usual) for name in names] or [usual]
            for form, numbers in zip(forms, members, strict=True):
                figures[key][numbers] = _drawn(form, key, clients, numbers, seed)
            for number, value in trace.figures.get(key, {}).items():
                figures[key][number] = value
        self.speed, self.upload, self.download = (figures[key] for key in RATES)
        self.dropout = figures["dropout"]

        period, shares = settings.period or _USUAL_PERIOD, figures["availability"]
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


def _dealt_tiers(tiers: dict[str, Any], clients: int, seed: int) -> Numbers:
    """Places among the sorted names: in the stated shares, to the nearest client, and in a random order."""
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
