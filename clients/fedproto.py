"""The client of FedProto: Tan et al. 2022 (arXiv:2105.00243)."""

import torch
from torch import Tensor

from fedsim import Parts, Rows, SettingError, Trained, Weights, class_sums
from fedsim.clients.local import LocalClient

PULL, CLASSES, BY_PROTOTYPE = "fedproto-pull", "classes", "by-prototype"
PROTOTYPES, IS_KNOWN = "fedproto-prototypes", "fedproto-is-known"
_OWN_CLASSES = "own classes"


class FedProtoClient(LocalClient):
    """Keeps its model, adds lambda times the mean squared error from each row's features to its class's prototype, and
    sends each class's sum of features. It predicts the nearest prototype among the classes that it has."""

    allows_dp_sgd = False  # those sums are exact

    def setup(self) -> None:
        if self.model.preparation.task != "classification":
            raise SettingError("data.task", "FedProto has a prototype for each class. Use it for a classification.")
        if len(self.model.layers) < 2:
            raise ValueError("FedProto shares hidden features, and this model has one layer. Use mlp or cnn")

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        weights = super().begin(instruction, state)
        if BY_PROTOTYPE not in instruction:
            return weights
        choices = instruction[IS_KNOWN] * state.get(_OWN_CLASSES, 1)
        return weights | {PROTOTYPES: instruction[PROTOTYPES], IS_KNOWN: choices} if choices.any() else weights

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        if PROTOTYPES not in weights:
            return super().predict(weights, x)
        features, prototypes = self.model.features(weights, x)[1], weights[PROTOTYPES]
        # Minus the squared distance, but for a term that is the same for all classes.
        scores = 2 * features @ prototypes.T - prototypes.square().sum(dim=1)
        # The other classes come last. Minus infinity would make the loss infinite at a test row of one of them.
        return torch.where(weights[IS_KNOWN] > 0, scores, scores.amin(dim=1, keepdim=True) - 1)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        with self.model.watching_features() as seen:
            losses = super().loss(weights, batch, instruction, state)
        errors = (seen[-1] - instruction[PROTOTYPES][batch.y]).square().mean(dim=1)
        total: Tensor = losses + instruction[PULL] * instruction[IS_KNOWN][batch.y] * errors
        return total

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        super().reply(trained, instruction, state)
        classes = class_sums(self, trained.weights, trained.data)
        # Not from those counts, in which a real site withholds its rare classes.
        state[_OWN_CLASSES] = trained.data.train.held.y.bincount(minlength=len(classes["counts"])) > 0
        return {CLASSES: classes}
