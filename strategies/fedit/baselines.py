"""The tests that FedIT is measured against."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import chdtrc, gammaincc

from fedsim import Round
from fedsim.clients.independence.client import SUMMARY
from fedsim.clients.independence.sample import Floats
from fedsim.strategies.fedit.base import IndependenceTest, PermutationTest


def gamma_test(summary: Floats, features: int) -> tuple[float, float]:
    """FUIT's statistic |C_xy|^2 and its p-value, from a Gamma law with the null's mean and variance."""
    n, (xx, xy, yy) = summary[0], summary[1:].reshape(3, features, features)
    statistic, mean = np.square(xy).sum(), np.trace(xx) * np.trace(yy) / n
    variance = 2 * np.square(xx).sum() * np.square(yy).sum() / n**2
    return float(statistic), float(gammaincc(mean**2 / variance, statistic * mean / variance))


class FUIT(IndependenceTest):
    """FUIT, the federated kernel test of independence in FedCDH (Li et al. 2024, arXiv:2402.13241).

    Each site centres its own random Fourier features, and the server adds up their products, as in the code of FedIT's
    authors.
    """

    title = "FUIT"
    assumptions = f"{IndependenceTest.assumptions} The p-value is an approximation that needs many rows."

    def __init__(
        self,
        features: Annotated[
            int, Field(ge=2, le=100, multiple_of=2, description="Random Fourier features for each of x and y.")
        ] = 20,
        **question: Any,
    ) -> None:
        super().__init__(**question)
        self.features = features

    def request(self, round: Round) -> dict[str, Any]:
        return {"summary": "kernel", "options": {"features": self.features}, "width": 1 + 3 * self.features**2}

    def decide(self, sums: dict[str, Floats], sites: int) -> tuple[Floats, float]:
        statistic, p_value = gamma_test(sums[SUMMARY], self.features)
        return np.array([statistic]), p_value


class Fisher(PermutationTest):
    """Fisher's combination of the sites' own p-values, each from FedIT's statistic on that site alone.

    With K sites, -2 sum(ln p) is compared with a chi-squared distribution of 2K degrees of freedom.
    """

    title = "Fisher's combination"

    def request(self, round: Round) -> dict[str, Any]:
        return {"summary": "fisher", "options": self.shuffling(), "width": 1}

    def decide(self, sums: dict[str, Floats], sites: int) -> tuple[Floats, float]:
        return sums[SUMMARY], float(chdtrc(2 * sites, sums[SUMMARY][0]))


class PooledSpearman(IndependenceTest):
    """A baseline: Spearman's test on all sites' rows pooled, which is invalid when the sites differ.

    It needs every site's rows, so it runs only in a simulation.
    """

    title = "pooled Spearman"
    assumptions = (
        "This baseline treats all rows as one sample, which assumes that the sites do not differ. Where they do, it "
        "finds dependence that no site has, and misses dependence that each has. It sees only monotone trends."
    )
    pools_rows = True

    def select(self, round: Round) -> Sequence[str]:
        return round.clients[:1]

    def request(self, round: Round) -> dict[str, Any]:
        return {"summary": "spearman", "options": {}, "width": 2}

    def decide(self, sums: dict[str, Floats], sites: int) -> tuple[Floats, float]:
        return sums[SUMMARY][:1], float(sums[SUMMARY][1])
