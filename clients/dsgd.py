"""A node of decentralized SGD."""

from fedsim import Client, Parts, Trained, Weights
from fedsim.clients.inbox import Inbox
from fedsim.toolkit.tensors import apply_change

MODEL = "model"


class DsgdClient(Client):
    """Keeps its own model. The mixing that ends a round is done when the messages arrive, with the next instruction."""

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        self.mix(Inbox(instruction), state)
        mixed: Weights = state[MODEL]
        return mixed

    def mix(self, inbox: Inbox, state: Parts) -> None:
        sent = state.get(MODEL) or inbox.start or self.model.initial_weights()
        state[MODEL] = apply_change(sent, inbox.pull_each(MODEL, sent))

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state[MODEL] = trained.weights
        return {MODEL: trained.weights}
