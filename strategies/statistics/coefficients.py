"""A regression's estimates: on the scale of the fit, in the user's units, and as a paper shows them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import chdtrc, ndtr

from fedsim import Exhibit, Forest, Note, Parts, Table
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.likelihoods import Likelihood
from fedsim.strategies.statistics.base import Z_95, Totals, in_digits, p_value_text, quoted
from fedsim.strategies.statistics.terms import Term

INTERCEPT = "intercept"
_NAMES = {
    "gaussian": ("A linear regression", None),
    "binomial": ("A logistic regression", "odds ratio"),
    "poisson": ("A Poisson regression", "rate ratio"),
    "cox": ("A Cox model", "hazard ratio"),
}


class Fit:
    """Coefficients for an intercept and for terms that are centred and scaled, as the sites compute with them."""

    likelihood: Likelihood
    """The latest likelihood, without any penalty."""

    def __init__(self, family: str, terms: list[Term], counts: Totals, scales: Floats, as_gaps: list[int]) -> None:
        self.family, self.terms, self.counts, self.as_gaps = family, terms, counts, as_gaps
        self.inputs = [term.input for term in terms]
        self.means, self.scales = counts["means"][self.inputs], scales[self.inputs]
        rows, (total, size) = float(counts["rows"]), counts["label"].tolist()
        self.unit = (size / rows or 1.0) if family == "gaussian" else 1.0
        """The label's scale, so that its squares fit in the range of secure aggregation."""
        self.coefficients, self.covariance = np.zeros(len(terms) + 1), np.zeros((len(terms) + 1,) * 2)
        if family in ("binomial", "poisson"):
            self.coefficients[0] = math.log(total / (rows - total if family == "binomial" else counts["exposure"]))
        self.dispersion = 1.0
        self.notes: list[str] = []
        self.description = ""

    def instruction(self) -> Parts:
        tensors = {name: torch.tensor(getattr(self, name)) for name in ("means", "scales", "coefficients")}
        return tensors | {"family": self.family, "terms": self.inputs, "unit": self.unit, "as_gaps": self.as_gaps}

    def in_users_units(self) -> Floats:
        """Return the matrix that converts the coefficients to the user's units."""
        matrix = np.diag(np.append(1, 1 / self.scales))
        matrix[0, 1:] = -self.means / self.scales
        return self.unit * matrix

    def estimates(self, between_sites: dict[str, Floats]) -> "Estimates":
        matrix, shown = self.in_users_units(), slice(self.family == "cox", None)
        errors = np.sqrt(self.dispersion * np.diag(matrix @ self.covariance @ matrix.T))
        kind, ratio = _NAMES[self.family]
        return Estimates(
            [INTERCEPT, *(term.name for term in self.terms)][shown],
            [None, *(term.reference for term in self.terms)][shown],
            (matrix @ self.coefficients)[shown],
            errors[shown],
            {name: np.append(np.nan, values)[shown] for name, values in between_sites.items()},
            ratio,
            [f"{kind} {self.description}.", *self.notes],
        )


def heterogeneity(sums: Floats, dispersion: float) -> dict[str, Floats]:
    """Cochran's Q as a p-value, and Higgins and Thompson's I², from the sites' weighted estimates."""
    sites, weights, total, squares = sums
    freedom = np.where(sites > 1.5, sites.round() - 1, np.nan)
    q = ((squares - total**2 / weights.clip(min=1e-300)) / max(dispersion, 1e-300)).clip(min=1e-300)
    return {"i_squared": (1 - freedom / q).clip(min=0), "p_heterogeneity": chdtrc(freedom, q)}


class Estimates(NamedTuple):
    terms: list[str]
    references: list[str | None]
    values: Floats
    errors: Floats
    between_sites: dict[str, Floats]
    ratio: str | None
    """What the exponential of a coefficient is called."""
    notes: list[str]

    def table(self) -> Table:
        low, high = self.values - Z_95 * self.errors, self.values + Z_95 * self.errors
        columns: dict[str, Any] = {"term": self.terms, "estimate": self.values, "std_error": self.errors}
        with np.errstate(all="ignore"):  # what is not finite becomes an empty cell
            columns |= {"low": low, "high": high, "p_value": 2 * ndtr(-np.abs(self.values / self.errors))}
            if self.ratio:
                columns |= {"ratio": np.exp(self.values), "ratio_low": np.exp(low), "ratio_high": np.exp(high)}
        return Table("", columns | {"reference": self.references} | self.between_sites)

    def exhibits(self) -> list[Exhibit]:
        has_intercept = self.ratio != _NAMES["cox"][1]
        all_columns = self.table().columns
        columns: dict[str, Any] = {name: cells[has_intercept:] for name, cells in all_columns.items()}
        measure = self.ratio or "coefficient"
        shown = ("ratio", "ratio_low", "ratio_high") if self.ratio else ("estimate", "low", "high")
        values, lows, highs = (columns[name] for name in shown)
        meaning = "For one more unit of a number, and for a category against its reference, with the other terms fixed."
        # The numbers of a row have the same decimals, enough to tell the ends of its interval apart.
        sizes = [
            None if low is None or high is None else min(10 * (high - low), max(high, -low))
            for low, high in zip(lows, highs, strict=True)
        ]
        table = {
            "term": columns["term"],
            "against": [reference or "" for reference in columns["reference"]],
            measure: list(map(in_digits, values, sizes)),
            "95% interval": list(map("{} to {}".format, map(in_digits, lows, sizes), map(in_digits, highs, sizes))),
            "p": list(map(p_value_text, columns["p_value"])),
            "I² between sites": ["" if share is None else f"{share:.0%}" for share in columns["i_squared"]],
        }
        if not any(table["against"]):
            del table["against"]
        title = f"{measure.capitalize()}s"
        return [
            Note(" ".join(self.notes), conclusion=True),
            Note(_between_sites(columns["term"], columns["p_heterogeneity"])),
            Forest(title, columns["term"], values, lows, highs, "With 95% intervals.", measure, bool(self.ratio)),
            Table(title, table, f"{meaning} coefficients.csv has all the digits."),
        ]


def _between_sites(terms: list[str], p_values: list[float | None]) -> str:
    tested = {term: p for term, p in zip(terms, p_values, strict=True) if p is not None}
    if not tested:
        return "Fewer than two sites have enough rows for estimates of their own, so these are not compared."
    meaning = "I² is the share of the variation among the sites' own estimates that chance does not explain."
    if differing := [term for term, p in tested.items() if p < 0.05 / len(tested)]:
        return f"The sites' own estimates differ for {quoted(differing)} (Cochran's Q, Bonferroni's 5%). {meaning}"
    return f"The sites' own estimates differ no more than chance allows (Cochran's Q, Bonferroni's 5%). {meaning}"
