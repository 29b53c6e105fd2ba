"""FedAvg, then fine-tuning at each client: Wang et al. 2019 (arXiv:1910.10252)."""

from typing import Annotated

from pydantic import Field

from fedsim import Parts, Round
from fedsim.clients.finetune import EPOCHS, TUNE, TUNED
from fedsim.strategies.fedavg import FedAvg

Epochs = Annotated[int, Field(ge=0, le=100_000, description="Epochs of fine-tuning; 0 evaluates the global model.")]


class TunedAtEvaluation(FedAvg):
    """FedAvg whose clients adapt the global model before each evaluation, and are evaluated with the adapted copy."""

    personalised = True

    def instruct_personalising(self, round: Round, client: str) -> Parts | None:
        return self.instruct(round, client) | {TUNE: True}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return self.instruct(round, client) | {TUNED: True}


class FineTune(TunedAtEvaluation):
    """FedAvg, after which each client fine-tunes its own copy of the global model (Wang et al. 2019).

    Each evaluation fine-tunes the current global model afresh, so a learning curve shows the result of stopping there.
    """

    client = "finetune"

    def __init__(self, epochs: Epochs = 1) -> None:
        self.epochs = epochs

    def instruct_personalising(self, round: Round, client: str) -> Parts | None:
        return self.instruct(round, client) | {TUNE: True, EPOCHS: self.epochs} if self.epochs else None
