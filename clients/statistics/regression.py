"""A site's sums for a generalised linear model or a Cox model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsim import ClientData, Floor, Parts
from fedsim.clients.statistics.base import Floats, Objection, Summing, SummingClient, Sums, count_codes
from fedsim.clients.statistics.likelihoods import FAMILIES, Likelihood, best_fit, partial_likelihood
from fedsim.clients.statistics.linear_model import LinearModel
from fedsim.toolkit.survival import concordant_pairs

COUNTS, NEWTON, OWN_ESTIMATES, PAIRS = "counts", "newton", "own estimates", "pairs"
COX = "cox"
ROWS_FOR_EACH_TERM = 3
LARGEST_OFFSET = 30
FEW_CLASSES = np.arange(2, 10)
"""A label that ends at one of these may number some classes."""
_LARGEST_SUM = 1e15
"""Close to the range of secure aggregation. Only a Newton step that has overshot gives a larger sum."""


@dataclass(frozen=True)
class Options:
    """The strategy's options that decide which rows count."""

    imputes: bool = False
    offset: int | None = None
    """The index of an input, like `exposure`."""
    exposure: int | None = None


class _Used(NamedTuple):
    """The rows that are fitted."""

    values: Floats
    """The value of each input. Only imputation leaves a NaN among them."""
    y: Floats
    """The label, or whether the row had the event."""
    time: Floats
    offset: Floats


class RegressionClient(SummingClient):
    default_model = LinearModel
    reply_description = (
        "each term's counts and sums; at each Newton step the log-likelihood, the score and the information matrix; "
        "and its own estimates with their weights"
    )
    model: LinearModel
    options = Options()

    def steps(self) -> Mapping[str, Summing]:
        return {COUNTS: self.count, NEWTON: self.derivatives, OWN_ESTIMATES: self.own_estimates, PAIRS: self.pairs}

    def objection(self, instruction: Parts, data: ClientData, floor: Floor) -> Objection | None:
        """An information matrix holds the count of each pair of categories, and a score their counts of events."""
        rows = self._used(instruction, data)
        if not len(rows.y):
            return None
        columns = {each.column for each in self.model.inputs if each.level is not None}
        if len(rows.y) < max(ROWS_FOR_EACH_TERM * (len(self.model.inputs) - len(columns)), floor.min_count):
            return Objection.FEW_ROWS
        groups = [np.ones(len(rows.y), bool)]
        for column in (*rows.values.T, rows.y):
            if len(distinct := np.unique(known := column[~np.isnan(column)])) <= 2:
                groups += [column == value for value in distinct]
            elif len(floor.standing_out(known)):
                return Objection.STANDS_OUT
        members = np.array(groups, np.float64)
        is_rare = (
            floor.are_rare(members @ members.T).any() or floor.are_rare(np.isfinite(rows.values).sum(axis=0)).any()
        )
        return Objection.RARE_CELL if is_rare else None

    def count(self, instruction: Parts, data: ClientData) -> Sums:
        rows, floor = self._used(instruction, data), self.floor_of_sums(data)
        centred = (rows.values - instruction["centres"].numpy()) / instruction["scales"].numpy()
        present = np.isfinite(centred).sum(axis=0)
        told = np.where(floor.are_rare(len(rows.y) - present), len(rows.y), present)  # hides a few missing values
        x, is_level = data.train.x.numpy(), [each.kind == "categorical" for each in self.model.preparation.features]
        is_unfit = ~(np.abs(rows.offset) <= (np.inf if self.options.exposure is not None else LARGEST_OFFSET))
        return {
            "rows": len(rows.y),
            "present": told,
            "sums": np.nansum(centred, axis=0) * told / present.clip(min=1),
            "squares": np.nansum(centred**2, axis=0) * told / present.clip(min=1),
            "codes": count_codes(rows.values, floor),
            "label": [rows.y.sum(), np.abs(rows.y).sum()],
            "exposure": np.exp(rows.offset.clip(max=LARGEST_OFFSET)).sum(),
            # Each of these counts sites.
            "has_zero": (rows.y == 0).any(),
            "has_more": rows.y.max(initial=0) > FEW_CLASSES,
            "has_negative": (rows.y < 0).any(),
            "has_fraction": (rows.y % 1).any(),
            "has_unfit_offset": is_unfit.any() or not np.isfinite(rows.offset).all(),
            "has_unnamed": (x[:, is_level] < 0).any(),
            "has_rows": len(rows.y) > 0,
            "has_no_contrast": len(rows.y) > 0 and (not rows.y.any() or (self._is_binary and rows.y.all())),
            "has_test_rows": len(data.test) > 0,
        }

    def derivatives(self, instruction: Parts, data: ClientData) -> Sums:
        rows, coefficients = self._used(instruction, data), instruction["coefficients"].numpy()
        sums = self._likelihood(instruction, rows, instruction["site_effects"])(coefficients)._asdict()
        if all((np.abs(each) < _LARGEST_SUM).all() for each in sums.values()):
            return sums | {"overflows": 0}
        return Likelihood.flat(len(coefficients))._asdict() | {"overflows": 1}

    def own_estimates(self, instruction: Parts, data: ClientData) -> Sums:
        """The sums for Cochran's Q, from how far a fit to this site's rows alone moves each coefficient."""
        rows, terms = self._used(instruction, data), len(instruction["terms"])
        sums, least = np.zeros((4, terms)), self.own_floor(data).min_count
        outcomes = [rows.y.sum(), len(rows.y) - rows.y.sum()] if self._is_binary else [np.count_nonzero(rows.y)]
        if len(rows.y) >= ROWS_FOR_EACH_TERM * terms and min(outcomes) >= least:
            start = instruction["coefficients"].numpy()
            best, variances = best_fit(self._likelihood(instruction, rows, has_own_intercept=True), start)
            has_estimate = np.isfinite(variances[1:])
            moves, variances = (best - start)[1:][has_estimate], variances[1:][has_estimate]
            sums[:, has_estimate] = np.ones_like(moves), *(moves ** np.arange(3)[:, None] / variances)
        return {"sums": sums}

    def pairs(self, instruction: Parts, data: ClientData) -> Sums:
        rows = self._used(instruction, data)
        # A matrix product may round two equal rows differently, and so break their tie.
        risk = (self._design(instruction, rows) * instruction["coefficients"].numpy()).sum(axis=1)
        return {"pairs": concordant_pairs(rows.time, rows.y, risk + rows.offset)}

    @property
    def _is_binary(self) -> bool:
        return self.model.preparation.task == "classification"

    def _used(self, instruction: Parts, data: ClientData) -> _Used:
        options, inputs = self.options, self.model.inputs
        values, y = self.model.expand(data.train.x.double()).numpy(), data.train.y.double().numpy()
        columns = np.array([each.column for each in inputs])
        for index in instruction.get("as_gaps", ()):
            values[np.ix_(values[:, index] == 1, columns == columns[index])] = np.nan
        offset = np.zeros(len(y)) if options.offset is None else values[:, options.offset]
        is_gap = np.isnan(offset) | (np.isnan(values).any(axis=1) & (not options.imputes))
        if options.exposure is not None:
            is_gap |= np.isnan(exposure := values[:, options.exposure])
            offset = offset + np.log(exposure, where=exposure > 0, out=np.full(len(y), -np.inf))
        time, y = (y[:, 0], y[:, 1]) if y.ndim == 2 else (y, y)
        y = (y == self.model.preparation.positive).astype(np.float64) if self._is_binary else y
        return _Used(*(each[~is_gap] for each in (values, y, time, offset)))

    def _design(self, instruction: Parts, rows: _Used) -> Floats:
        """An intercept, and the terms about their means, so that an imputed value is zero."""
        centred = (rows.values[:, instruction["terms"]] - instruction["means"].numpy()) / instruction["scales"].numpy()
        return np.column_stack([np.ones(len(centred)), np.nan_to_num(centred)])

    def _likelihood(self, instruction: Parts, rows: _Used, has_own_intercept: bool) -> Callable[[Floats], Likelihood]:
        """Return the likelihood as a function of the coefficients."""
        x, unit = self._design(instruction, rows), instruction["unit"]

        def at(coefficients: Floats) -> Likelihood:
            linear = x @ coefficients + rows.offset / unit
            with np.errstate(all="ignore"):  # `derivatives` reports an overflow, and the server then halves its step
                if instruction["family"] == COX:
                    return partial_likelihood(x, rows.time, rows.y, linear)
                return FAMILIES[instruction["family"]].likelihood(x, rows.y / unit, linear, has_own_intercept)

        return at
