"""FedNova: Wang et al. 2020 (arXiv:2007.07481), equation 11."""

import torch

from fedsim import Part, Reading, Round, Updates, Weights
from fedsim.clients.fednova import WORK
from fedsim.strategies.fedavg import FedAvg


class FedNova(FedAvg):
    """FedNova (Wang et al. 2020): updates are normalised by each client's amount of local work before averaging.

    w <- w + tau_eff sum_i p_i delta_i / a_i, where a_i is client i's work and tau_eff = sum_i p_i a_i. With equal work
    it is FedAvg. Buffers take the mean, weighted by examples.
    """

    client = "fednova"
    reads: Reading = "sum"

    def expects(self, round: Round) -> dict[str, Part]:
        return super().expects(round) | {WORK: Part(torch.zeros((), dtype=torch.float64), "sum")}

    def aggregate(self, updates: Updates) -> Weights:
        effective, buffers = float(updates.part(WORK).mean()), updates.round.buffers
        return {name: step if name in buffers else effective * step for name, step in updates.mean().items()}
