"""Per-FedAvg: Fallah, Mokhtari and Ozdaglar 2020 (arXiv:2002.07948)."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedsim import Parts, Round
from fedsim.clients.per_fedavg import ALPHA, DELTA
from fedsim.strategies.finetune import TunedAtEvaluation


class PerFedAvg(TunedAtEvaluation):
    """Per-FedAvg (Fallah et al. 2020): meta-learns a global model that one gradient step adapts to a client.

    It is FedAvg on f(w - `alpha` grad f(w)). A `first-order` step follows g = grad f(w - alpha grad f(w; D); D'). The
    `hessian-free` variant subtracts alpha (grad f(w + delta g; D'') - grad f(w - delta g; D'')) / (2 delta). D' is the
    usual batch, and D and D'' are drawn independently, without augmentation. A client is evaluated after one step on
    such a batch of its training rows. The paper's beta is `train.lr`. We weight the mean by examples.
    """

    client = "per-fedavg"
    takes_newcomers = True

    def __init__(
        self,
        alpha: Annotated[
            NonNegativeFloat | None,
            Field(description="The learning rate of the adaptation step; 0 is FedAvg. Default: `train.lr`."),
        ] = None,
        variant: Annotated[
            Literal["first-order", "hessian-free"],
            Field(description="Drop the Hessian term, or estimate it by finite differences."),
        ] = "first-order",
        delta: Annotated[PositiveFloat, Field(description="The finite-difference step.")] = 1e-3,
    ) -> None:
        self.alpha, self.variant, self.delta = alpha, variant, delta

    def setup(self, round: Round) -> None:
        if self.variant == "hessian-free" and round.model and round.model.accelerator.autocast:
            raise ValueError(
                "in half precision, a difference of two gradients is mostly rounding. Remove runtime.autocast, or use "
                "strategy.variant: first-order"
            )

    def instruct(self, round: Round, client: str) -> Parts:
        delta = self.delta if self.variant == "hessian-free" else None
        return super().instruct(round, client) | {ALPHA: self.alpha, DELTA: delta}

    def workload(self, round: Round, client: str) -> float:
        return 4.0 if self.variant == "hessian-free" else 2.0
