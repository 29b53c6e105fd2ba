"""IFCA: Ghosh et al. 2020 (arXiv:2006.04088), Algorithm 1 with option II."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import Field

from fedsim import WEIGHTS, Exhibit, Part, Parts, Round, Strategy, Table, Updates
from fedsim.clients.ifca import CHOOSE, CLUSTER, model_part
from fedsim.clients.layers import model_of
from fedsim.toolkit.tensors import apply_change, map_tensors, weighted_sum


class Ifca(Strategy):
    """IFCA (Ghosh et al. 2020): the server keeps several models, and each client trains the one that fits it best.

    Each model becomes the mean, weighted by examples, of the clients that chose it. The first model has the run's usual
    starting weights, so one cluster is FedAvg. The others start with the same values in a random order.
    """

    client = "ifca"
    personalised = True
    has_global_model = False
    outputs = ("clusters",)

    def __init__(
        self, clusters: Annotated[int, Field(ge=1, le=1000, description="The number of models; 1 is FedAvg.")] = 2
    ) -> None:
        self.clusters = clusters

    def setup(self, round: Round) -> None:
        start = model_of(round).initial_weights()
        self.models = [start, *(map_tensors(_shuffled, start) for _ in range(self.clusters - 1))]

    def instruct(self, round: Round, client: str) -> Parts:
        return {model_part(cluster): weights for cluster, weights in enumerate(self.models)}

    def instruct_personalising(self, round: Round, client: str) -> Parts:
        return self.instruct(round, client) | {CHOOSE: True}

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(self.models[0]), CLUSTER: Part()}

    def workload(self, round: Round, client: str) -> float:
        return 1 + self.clusters / 3  # a forward pass for each model

    def aggregate(self, updates: Updates) -> None:
        """No `weights` were sent, so each reply is a whole model."""
        chosen, trained = updates.part(CLUSTER).each().values(), updates.stacked()
        for cluster, old in enumerate(self.models):
            sizes = torch.tensor(
                [n * (own == cluster) for n, own in zip(updates.examples, chosen, strict=True)]
            ).double()
            if sizes.any():
                moved = {
                    name: weighted_sum(trained[name] - old[name].to(trained[name]), sizes / sizes.sum()) for name in old
                }
                self.models[cluster] = apply_change(old, moved)

    def report(self, round: Round) -> Sequence[Exhibit]:
        members = [[client for client, own in round.reports.items() if own == n] for n in range(self.clusters)]
        columns = {"cluster": range(self.clusters), "clients": map(len, members), "names": map(", ".join, members)}
        return [
            Table("Clusters", columns, "Each client is listed under the final model that fits its training rows best.")
        ]

    def export(self, round: Round, folder: Path) -> None:
        (folder / "clusters").mkdir()
        for cluster, weights in enumerate(self.models):
            safetensors.torch.save_file(weights, folder / "clusters" / f"{cluster}.safetensors")


def _shuffled(tensor: torch.Tensor) -> torch.Tensor:
    """Shuffle the starting weights, which gives another draw from their initial distribution."""
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)
