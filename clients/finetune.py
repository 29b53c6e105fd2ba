"""A client that keeps a fine-tuned copy of the global model."""

from fedsim.base.client import Client
from fedsim.parts import WEIGHTS, Parts, Weights
from fedsim.training.plain import Trained

TUNE, TUNED = "tune", "tuned"
"""Flags of an instruction: make the copy, and use it."""


class FineTuneClient(Client):
    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights: Weights = state[TUNED] if TUNED in instruction and TUNED in state else instruction[WEIGHTS]
        return weights

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        if TUNE not in instruction:
            return {WEIGHTS: trained.weights}
        state[TUNED] = trained.weights
        return {}
