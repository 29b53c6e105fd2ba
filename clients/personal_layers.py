"""The client of FedPer, FedBN and LG-FedAvg."""

from fedsim import WEIGHTS, Client, Parts, Trained, Weights

START = "own-start"
"""A part of an instruction: where a client's own layers start, in place of the common seed."""
_OWN = "own"


class PersonalLayersClient(Client):
    """Keeps every layer that it is not sent. Those layers start from the common seed, and are never sent."""

    keeps_private = True

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        shared = instruction.get(WEIGHTS, {})
        if len(shared) < len(self.model.names) and not state.get(_OWN):
            start = instruction.get(START) or self.model.initial_weights()
            state[_OWN] = {name: tensor for name, tensor in start.items() if name not in shared}
        return {name: shared[name] if name in shared else state[_OWN][name] for name in self.model.names}

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        shared = instruction.get(WEIGHTS, {})
        state[_OWN] = {name: tensor for name, tensor in trained.weights.items() if name not in shared}
        return {WEIGHTS: {name: trained.weights[name] for name in shared}} if shared else {}
