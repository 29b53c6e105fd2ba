"""Gradients for a cohort whose network is a chain of linear layers and ReLUs, worked out without autograd.

A step of such a network is so short that the number of torch calls counts, and this makes fewer than a replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Stack, first_clients
from fedsim.data.federated import Rows
from fedsim.models.model import Model
from fedsim.models.recording import Kind, Operation


@dataclass
class _Layer:
    weight: str
    bias: str | None
    has_relu: bool = False


class MlpGradients:
    def __init__(self, model: Model, layers: Sequence[_Layer]) -> None:
        self._model = model
        self._layers = layers

    @classmethod
    def of(cls, model: Model, operations: Sequence[Operation]) -> "MlpGradients | None":
        """None unless each operation reads the one before, and only the input is reshaped."""
        layers: list[_Layer] = []
        for index, operation in enumerate(operations):
            if operation.inputs != (index,) or len(operation.shape) != 1:
                return None
            if operation.kind is Kind.LINEAR:
                layers.append(_Layer(str(operation.weight), operation.bias))
            elif operation.name == "relu" and layers:
                layers[-1].has_relu = True
            elif operation.kind is not Kind.RESHAPE:
                return None
        return cls(model, layers) if layers and model.accelerator.autocast is None else None

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        values = [batch.x.reshape(*scale.shape, -1)]
        for layer in self._layers:
            values.append(_forward(layer, weights, values[-1]))
        outputs, targets = values[-1].flatten(0, 1), batch.y.flatten(0, 1)
        losses, gradient = self._model.task.criterion_and_gradient(outputs, targets, scale.flatten())
        gradient = gradient.reshape(values[-1].shape)

        gradients: dict[str, Stack] = {}
        for index, layer in reversed(list(enumerate(self._layers))):
            if layer.has_relu:
                gradient = torch.ops.aten.threshold_backward.default(gradient, values[index + 1], 0)
            gradients[layer.weight] = Factored(gradient, values[index])
            if layer.bias:
                gradients[layer.bias] = gradient.sum(1)
            if index:
                gradient = _backward(weights[layer.weight], gradient)
        return losses.view(scale.shape), gradients


def _forward(layer: _Layer, weights: CohortWeights, inputs: Tensor) -> Tensor:
    matrices, clients = weights[layer.weight], inputs.shape[0]
    outputs = (
        matrices.linear(inputs) if isinstance(matrices, LowRank) else inputs.bmm(first_clients(matrices, clients).mT)
    )
    if layer.bias:
        biases = weights[layer.bias]
        assert isinstance(biases, Tensor)
        outputs.add_(biases[:clients, None])
    return outputs.relu_() if layer.has_relu else outputs


def _backward(matrices: Tensor | LowRank, gradient: Tensor) -> Tensor:
    if isinstance(matrices, LowRank):
        return matrices.backward(gradient)
    return gradient.bmm(first_clients(matrices, gradient.shape[0]))
