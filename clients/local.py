"""A client that keeps its model to itself."""

from fedsim import WEIGHTS, Client, Parts, Trained, Weights


class LocalClient(Client):
    """The client of `Local`: it continues from its own last weights in each round, and sends nothing."""

    keeps_private = True

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        if WEIGHTS not in state:
            state[WEIGHTS] = self.model.initial_weights()
        weights: Weights = state[WEIGHTS]
        return weights

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state[WEIGHTS] = trained.weights
        return {}
