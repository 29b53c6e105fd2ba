"""Cyclic weight transfer: Chang et al. 2018 (doi:10.1093/jamia/ocy017)."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from fedsim import WEIGHTS, Part, Round, Strategy, Updates, Weights


class Cyclic(Strategy):
    """Cyclic weight transfer (Chang et al. 2018): one model passes from client to client, with no averaging.

    A round is one pass through the cohort, so it has FedAvg's trainings and traffic, but the clients' times add up. The
    server hands the model on, and skips a client that fails.
    """

    takes_newcomers = True

    def __init__(
        self,
        order: Annotated[
            Literal["fixed", "shuffled"],
            Field(description="The clients' order: as in clients.csv, or drawn again in each round."),
        ] = "fixed",
    ) -> None:
        self.order = order

    def relay_order(self, round: Round, cohort: Sequence[str]) -> Sequence[str]:
        fixed = sorted(cohort, key=round.index_of)
        return (
            fixed if self.order == "fixed" else [fixed[index] for index in round.rng("order").permutation(len(fixed))]
        )

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(round.weights, "each", weighted=False)}  # the server sees each client's own model

    def aggregate(self, updates: Updates) -> Weights:
        total: Weights = updates.part(WEIGHTS).sum()  # each update starts where the one before it ended
        return total
