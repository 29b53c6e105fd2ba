"""HetLoRA: Cho et al. 2024 (arXiv:2401.06432), section 3.2, without its self-pruning of ranks."""

from typing import Annotated, Literal

import torch
from pydantic import Field

from fedsim import Round, Updates, Weights
from fedsim.clients.adapters import adapters_of
from fedsim.strategies.lora.ranks import Ranked, Ranks
from fedsim.toolkit.pretrained import A, B
from fedsim.toolkit.tensors import weighted_sum


class HetLora(Ranked):
    """HetLoRA (Cho et al. 2024): clients train LoRA adapters of different ranks.

    A client of rank r trains the first r rows of each A and columns of each B. The server pads them with zeros and
    averages them, weighting each client by ||B A||_F. All ranks use the model's scale, so truncation leaves the
    remaining ranks as they are.
    """

    def __init__(
        self,
        ranks: Annotated[
            Ranks | None,
            Field(
                description="A list, whose highest rank goes to the fastest clients, or a rank for each client by "
                "name. Default: the model's rank, half of it and a quarter of it."
            ),
        ] = None,
        weighting: Annotated[
            Literal["norm", "examples"], Field(description="Weight clients by the norm of BA, or by their examples.")
        ] = "norm",
    ) -> None:
        self.ranks, self.weighting = ranks, weighting

    def setup(self, round: Round) -> None:
        full = adapters_of(round.model).rank
        self.deal_ranks(self.ranks or [max(full // part, 1) for part in (1, 2, 4)], round, round.weights)

    def aggregate(self, updates: Updates) -> Weights:
        round, trained = updates.round, self.trained(updates)
        shares = torch.tensor(updates.examples, dtype=torch.float64)
        if self.weighting == "norm" and (norms := product_norms(trained)).any():
            shares = norms
        return {
            name: weighted_sum(stack - round.weights[name], shares / shares.sum()) for name, stack in trained.items()
        }


def product_norms(stacks: Weights) -> torch.Tensor:
    """Each client's ||B A||_F over all its matrices, from ||B A||^2 = <B^T B, A A^T> without forming a product."""
    pairs = [(a.double(), stacks[name.removesuffix(A) + B].double()) for name, a in stacks.items() if name.endswith(A)]
    return torch.stack([((b.mT @ b) * (a @ a.mT)).sum(dim=(1, 2)) for a, b in pairs]).sum(dim=0).clamp(min=0).sqrt()
