"""A client that keeps a fine-tuned copy of the global model."""

import math

from fedsim import WEIGHTS, Client, ClientData, Parts, Trained, Weights

TUNE, TUNED = "tune", "tuned"
"""Parts of an instruction: make the copy, and use it."""
EPOCHS = "local-epochs"


class FineTuneClient(Client):
    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights: Weights = state[TUNED] if TUNED in instruction and TUNED in state else instruction[WEIGHTS]
        return weights

    def local_steps(self, instruction: Parts, data: ClientData) -> int | None:
        if EPOCHS not in instruction:
            return None
        return int(instruction[EPOCHS]) * math.ceil(data.train_rows / self.train.batch_rows(data.train_rows))

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        if TUNE not in instruction:
            return {WEIGHTS: trained.weights}
        state[TUNED] = trained.weights
        return {}
