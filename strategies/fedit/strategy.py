"""FedIT: Ren et al. 2026, "Powerful and Theoretically Guaranteed Independence Testing on Heterogeneous Federated
Clients". The one-sided p-value, the treatment of ties and categories, the screening and the strata are ours."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedsim import Exhibit, Note, Part, Round, SettingError, Step, Steps
from fedsim.clients.independence.client import KEY, PLAN, SELECTION, blank_reply
from fedsim.clients.independence.moments import SHARED_MOMENTS, correlation, permutation_p
from fedsim.clients.independence.sample import Floats, site_key
from fedsim.strategies.fedit.base import PermutationTest
from fedsim.strategies.fedit.weighting import MOST_SITES_FOR_M, Variant, choose_weights, too_many_for_m


class FedIT(PermutationTest):
    """T is the correlation of all sites' canonical ranks together, from the weighted sum of their moments.

    M and ML first take a step in which they read each site's moments on its selection rows.
    """

    def __init__(
        self,
        variant: Annotated[
            Variant, Field(description="`S` counts all sites, `M` chooses a subset, and `ML` learns weights.")
        ] = "S",
        selection: Annotated[
            float, Field(gt=0, lt=1, description="The share of each site's rows on which M and ML choose.")
        ] = 0.2,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.variant, self.selection = variant, selection
        self.title = "FedIT" if variant == "S" else f"FedIT-{variant}"

    def request(self, round: Round) -> dict[str, Any]:
        if self.variant == "M" and round.clients_per_round > MOST_SITES_FOR_M:
            raise SettingError("strategy.variant", too_many_for_m(round.clients_per_round))
        options = self.shuffling()
        width, selection = SHARED_MOMENTS + options["permutations"] + 1, 0 if self.variant == "S" else self.selection
        return {"summary": "moments", "options": options, "width": width, "selection": selection}

    def decide(self, summary: Floats, sites: int) -> tuple[Floats, float]:
        statistics = correlation(summary)
        return statistics, permutation_p(statistics)

    def steps(self, round: Round) -> Steps:
        if self.variant != "S":
            moments = Part(blank_reply(self.plan, True)[SELECTION], "each", weighted=False)
            updates = yield Step(lambda site: {PLAN: self.plan, KEY: site_key(round.seed, site)}, {SELECTION: moments})
            by_test = updates.part(SELECTION).stacked().numpy().swapaxes(0, 1)
            self.weights = np.zeros_like(self.weights)
            places = [self.places[client] for client in updates.clients]
            self.weights[:, places] = [choose_weights(self.variant, moments) for moments in by_test]
        return (yield from super().steps(round))

    def report(self, round: Round) -> Sequence[Exhibit]:
        if self.findings is None or self.variant == "S":
            return super().report(round)
        how = "chose the sites to count" if self.variant == "M" else "learnt the sites' weights"
        text = f"{self.title} {how} on {self.selection:.0%} of each site's rows, and tested only the other rows."
        return [*super().report(round), Note(text)]
