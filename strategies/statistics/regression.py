"""A regression fitted by Newton's method on the sites' summed derivatives."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from fedsim import Client, Exhibit, InputError, Parts, Round, SettingError, Steps, Weights
from fedsim.clients.statistics.base import CODES, Floats
from fedsim.clients.statistics.likelihoods import Likelihood
from fedsim.clients.statistics.linear_model import LinearModel
from fedsim.clients.statistics.regression import (
    COUNTS,
    FEW_CLASSES,
    LARGEST_OFFSET,
    NEWTON,
    OWN_ESTIMATES,
    ROWS_FOR_EACH_TERM,
    Options,
    RegressionClient,
)
from fedsim.strategies.statistics import newton
from fedsim.strategies.statistics.base import Analysis, Asking, Totals, is_nearly_constant, quoted
from fedsim.strategies.statistics.coefficients import Estimates, Fit, heterogeneity
from fedsim.strategies.statistics.terms import Inputs, Term
from fedsim.toolkit.options import Name

COEFFICIENTS = "coefficients.csv"
_SITE_COUNTS = "zero", "negative", "fraction", "unfit_offset", "unnamed", "rows", "no_contrast", "test_rows"


class Regression(Analysis):
    """What `glm` and `cox` share. The whole fit is one round, with a request for each Newton step."""

    client = "regression"
    outputs = (COEFFICIENTS,)
    site_effects = True
    exposure: str | None = None

    def __init__(
        self,
        reference: Annotated[
            dict[Name, Name], Field(description="The reference category of each column. Default: its first.")
        ] = {},  # noqa: B006
        offset: Annotated[Name | None, Field(description="A column whose coefficient is fixed at 1.")] = None,
        ridge: Annotated[
            float,
            Field(
                ge=0, le=1e12, description="The L2 penalty: `ridge / 2` times each squared standardised coefficient."
            ),
        ] = 0.0,
        impute: Annotated[
            bool, Field(description="Replace a missing value with its column's mean, instead of leaving its row out.")
        ] = False,
    ) -> None:
        self.reference, self.offset, self.ridge, self.impute = reference, offset, ridge, impute
        self.result: dict[str, Any] = {}

    @abstractmethod
    def family_of(self, counts: Totals, round: Round) -> str:
        """The regression's family. Raises InputError if the label does not suit it."""

    @abstractmethod
    def finish(self, fit: Fit, round: Round) -> Asking[None]:
        """Complete the fit once its coefficients are found, and record its metrics."""

    def setup(self, round: Round) -> None:
        super().setup(round)
        if not isinstance(round.model, LinearModel):
            raise SettingError("model", "a regression has its own model. Remove it.")
        inputs = self._inputs = Inputs(self._features, self.reference)
        offset, exposure = (
            inputs.number(self.offset, "strategy.offset"),
            inputs.number(self.exposure, "strategy.exposure"),
        )
        self._options = Options(self.impute, offset, exposure)

    def equip(self, client: Client, round: Round) -> None:
        super().equip(client, round)
        assert isinstance(client, RegressionClient)
        client.options = self._options

    def analyse(self, round: Round) -> Steps:
        fit = yield from self._plan(round)
        has_intercept = not self.site_effects
        start = fit.coefficients[not has_intercept :]
        spreads = np.where(self._inputs.is_level, 1.0, fit.counts["spreads"] / self._inputs.scales)[fit.inputs]
        penalty = np.append([0.0] * has_intercept, self.ridge * spreads**2)

        def evaluate(free: Floats) -> Asking[Likelihood | None]:
            fit.coefficients[not has_intercept :], own = free, slice(not has_intercept, None)
            if (found := (yield from self.likelihood(fit, self.site_effects))) is None:
                return None
            fit.likelihood = found
            score, information = found.score[own] - penalty * free, found.information[own, own] + np.diag(penalty)
            return found._replace(value=found.value - penalty @ free**2 / 2, score=score, information=information)

        try:
            best, there = yield from newton.maximise(evaluate, start.copy())
        except newton.NoBestFit as error:
            raise self._explain(
                error, [fit.terms[index - has_intercept] for index in error.terms if index >= has_intercept]
            ) from None
        fit.coefficients[not has_intercept :] = best
        fit.covariance[not has_intercept :, not has_intercept :] = newton.solve(there.information, np.eye(len(best)))
        own = yield from self.total(OWN_ESTIMATES, fit.instruction(), {"sums": (4, len(fit.terms))})
        yield from self.finish(fit, round)
        self.result = fit.estimates(heterogeneity(own["sums"], fit.dispersion))._asdict()
        return {name: value - round.weights[name] for name, value in self._weights(fit).items()}

    def likelihood(self, fit: Fit, site_effects: bool) -> Asking[Likelihood | None]:
        size = len(fit.coefficients)
        shapes = {"value": (), "score": (size,), "information": (size, size), "weight": (), "pearson": ()}
        sums = yield from self.total(
            NEWTON, fit.instruction() | {"site_effects": site_effects}, shapes | {"overflows": ()}
        )
        if sums["overflows"]:
            return None
        return Likelihood(
            float(sums["value"]), sums["score"], sums["information"], float(sums["weight"]), float(sums["pearson"])
        )

    def report(self, round: Round) -> Sequence[Exhibit]:
        return Estimates(**self.result).exhibits() if self.result else ()

    def export(self, round: Round, folder: Path) -> None:
        Estimates(**self.result).table().write_csv(folder / COEFFICIENTS)

    def _count(self, as_gaps: list[int]) -> Asking[Totals]:
        inputs, width = self._inputs, len(self._inputs.all)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
            ["rows", "exposure", *(f"has_{n}" for n in _SITE_COUNTS)], ()
        )
        shapes |= dict.fromkeys(("present", "sums", "squares"), (width,)) | {
            "codes": (len(CODES), width),
            "label": (2,),
            "has_more": FEW_CLASSES.shape,
        }
        instruction: Parts = {"centres": torch.tensor(inputs.centres), "scales": torch.tensor(inputs.scales)}
        counts = yield from self.total(COUNTS, instruction | {"as_gaps": as_gaps}, shapes)
        means, squares = (counts[name] / counts["present"].clip(min=1) for name in ("sums", "squares"))
        spreads = inputs.scales * np.sqrt((squares - means**2).clip(min=0))
        return counts | {"means": inputs.centres + inputs.scales * means, "spreads": spreads}

    def _plan(self, round: Round) -> Asking[Fit]:
        """The rows and the terms. A coefficient that would describe fewer rows than the floor gets no term."""
        inputs, floor, as_gaps = self._inputs, round.floor, list[int]()
        yield from self.require_consent(round)
        counts = yield from self._count(as_gaps)
        while rare := np.flatnonzero(inputs.is_level & floor.are_rare(counts["sums"].round())).tolist():
            as_gaps += rare
            counts = yield from self._count(as_gaps)
        self._require_rows(counts, round)
        is_telling = ~inputs.is_level & is_nearly_constant(counts["codes"], counts["present"], floor)
        is_telling[[each for each in (self._options.offset, self._options.exposure) if each is not None]] = False
        is_usable = np.where(inputs.is_level, counts["sums"] > 0.5, ~is_telling)
        usable = [
            each
            for each in np.flatnonzero(is_usable).tolist()
            if each not in (self._options.offset, self._options.exposure)
        ]
        if not (terms := inputs.terms(usable)):
            raise SettingError("data.keep", "no column is left that varies among the rows. Name other columns.")
        if counts["rows"] <= len(terms) * (ROWS_FOR_EACH_TERM if floor.min_count > 1 else 1) + 1:
            raise SettingError(
                "data.keep",
                f"{len(terms):,} terms are too many for the rows that can be used. A model needs more rows than terms "
                f"and, under privacy.min_count, {ROWS_FOR_EACH_TERM} times as many. List fewer columns.",
            )
        fit = Fit(self.family_of(counts, round), terms, counts, inputs.scales, as_gaps)
        fit.notes += self._notes(fit, inputs.column_names(np.flatnonzero(is_telling)), round)
        return fit

    def _require_rows(self, counts: Totals, round: Round) -> None:
        if counts["rows"] < round.floor.min_count:
            raise SettingError(
                "data.drop",
                "too few rows are complete. Drop the columns with the most missing values, which `strategy: describe` "
                "shows, or set strategy.impute: true.",
            )
        if counts["has_unfit_offset"] and self.exposure:
            raise SettingError(
                "strategy.exposure", f"column {self.exposure!r} is not above 0 in every row. Correct it."
            )

    def require_small_offset(self, counts: Totals) -> None:
        if counts["has_unfit_offset"]:
            raise SettingError(
                "strategy.offset",
                f"column {self.offset!r} exceeds {LARGEST_OFFSET}, and an offset is a logarithm. For the time or the "
                "population behind a count, use strategy.exposure.",
            )

    def _notes(self, fit: Fit, left_out: list[str], round: Round) -> list[str]:
        """Write the report's notes, and record the row count unless it would reveal a few incomplete rows."""
        assert round.rows is not None
        counts, least, notes = fit.counts, round.floor.min_count, []
        rows, unused = int(counts["rows"]), int(round.rows.sum() - counts["rows"])
        if 0 < unused < least:
            notes.append(f"Fewer than {least} rows have a missing value, and are left out.")
        else:
            round.record(rows=rows, rows_left_out=unused)
            notes.append(
                f"It is fitted to {rows:,} rows"
                + (f"; {unused:,} with a missing value are left out." if unused else ".")
            )
        if self.impute:
            notes.append("A missing value is replaced by its column's mean, which makes the intervals too narrow.")
        if self.ridge:
            notes.append("The ridge shrinks the estimates, so the intervals and p-values are only a guide.")
        if fit.as_gaps or counts["has_unnamed"]:
            where = f" in {quoted(self._inputs.column_names(fit.as_gaps))}" if fit.as_gaps else ""
            notes.append(f"A category{where} has too few rows for privacy.min_count, and counts as missing.")
        if left_out:
            notes.append(
                f"Under {least} rows differ from the rest in {quoted(left_out)}, so privacy.min_count leaves that out."
            )
        if self.site_effects and fit.family != "gaussian" and (sites := int(counts["has_no_contrast"])):
            notes.append(
                f"Sites with only one outcome tell nothing about the terms: {sites:,} of {len(round.clients):,}."
            )
        return notes

    def _explain(self, error: newton.NoBestFit, terms: list[Term]) -> InputError:
        columns, within = quoted(self._inputs.column_names(term.input for term in terms)), self.site_effects
        if isinstance(error, newton.Separated):
            names = quoted([term.name for term in terms])
            return InputError(
                f"separation in {columns}: the outcome of some rows follows exactly from {names}, so the estimates "
                "would be infinite. Merge rare categories, list a column under data.drop, or set strategy.ridge: 1."
            )
        if isinstance(error, newton.Constant):
            names = quoted([term.name for term in terms])
            where = "within any site that has events" if within else "among the rows"
            return InputError(f"{names} does not vary {where}, so it has no estimate. List {columns} under data.drop.")
        return InputError(
            f"the columns {columns} are collinear: {'within sites, ' * within}one follows from the others, so their "
            "effects cannot be told apart. List one under data.drop, or set strategy.ridge: 1."
        )

    def _weights(self, fit: Fit) -> Weights:
        inputs, means = self._inputs, fit.counts["means"]
        coefficients, exposures = np.zeros((2, len(inputs.all)))
        intercept, *coefficients[fit.inputs] = fit.in_users_units() @ fit.coefficients
        for input in np.flatnonzero(inputs.is_level & (fit.counts["sums"] < 0.5)):  # it predicts as a gap does
            coefficients[input] = (coefficients * means)[inputs.columns == inputs.columns[input]].sum()
        if self._options.offset is not None:
            coefficients[self._options.offset] = 1
        if self._options.exposure is not None:
            exposures[self._options.exposure] = 1
        weights = {"coefficients": coefficients, "means": means, "exposures": exposures, "intercept": intercept}
        weights["log_link"] = float(fit.family == "poisson")
        return {name: torch.as_tensor(value, dtype=torch.float64) for name, value in weights.items()}
