"""Gradients for a cohort from a network's recorded operations, each done once for all the clients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import group_norm, layer_norm

from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Stack
from fedsim.data.federated import Rows
from fedsim.models.model import Model
from fedsim.models.recording import Kind, Operation


class Replay:
    """Linear layers run as one batched product, and the clients' convolutions as the groups of one convolution."""

    def __init__(self, model: Model, operations: Sequence[Operation]) -> None:
        self._model = model
        self._operations = _pooling_first(operations)

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        step = _Step(weights, batch.x)
        with self._model.accelerator.computing():
            for operation in self._operations:
                step.do(operation)
        outputs = step.folded(len(self._operations)).to(batch.x.dtype)
        losses = self._model.criterion(outputs, batch.y.flatten(0, 1)).view(scale.shape)
        return losses.detach(), step.gradients(losses, scale.to(losses))


class _Step:
    """One pass. A value is *folded*, as (clients x rows, ...), or *grouped*, as (rows, clients x channels, ...) with
    the channels last in memory. It changes form only when an operation needs the other."""

    def __init__(self, weights: CohortWeights, x: Tensor) -> None:
        self._weights = weights
        self._clients, self._rows = x.shape[:2]
        self._values = [(x.flatten(0, 1), False)]
        self._leaves: dict[str, Tensor] = {}
        self._linear: list[tuple[Operation, Tensor, Tensor]] = []

    def folded(self, index: int) -> Tensor:
        value, is_grouped = self._values[index]
        return torch.unflatten(value, 1, (self._clients, -1)).transpose(0, 1).flatten(0, 1) if is_grouped else value

    def grouped(self, index: int) -> Tensor:
        value, is_grouped = self._values[index]
        if is_grouped:
            return value
        by_row = torch.unflatten(value, 0, (self._clients, self._rows)).movedim((0, 2), (-2, -1))
        return by_row.flatten(-2).contiguous().movedim(-1, 1)

    def do(self, operation: Operation) -> None:
        kind, first = operation.kind, operation.inputs[0]
        keeps_form = kind in (Kind.ELEMENTWISE, Kind.BY_CHANNEL)
        is_grouped = kind in (Kind.CONVOLUTION, Kind.GROUP_NORM) or (keeps_form and self._values[first][1])
        inputs = {place: self.grouped(place) if is_grouped else self.folded(place) for place in operation.inputs}
        if kind is Kind.LINEAR:
            result = self._product(operation, inputs[first])
        elif kind is Kind.CONVOLUTION:
            options = operation.options | {"groups": operation.options.get("groups", 1) * self._clients}
            result = operation.function(inputs[first], *self._side_by_side(operation), **options)
        elif kind is Kind.GROUP_NORM:
            groups, eps = operation.options["num_groups"] * self._clients, operation.options["eps"]
            result = group_norm(inputs[first], groups, *self._side_by_side(operation), eps=eps)
        elif kind is Kind.LAYER_NORM:
            result = self._layer_norm(operation, inputs[first])
        elif kind is Kind.RESHAPE:
            result = inputs[first].reshape(self._clients * self._rows, *operation.shape)
        else:
            result = operation.apply(inputs)
        self._values.append((result, is_grouped))

    def gradients(self, losses: Tensor, scale: Tensor) -> dict[str, Stack]:
        """A linear layer's is left as two factors: the gradient of its outputs, and its inputs."""
        wanted = [*(outputs for _, _, outputs in self._linear), *self._leaves.values()]
        found = iter(torch.autograd.grad((losses * scale).sum(), wanted, allow_unused=True))
        gradients: dict[str, Stack] = {}
        for (operation, inputs, _), left in zip(self._linear, found, strict=False):
            if left is not None:
                dtype = self._weights[str(operation.weight)].dtype  # under autocast, the values have another
                gradients[str(operation.weight)] = factored = Factored(left.to(dtype), inputs.to(dtype))
                if operation.bias:
                    gradients[operation.bias] = factored.left.sum(1)
        return gradients | {name: one for name, one in zip(self._leaves, found, strict=True) if one is not None}

    def _active(self, name: str) -> Tensor:
        stack = self._weights[name]
        assert isinstance(stack, Tensor)
        return stack[: self._clients]

    def _leaf(self, name: str) -> Tensor:
        self._leaves[name] = self._active(name).detach().requires_grad_()
        return self._leaves[name]

    def _side_by_side(self, operation: Operation) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = (self._leaf(name).flatten(0, 1) if name else None for name in (operation.weight, operation.bias))
        return weight, bias

    def _product(self, operation: Operation, x: Tensor) -> Tensor:
        inputs, matrices = x.reshape(self._clients, -1, x.shape[-1]), self._weights[str(operation.weight)]
        outputs = matrices.linear(inputs) if isinstance(matrices, LowRank) else inputs.bmm(matrices[: len(inputs)].mT)
        if operation.bias:
            outputs.add_(self._active(operation.bias)[:, None])
        self._linear.append((operation, inputs.detach(), outputs.requires_grad_()))
        return outputs.reshape(len(x), *operation.shape)

    def _layer_norm(self, operation: Operation, x: Tensor) -> Tensor:
        shape = operation.options["normalized_shape"]
        result = layer_norm(x, shape, eps=operation.options["eps"]).reshape(self._clients, -1, *shape)
        if operation.weight:
            result = result * self._leaf(operation.weight)[:, None]
        if operation.bias:
            result = result + self._leaf(operation.bias)[:, None]
        return result.reshape(x.shape)


def _pooling_first(recorded: Sequence[Operation]) -> list[Operation]:
    """A ReLU that only a max pool reads moves behind it, where it gives the same result from fewer values."""
    operations, readers = list(recorded), Counter(index for one in recorded for index in one.inputs)
    for index in range(1, len(operations)):
        relu, pool = operations[index - 1 : index + 1]
        if relu.name == "relu" and pool.name.startswith("max_pool") and pool.inputs == (index,) and readers[index] == 1:
            operations[index - 1] = pool.reading(relu.inputs[0])
            operations[index] = replace(relu.reading(index), shape=pool.shape)
    return operations
