"""The baselines of FedTreeLoRA that need no warm-up."""

from typing import Annotated

from pydantic import Field

from fedsim import WEIGHTS, Part, Parts, Reading, Round, Updates, Weights
from fedsim.clients.adapters import adapters_of
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.lora.uploads import UploadStrategy, instruction
from fedsim.toolkit.pretrained import A, B, as_frozen


class FedAvgLora(FedAvg):
    """FedAvg on a LoRA adapter (the baseline that the FedTreeLoRA paper calls FedIT).

    A and B are averaged separately, so the result is not the mean of the clients' products BA.
    """

    client = "adapter"
    reads: Reading = "sum"
    factors: tuple[str, ...] = (A, B)
    """Which of an adapter's tensors are sent."""

    def __init__(
        self,
        weighted: Annotated[bool, Field(description="Weight clients by their examples, instead of equally.")] = True,
        finetune: Annotated[
            bool, Field(description="Keep each client's last locally trained model, instead of the average.")
        ] = False,
    ) -> None:
        self.weighted, self.personalised = weighted, finetune

    def setup(self, round: Round) -> None:
        adapters = adapters_of(round.model)
        self.send = [*self.factors, *(name for name in adapters.head_names if name not in adapters.private)]
        self.personalised |= bool(adapters.private)

    def instruct(self, round: Round, client: str) -> Parts:
        return instruction(self._shared(round), {}, send=self.send)

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        task = {"evaluate": True} if self.personalised else {"also": "finetuned_"}
        return instruction(self._shared(round), {}, **task)

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(self._shared(round), self.reads, self.weighted)}

    def _shared(self, round: Round) -> Weights:
        return {name: tensor for name, tensor in round.weights.items() if name.endswith(tuple(self.send))}


class _SharedMean(UploadStrategy):
    """Everyone is sent the example-weighted mean of the last cohort's uploads."""

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.shared = self._start

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(self._start, "sum")}

    def aggregate(self, updates: Updates) -> None:
        self.shared = {name: self.shared[name] + change for name, change in updates.mean().items()}
        self.uploads |= {client: {} for client in updates.clients}


class FedSA(_SharedMean):
    """FedSA-LoRA (Guo et al. 2025, arXiv:2410.01463): A and B both train, A is averaged, and B stays local."""

    factors = (A,)

    def instruct(self, round: Round, client: str) -> Parts:
        return instruction(self.shared, {}, send=self.send())


class FedDPA(_SharedMean):
    """FedDPA (Yang et al. 2024, arXiv:2403.19211): each client has a global LoRA adapter and a private one.

    We mix the two half and half, where the paper chooses the mix for each test input.
    """

    client = "dual-adapter"

    def instruct(self, round: Round, client: str) -> Parts:
        return instruction(self.shared, {}, send=self.send(), share=0.5)


class FedALT(UploadStrategy):
    """FedALT (Bian et al., github.com/jmbian/FedALT): each client keeps its own LoRA adapter throughout.

    A private router mixes that adapter with the frozen mean of all the other clients' adapters.
    """

    client = "routed-adapter"

    def instruct(self, round: Round, client: str) -> Parts:
        others = [name for name in self.uploads if name != client]
        return instruction(self.shared_head(), as_frozen([self.mean(others, self._factors)]), send=self.send())
