"""The client of Ditto: Li et al. 2021 (arXiv:2012.04221), Algorithm 2."""

from torch import Tensor

from fedsim import WEIGHTS, ClientData, Parts, Reply, StagedClient, Stages, Weights
from fedsim.clients.proximal import squared_distance

PULL = "ditto-pull"
_OWN, _ANCHOR = "own", "anchor"


class DittoClient(StagedClient):
    """Trains the global model as in FedAvg, and then its own v_k on F_k(v) + (lambda / 2) ||v - w_global||^2."""

    is_portable = True

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights: Weights = state[_OWN] if _OWN in state else super().begin(instruction, state)
        return weights

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        if _ANCHOR not in instruction:
            return None
        pull: float = instruction[PULL]
        return pull / 2 * squared_distance(weights, instruction[_ANCHOR], self.model.parameters)

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        shared = yield {WEIGHTS: instruction[WEIGHTS]}
        own = yield {WEIGHTS: self.begin(instruction, state), _ANCHOR: instruction[WEIGHTS], PULL: instruction[PULL]}
        state[_OWN] = own.weights
        return Reply({WEIGHTS: shared.weights}, len(data.train), own.loss)
