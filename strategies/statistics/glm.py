"""Linear, logistic and Poisson regression."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.special import pdtrc

from fedsim import Round, SettingError
from fedsim.clients.statistics.base import Floats
from fedsim.clients.statistics.likelihoods import Likelihood
from fedsim.clients.statistics.regression import FEW_CLASSES
from fedsim.strategies.statistics import newton
from fedsim.strategies.statistics.base import Asking, Totals, require_events
from fedsim.strategies.statistics.coefficients import Fit
from fedsim.strategies.statistics.regression import Regression
from fedsim.toolkit.options import Name

_OVERDISPERSED = 1.5


class Glm(Regression):
    """Linear, logistic or Poisson regression, with the same estimates as a fit to the pooled rows.

    Each site sends the score and the information matrix of its rows, and the server takes Newton steps on the totals.
    """

    def __init__(
        self,
        family: Annotated[
            Literal["gaussian", "binomial", "poisson"] | None,
            Field(
                description="The label's distribution. Default: `binomial` for two classes, `poisson` for counts from "
                "0, else `gaussian`."
            ),
        ] = None,
        site_effects: Annotated[bool, Field(description="Give each site an intercept of its own.")] = True,
        exposure: Annotated[
            Name | None, Field(description="For counts, the column with each row's time or population at risk.")
        ] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if exposure and family not in (None, "poisson"):
            raise SettingError("strategy.exposure", "it is for the family poisson. Use strategy.offset.")
        self.family, self.site_effects, self.exposure = "poisson" if exposure else family, site_effects, exposure

    def defaults(self) -> dict[str, Any]:
        task = {"data.task": "classification" if self.family == "binomial" else "regression"} if self.family else {}
        return super().defaults() | {"data.max_classes": 2} | task

    def setup(self, round: Round) -> None:
        super().setup(round)
        task, classes = self._preparation.task, self._preparation.classes
        if task not in ("classification", "regression"):
            raise SettingError("strategy", "glm needs one column in data.label. For a time to an event, use cox.")
        if self.family and (self.family == "binomial") != bool(classes):
            raise SettingError("data.task", f"it is {task}, which the family {self.family} does not fit. Remove it.")

    def family_of(self, counts: Totals, round: Round) -> str:
        total, rows = float(counts["label"][0]), float(counts["rows"])
        if self._preparation.classes:
            require_events(min(total, rows - total), "each class", round.floor)
            self.require_small_offset(counts)
            return "binomial"
        are_counts = not (counts["has_negative"] or counts["has_fraction"])
        if self.family == "gaussian" or not (self.family or (are_counts and counts["has_zero"])):
            return "gaussian"
        if not self.family and _lacks_tail(counts):
            raise SettingError(
                "strategy.family",
                f"{self._preparation.label!r} could be a count, a score or the number of a class. Set it to poisson or "
                "gaussian or, for a logistic regression, merge the classes into two with data.labels.",
            )
        if counts["has_negative"]:
            raise SettingError(
                "strategy.family", "poisson is for counts, and the label is negative in some rows. Use gaussian."
            )
        require_events(total, "a count above 0", round.floor)
        self.require_small_offset(counts)
        return "poisson"

    def finish(self, fit: Fit, round: Round) -> Asking[None]:
        rows, found = float(fit.counts["rows"]), fit.likelihood
        freedom = rows - len(fit.terms) - (float(fit.counts["has_rows"]) if self.site_effects else 1)
        dispersion = found.pearson / freedom if freedom > 0 else math.nan
        log_likelihood = found.value
        if fit.family == "gaussian":
            fit.dispersion, variance = dispersion, max(found.pearson / rows * fit.unit**2, 1e-300)
            log_likelihood = -rows / 2 * (math.log(2 * math.pi * variance) + 1)
        elif fit.family == "poisson" and dispersion > _OVERDISPERSED:
            fit.notes.append(
                f"The counts vary {dispersion:.1f} times as much as Poisson counts do, so the intervals are too narrow "
                f"by a factor of about {math.sqrt(dispersion):.1f}. For amounts, set strategy.family: gaussian."
            )
        round.record(log_likelihood=log_likelihood)
        fit.description = f"of {self._preparation.label!r}"
        if self.site_effects:
            fit.description += ", with an intercept for each site" * (len(round.clients) > 1)
            yield from self._fit_common_intercept(fit)

    def _fit_common_intercept(self, fit: Fit) -> Asking[None]:
        """New rows need one intercept. With this one, the predictions add up to the label's total over all sites."""

        def evaluate(intercept: Floats) -> Asking[Likelihood | None]:
            fit.coefficients[:1] = intercept
            if (found := (yield from self.likelihood(fit, site_effects=False))) is None:
                return None
            fit.likelihood = found
            return found._replace(score=found.score[:1], information=found.information[:1, :1])

        fit.coefficients[:1], _ = yield from newton.maximise(evaluate, fit.coefficients[:1].copy())
        weight, *moments = fit.likelihood.information[0]
        slopes = -np.array(moments) / weight  # how the intercept follows each coefficient
        fit.covariance[0, 1:] = fit.covariance[1:, 0] = fit.covariance[1:, 1:] @ slopes
        fit.covariance[0, 0] = 1 / weight + fit.covariance[0, 1:] @ slopes


def _lacks_tail(counts: Totals) -> bool:
    """Whether the label ends at a value beyond which Poisson counts with its mean would have five rows or more."""
    ends = FEW_CLASSES[counts["has_more"] == 0]
    return bool(len(ends) and counts["rows"] * pdtrc(ends[0], counts["label"][0] / counts["rows"]) >= 5)
