"""The client of IFCA: Ghosh et al. 2020 (arXiv:2006.04088), Algorithm 1 with option II."""

import torch

from fedsim import WEIGHTS, ClientData, Parts, Reply, StagedClient, Stages, Weights
from fedsim.clients.losses import mean_loss

CLUSTER, CHOOSE = "cluster", "choose"
_MODEL = "model-"


def model_part(cluster: int) -> str:
    return f"{_MODEL}{cluster}"


class IfcaClient(StagedClient):
    """Joins the cluster whose model has the least loss on its training rows, and trains that model."""

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights: Weights = instruction.get(WEIGHTS) or instruction[model_part(state.get(CLUSTER, 0))]
        return weights

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        models = [instruction[model_part(n)] for n in range(sum(name.startswith(_MODEL) for name in instruction))]
        losses = torch.stack([mean_loss(self, weights, {}, {}, data) for weights in models])
        state[CLUSTER] = cluster = int(losses.nan_to_num(torch.inf).argmin())
        if CHOOSE in instruction:
            return Reply({}, len(data.train))
        trained = yield {WEIGHTS: models[cluster]}
        return Reply({WEIGHTS: trained.weights, CLUSTER: cluster}, len(data.train), trained.loss)

    def report(self, state: Parts) -> int:
        return int(state.get(CLUSTER, 0))
