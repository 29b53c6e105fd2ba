"""What data weighting tells of the sites, in clients.csv and in the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedsim import Cell, Exhibit, Forest, Note
from fedsim.clients.klevel.problems import chance
from fedsim.toolkit.data import Roster
from fedsim.toolkit.options import listed

NOISE, OWN, HELD_OUT = "noise", "pre-training", "judging"
"""The parts of a site's summary."""
_LEVEL = 0.01
"""The chance of naming any site where all are alike."""
_LISTED_AT_MOST = 10
_CAPTION = (
    "The weight of each site's rows in pre-training, lowest first. All start at 0.5. The 95% interval is how far other "
    "rows from the same sites could move a weight against the mean. Where intervals overlap, the order may be chance."
)


class Findings:
    """The conclusions from each site's `Weighting.summarize`. A real site may withhold any part of that."""

    def __init__(self, sites: Roster, summaries: Mapping[str, dict[str, Any]]) -> None:
        def told(name: str) -> dict[str, Any]:
            return {site: summary[name] for site, summary in summaries.items() if name in summary}

        self._sites, noises = sites, told(NOISE)
        # A site that withholds its noise is taken to be as noisy as any.
        assumed = np.array([noises.get(site, max(noises.values(), default=np.nan)) for site in sites])
        self._margins = chance.margins(assumed)
        own, held_out = ({site: chance.Sums(*sums) for site, sums in told(name).items()} for name in (OWN, HELD_OUT))
        self._p_values = chance.p_values(own, held_out)
        self._misfitting = [site for site, p in self._p_values.items() if p < _LEVEL]
        self._named = self._misfitting if len(sites) > 2 else []

    def describe(self, logits: Tensor, site: str) -> dict[str, Cell]:
        number = self._sites.numbers[site]
        weight = float(logits[number].sigmoid())
        margin = self._margins[number] * float(logits.sigmoid().mean())
        low, high = np.clip([weight - margin, weight + margin], 0, 1).tolist() if margin >= 0 else (None, None)
        return {
            "weight": weight,
            "weight_low": low,
            "weight_high": high,
            "rank": int((logits > logits[number]).sum()) + 1,
            "misfit_p": self._p_values.get(site),
            "named": int(site in self._named),
        }

    def report(self, logits: Tensor) -> Sequence[Exhibit]:
        sites = [self._sites[number] for number in logits.argsort(stable=True).tolist()]
        rows: dict[str, Any] = {site: self.describe(logits, site) for site in sites}
        weights, lows, highs = ([rows[site][f"weight{end}"] for site in sites] for end in ("", "_low", "_high"))
        return [
            Forest("Site weights", sites, weights, lows, highs, _CAPTION, "weight"),
            Note(" ".join(self._sentences(rows)), conclusion=True),
        ]

    def _sentences(self, rows: Mapping[str, Any]) -> Iterator[str]:
        if not self._p_values:
            yield "No site is named, because none could be tested. That takes global scope and sites with enough rows."
            return
        if self._named:
            named = [f"{site} ({_evidence(row)})" for site, row in rows.items() if row["named"]]
            yield (
                f"The model fits the rows of {_listed(named)} worse than the other sites' rows, by more than chance. "
                "The labels there are wrong, or follow the inputs in another way."
            )
        elif len(rows) == 2:
            yield "Two sites give no majority to judge by, so neither is named, and a low weight proves nothing."
            if self._misfitting:
                yield "Their rows do disagree, by more than chance."
        else:
            weights = [row["weight"] for row in rows.values()]
            yield (
                "No site is named, because the model fits no site's rows clearly worse than the others' "
                f"(the least p is {min(self._p_values.values()):.2g}, and naming takes under {_LEVEL}). "
                f"The weights run from {weights[0]:.2f} to {weights[-1]:.2f}."
            )
        if untested := [site for site in self._sites if site not in self._p_values]:
            yield f"There were too few rows, or no answer, to test {_listed(untested)}."


def _evidence(row: Mapping[str, Any]) -> str:
    interval = (
        "" if row["weight_low"] is None else f", 95% interval {row['weight_low']:.2f} to {row['weight_high']:.2f}"
    )
    p = "< 0.0001" if row["misfit_p"] < 1e-4 else f"= {row['misfit_p']:.4f}"
    return f"weight {row['weight']:.2f}{interval}; p {p}"


def _listed(sites: Sequence[str]) -> str:
    return f"{'site' if len(sites) == 1 else 'sites'} {listed(sites, _LISTED_AT_MOST)}"
