"""Gradients for a cohort whose network is a chain of linear layers, ReLUs and dropout, without autograd.

A step of such a network is so short that the number of torch calls counts, and this makes fewer than a replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Repeated, Stack, first_clients, products
from fedsim.data.federated import Rows
from fedsim.models.model import Model
from fedsim.models.operations import Kind, Operation
from fedsim.training.dropout import Dropout, dropped_share
from fedsim.training.own_loss import OutputLoss


@dataclass
class _Layer:
    weight: str
    bias: str | None
    has_relu: bool = False
    dropped: float = 0.0


class MlpGradients:
    def __init__(self, layers: Sequence[_Layer], loss: OutputLoss, dropout: Dropout) -> None:
        self._layers, self._loss, self._dropout = layers, loss, dropout

    @classmethod
    def of(
        cls, model: Model, operations: Sequence[Operation], loss: OutputLoss, dropout: Dropout
    ) -> "MlpGradients | None":
        """Gives None unless each operation reads the previous one's output, and only the input is reshaped."""
        layers: list[_Layer] = []
        for index, operation in enumerate(operations):
            if operation.inputs != (index,) or len(operation.shape) != 1:
                return None
            if operation.kind is Kind.LINEAR:
                layers.append(_Layer(operation.tensors["weight"], operation.tensors.get("bias")))
            elif operation.name == "relu" and layers:
                layers[-1].has_relu = True
            elif operation.kind is Kind.DROPOUT and layers and not layers[-1].dropped:
                layers[-1].dropped = dropped_share(operation)
            elif operation.kind is not Kind.RESHAPE:
                return None
        return cls(layers, loss, dropout) if layers and model.accelerator.autocast is None else None

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        values, masks = [batch.x.reshape(*scale.shape, -1)], {}
        for index, layer in enumerate(self._layers):
            values.append(_forward(layer, weights, values[-1]))
            if layer.dropped:
                masks[index] = self._dropout.mask(values[-1], layer.dropped)
                values[-1].mul_(masks[index])
        losses, gradient = self._loss(values[-1], batch, scale)

        gradients: dict[str, Stack] = {}
        for index, layer in reversed(list(enumerate(self._layers))):
            if layer.dropped:
                gradient = gradient * masks[index]
            if layer.has_relu:
                gradient = torch.ops.aten.threshold_backward.default(gradient, values[index + 1], 0)
            gradients[layer.weight] = Factored(gradient, values[index])
            if layer.bias:
                gradients[layer.bias] = gradient.sum(1)
            if index:
                gradient = _backward(weights[layer.weight], gradient)
        return losses, gradients


def _forward(layer: _Layer, weights: CohortWeights, inputs: Tensor) -> Tensor:
    matrices, clients = weights[layer.weight], inputs.shape[0]
    outputs = (
        products(inputs, first_clients(matrices, clients).mT)
        if isinstance(matrices, Tensor)
        else matrices.linear(inputs)
    )
    if layer.bias:
        biases = weights[layer.bias]
        assert isinstance(biases, Tensor)
        outputs.add_(biases[:clients, None])
    return outputs.relu_() if layer.has_relu else outputs


def _backward(matrices: Tensor | LowRank | Repeated, gradient: Tensor) -> Tensor:
    if not isinstance(matrices, Tensor):
        return matrices.backward(gradient)
    return products(gradient, first_clients(matrices, gradient.shape[0]))
