"""FedIT: Ren et al. 2026, "Powerful and Theoretically Guaranteed Independence Testing on Heterogeneous Federated
Clients". The combined test, the effect size, the one-sided p-value, the treatment of ties and categories, the screening
and the strata are ours."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from fedsim import Exhibit, Note, Part, Round, SettingError, Step, Steps
from fedsim.clients.independence.client import KEY, PLAN, SELECTION, SUMMARY, TRENDS, blank_reply
from fedsim.clients.independence.moments import SHARED_MOMENTS, correlation, permutation_p
from fedsim.clients.independence.sample import FEWEST_FOR_A_TREND, Floats, site_key
from fedsim.clients.independence.trends import MOST_TRENDS, count_trends
from fedsim.strategies.fedit.base import MOST_SHUFFLES, PermutationTest
from fedsim.strategies.fedit.combination import combined
from fedsim.strategies.fedit.weighting import MOST_SITES_FOR_M, SELECTING, Variant, choose_weights, too_many_for_m


class FedIT(PermutationTest):
    """FedIT (Ren et al. 2026): a permutation test of whether x and y are independent within every site.

    The statistic T is the correlation of all sites' canonical ranks, from the weighted sum of their moments. The
    paper's variants S, M and ML test T alone, and our default adds signed trends. M and ML first choose the sites'
    weights on a held-out share of the rows.
    """

    earlier_defaults: ClassVar[Mapping[str, Any]] = {**PermutationTest.earlier_defaults, "variant": "S"}

    def __init__(
        self,
        variant: Annotated[
            Variant,
            Field(
                description="`combined` adds signed trends and an effect size to the paper's `S`, which counts all "
                "sites. The paper's `M` chooses a subset, and its `ML` learns weights."
            ),
        ] = "combined",
        selection: Annotated[
            float, Field(gt=0, lt=1, description="The share of each site's rows on which M and ML choose.")
        ] = 0.2,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.variant, self.selection = variant, selection
        self.title = "FedIT" if variant == "combined" else f"FedIT-{variant}"
        self.has_effects = variant == "combined"

    def request(self, round: Round) -> dict[str, Any]:
        if self.variant == "M" and round.clients_per_round > MOST_SITES_FOR_M:
            raise SettingError("strategy.variant", too_many_for_m(round.clients_per_round))
        options = self.shuffling()
        request = {"summary": "moments", "options": options, "width": SHARED_MOMENTS + options["permutations"] + 1}
        if self.variant == "combined":
            return request | {"trends": self._count_trends(options["permutations"]), "fewest": FEWEST_FOR_A_TREND}
        return request | {"selection": self.selection if self.variant in SELECTING else 0}

    def _count_trends(self, permutations: int) -> list[int]:
        """The number of trends in each test. A large screening has room for fewer in its reply."""
        tests, categories = self.question.tests, self.plan["categories"]
        most = min(MOST_TRENDS, MOST_SHUFFLES // (len(tests) * permutations))
        return [count_trends([categories[n] for n in x], [categories[n] for n in y], most) for x, y in tests]

    def decide(self, sums: dict[str, Floats], sites: int) -> tuple[Floats, float]:
        t = correlation(sums[SUMMARY])
        statistics = combined(t, sums.get(TRENDS)) if self.variant == "combined" else t
        return statistics, permutation_p(statistics)

    def steps(self, round: Round) -> Steps:
        if self.variant in SELECTING:
            moments = Part(blank_reply(self.plan, True)[SELECTION], "each", weighted=False)
            updates = yield Step(lambda site: {PLAN: self.plan, KEY: site_key(round.seed, site)}, {SELECTION: moments})
            by_test = updates.part(SELECTION).stacked().numpy().swapaxes(0, 1)
            self.weights = np.zeros_like(self.weights)
            indices = [self.indices[client] for client in updates.clients]
            self.weights[:, indices] = [choose_weights(self.variant, moments) for moments in by_test]
        return (yield from super().steps(round))

    def report(self, round: Round) -> Sequence[Exhibit]:
        if self.findings is None or self.variant not in SELECTING:
            return super().report(round)
        how = "chose the sites to count" if self.variant == "M" else "learnt the sites' weights"
        text = f"{self.title} {how} on {self.selection:.0%} of each site's rows, and tested only the other rows."
        return [*super().report(round), Note(text)]
