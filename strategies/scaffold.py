"""SCAFFOLD: Karimireddy et al. 2020 (arXiv:1910.06378), Algorithm 1."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat

from fedsim import WEIGHTS, Part, Parts, Round, Strategy, Updates, Weights
from fedsim.clients.scaffold import CONTROL


class Scaffold(Strategy):
    """SCAFFOLD (Karimireddy et al. 2020): control variates correct the drift of each client's local steps.

    x <- x + server_lr * mean(y_i - x), and c <- c + (1 / N) sum(c_i' - c_i) over the cohort. As in the paper, all
    clients have equal weight. Buffers have no control variate, and take the unweighted mean.
    """

    client = "scaffold"
    reads = "sum"

    def __init__(
        self, server_lr: Annotated[PositiveFloat, Field(description="The server's learning rate.")] = 1.0
    ) -> None:
        self.server_lr = server_lr

    def setup(self, round: Round) -> None:
        self.control = {
            name: torch.zeros_like(tensor) for name, tensor in round.weights.items() if name not in round.buffers
        }

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | {CONTROL: self.control}

    def expects(self, round: Round) -> dict[str, Part]:
        return {
            WEIGHTS: Part(round.weights, self.reads, weighted=False),
            CONTROL: Part(self.control, "sum", weighted=False),
        }

    def aggregate(self, updates: Updates) -> Weights:
        moved, population = updates.part(CONTROL).sum(), len(updates.round.clients)
        self.control = {name: (old + moved[name] / population).to(old.dtype) for name, old in self.control.items()}
        return {name: step * self.server_lr if name in self.control else step for name, step in updates.mean().items()}
