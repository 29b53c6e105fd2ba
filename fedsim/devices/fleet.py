"""Every client's device."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.devices.availability import Availability, Floats, Span
from fedsim.devices.trace import Trace, read_trace
from fedsim.randomness import stream
from fedsim.scenario.devices import CHANCES, RATES, DeviceSettings

_USUAL_PERIOD = 3600.0


class Fleet:
    """Arrays in the order of the clients. A figure comes from the trace, else the tier, else the block itself."""

    def __init__(self, settings: DeviceSettings, clients: Sequence[str], seed: int) -> None:
        self.settings = settings
        self.tiers = _dealt_tiers(settings.tiers, len(clients), seed) if settings.tiers else []
        trace = read_trace(Path(settings.trace), clients, settings.period) if settings.trace else Trace()
        figures: dict[str, Floats] = {}
        for key in (*RATES, *CHANCES):
            usual = getattr(settings, key)
            forms = [settings.tiers[tier].get(key, usual) for tier in self.tiers] or [usual] * len(clients)
            figures[key] = np.array([_drawn(form, key, clients, n, seed) for n, form in enumerate(forms)], float)
            for number, value in trace.figures.get(key, {}).items():
                figures[key][number] = value
        self.speed, self.upload, self.download = (figures[key] for key in RATES)
        self.dropout = figures["dropout"]

        period = settings.period or _USUAL_PERIOD
        spans: dict[int, tuple[list[Span], float | None]] = {}
        for number in np.flatnonzero(figures["availability"] < 1).tolist():
            start = period * stream(seed, "availability", clients[number]).random()
            spans[number] = [(start, start + period * figures["availability"][number])], period
        spans |= {number: (own, settings.period) for number, own in trace.spans.items()}
        self.availability = Availability(len(clients), spans)

    def describe(self, number: int) -> dict[str, Any]:
        """Columns for clients.csv."""
        rates = {key: float(getattr(self, key)[number]) for key in RATES}
        tier = {"tier": self.tiers[number]} if self.tiers else {}
        return tier | {key: rate for key, rate in rates.items() if math.isfinite(rate)}


def _dealt_tiers(tiers: dict[str, Any], clients: int, seed: int) -> list[str]:
    """In the stated shares, to the nearest client, and in a random order."""
    names = sorted(tiers)
    shares = np.array([tiers[name]["share"] for name in names], float)
    counts = np.diff(np.rint(np.cumsum(shares) / shares.sum() * clients).astype(int), prepend=0)
    return [names[place] for place in stream(seed, "tiers").permutation(np.repeat(np.arange(len(names)), counts))]


def _drawn(form: Any, key: str, clients: Sequence[str], number: int, seed: int) -> float:
    if form is None:
        return math.inf
    if isinstance(form, dict):
        rng = stream(seed, key, clients[number])
        if "low" in form:
            return float(form["low"] * (form["high"] / form["low"]) ** rng.random())
        return float(form["median"] * rng.lognormal(0, form["sigma"]))
    return float(form[number % len(form)] if isinstance(form, list) else form)
