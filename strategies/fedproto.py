"""FedProto: Tan et al. 2022 (arXiv:2105.00243)."""

from typing import Annotated, Literal

from pydantic import Field

from fedsim import Part, Parts, Round, Strategy, Updates, no_class_sums
from fedsim.clients.fedproto import BY_PROTOTYPE, CLASSES, IS_KNOWN, PROTOTYPES, PULL
from fedsim.clients.layers import model_of


class FedProto(Strategy):
    """FedProto (Tan et al. 2022): clients keep their own models, and share only a mean feature vector for each class.

    That prototype is the mean over the cohort's rows of the class, each under its own client's trained model. A class
    that the cohort lacks keeps its prototype. The authors' code weights clients equally, and collects the features
    during the last epoch.
    """

    client = "fedproto"
    personalised = True
    has_global_model = False
    takes_newcomers = True
    not_checkpointed = ("_no_sums",)

    def __init__(
        self,
        pull: Annotated[
            float,
            Field(
                ge=0, allow_inf_nan=False, description="The weight of the prototype loss (lambda); 0 is local training."
            ),
        ] = 1.0,
        classifier: Annotated[
            Literal["prototype", "head"], Field(description="Predict by the nearest prototype, or by the last layer.")
        ] = "prototype",
    ) -> None:
        self.pull, self.classifier = pull, classifier

    def setup(self, round: Round) -> None:
        self._no_sums = no_class_sums(model_of(round))
        self.prototypes, self.is_known = self._no_sums["sums"], self._no_sums["counts"]

    def instruct(self, round: Round, client: str) -> Parts:
        return {PROTOTYPES: self.prototypes, IS_KNOWN: self.is_known, PULL: self.pull}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return self.instruct(round, client) | ({BY_PROTOTYPE: True} if self.classifier == "prototype" else {})

    def expects(self, round: Round) -> dict[str, Part]:
        return {CLASSES: Part(self._no_sums, "sum", weighted=False)}

    def workload(self, round: Round, client: str) -> float:
        return 4 / 3  # one more forward pass

    def aggregate(self, updates: Updates) -> None:
        totals = updates.part(CLASSES).sum()
        is_present = totals["counts"] > 0.5  # secure aggregation rounds the counts
        self.prototypes = (totals["sums"] / totals["counts"][:, None]).where(is_present[:, None], self.prototypes)
        self.is_known = self.is_known.masked_fill(is_present, 1)
