"""Gradients for a cohort from a network's recorded operations, each done once for all the clients."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, embedding, group_norm, layer_norm

from fedsim.core.low_rank import CohortWeights, Factored, Stack, first_clients
from fedsim.data.federated import Rows
from fedsim.models.model import Model
from fedsim.models.operations import Kind, Operation, Value
from fedsim.training.dropout import Dropout, dropped_share
from fedsim.training.own_loss import OutputLoss
from fedsim.training.recurrence import run_over_time


class Replay:
    """Linear layers run as one batched product, and the clients' convolutions as the groups of one convolution."""

    def __init__(self, model: Model, operations: Sequence[Operation], loss: OutputLoss, dropout: Dropout) -> None:
        self._model, self._loss, self._dropout = model, loss, dropout
        self._operations = _overwriting(_pooling_first(operations))

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        step = _Step(weights, batch.x, scale, self._dropout)
        with self._model.accelerator.computing():
            for operation in self._operations:
                step.do(operation)
        outputs = step.folded(len(self._operations)).to(self._model.dtype)
        losses, gradient = self._loss(outputs.detach().unflatten(0, scale.shape), batch, scale)
        # Given the gradient as `grad_outputs`, torch would import sympy, which takes a second.
        return losses, step.gradients((outputs * gradient.flatten(0, 1)).sum())


class _Product(NamedTuple):
    """Each client's matrix times its vectors. Inputs and outputs have the shape (clients, vectors, values)."""

    weight: str
    bias: str | None
    inputs: Tensor
    outputs: Tensor


class _Step:
    """One pass. A value is *folded*, as (clients x rows, ...), or *grouped*, as (rows, clients x channels, ...) with
    the channels last in memory. It changes form only when an operation needs the other."""

    def __init__(self, weights: CohortWeights, x: Tensor, scale: Tensor, dropout: Dropout) -> None:
        self._weights, self._scale, self._dropout = weights, scale, dropout
        self._clients, self._rows = x.shape[:2]
        self._values = [(x.flatten(0, 1), False)]
        self._further: dict[int, Sequence[Tensor]] = {}
        self._leaves: dict[str, Tensor] = {}
        self._products: list[_Product] = []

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
        kind, indices = operation.kind, operation.inputs
        is_grouped = kind in _GROUPED or (kind in _OF_EITHER_FORM and self._values[indices[0]][1])
        inputs = [self.grouped(index) if is_grouped else self.folded(index) for index in indices]
        self._values.append((_RULES.get(kind, _Step._call)(self, operation, *inputs), is_grouped))

    def gradients(self, total: Tensor) -> dict[str, Stack]:
        """The weights' gradients. That of a matrix stays in two factors: its outputs' gradient, and its inputs."""
        wanted = [*(product.outputs for product in self._products), *self._leaves.values()]
        found = iter(torch.autograd.grad(total, wanted, allow_unused=True))
        gradients: dict[str, Stack] = {}
        for product, left in zip(self._products, found, strict=False):
            if left is not None:
                dtype = self._weights[product.weight].dtype  # under autocast, the values have another
                gradients[product.weight] = factored = Factored(left.to(dtype), product.inputs.to(dtype))
                if product.bias:
                    gradients[product.bias] = factored.left.sum(1)
        return gradients | {name: one for name, one in zip(self._leaves, found, strict=True) if one is not None}

    def _active(self, name: str) -> Tensor:
        stack = self._weights[name]
        assert isinstance(stack, Tensor)
        return first_clients(stack, self._clients)

    def _leaf(self, name: str) -> Tensor:
        self._leaves[name] = self._active(name).detach().requires_grad_()
        return self._leaves[name]

    def _side_by_side(self, operation: Operation) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = (self._leaf(name).flatten(0, 1) if name else None for name in (operation.weight, operation.bias))
        return weight, bias

    def _product(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        inputs, matrices = x.reshape(self._clients, -1, x.shape[-1]), self._weights[weight]
        outputs = inputs.bmm(self._active(weight).mT) if isinstance(matrices, Tensor) else matrices.linear(inputs)
        if bias:
            outputs.add_(self._active(bias)[:, None])
        self._products.append(_Product(weight, bias, inputs.detach(), outputs.requires_grad_()))
        return outputs.reshape(*x.shape[:-1], -1)

    # One rule for each kind of operation.

    def _call(self, operation: Operation, *inputs: Tensor) -> Tensor:
        return operation.apply(dict(zip(operation.inputs, inputs, strict=True)))

    def _reshape(self, operation: Operation, x: Tensor) -> Tensor:
        return x.reshape(len(x), *operation.shape)

    def _zeros(self, operation: Operation) -> Tensor:
        like = next(stack for stack in self._weights.values() if stack.dtype.is_floating_point)
        shape = self._clients * self._rows, *operation.shape
        return torch.zeros(shape, dtype=like.dtype, device=self._values[0][0].device)

    def _parameter(self, operation: Operation) -> Tensor:
        leaf = self._leaf(str(operation.weight))
        aligned = leaf.reshape(self._clients, *[1] * (len(operation.shape) + 2 - leaf.ndim), *leaf.shape[1:])
        expanded = aligned.movedim(operation.row_axes[-1] + 1, 1).expand(-1, self._rows, *operation.shape)
        return expanded.flatten(0, 1)

    def _further_result(self, operation: Operation, _: Tensor) -> Tensor:
        found: Tensor = self._further[operation.inputs[0]][operation.arguments[0]]
        return found

    def _drop(self, operation: Operation, x: Tensor) -> Tensor:
        share = dropped_share(operation)
        if operation.name == "dropout" or not share:
            return self._dropout(x, share)
        return x * self._dropout.mask(x.new_empty(*x.shape[:2], *[1] * (x.ndim - 2)), share)  # whole channels

    def _linear(self, operation: Operation, x: Tensor) -> Tensor:
        return self._product(x, str(operation.weight), operation.bias)

    def _convolution(self, operation: Operation, x: Tensor) -> Tensor:
        options = operation.options | {"groups": operation.options.get("groups", 1) * self._clients}
        return operation.function(x, *self._side_by_side(operation), **options)

    def _embedding(self, operation: Operation, x: Tensor) -> Tensor:
        tables, padding = self._leaf(str(operation.weight)), operation.options.get("padding_idx")
        tokens, size = x.reshape(self._clients, -1), tables.shape[1]
        # A token past the table must fail, and not read the next client's.
        indices = torch.where((tokens >= 0) & (tokens < size), tokens, -size * self._clients)
        found = embedding(indices + size * torch.arange(self._clients, device=x.device)[:, None], tables.flatten(0, 1))
        if padding is not None:
            found = torch.where((tokens == padding % size)[..., None], found.detach(), found)
        return found.view(len(x), *operation.shape)

    def _group_norm(self, operation: Operation, x: Tensor) -> Tensor:
        groups = operation.options["num_groups"] * self._clients
        return group_norm(x, groups, *self._side_by_side(operation), eps=operation.options["eps"])

    def _layer_norm(self, operation: Operation, x: Tensor) -> Tensor:
        shape = operation.options["normalized_shape"]
        result = layer_norm(x, shape, eps=operation.options["eps"]).reshape(self._clients, -1, *shape)
        if operation.weight:
            result = result * self._leaf(operation.weight)[:, None]
        if operation.bias:
            result = result + self._leaf(operation.bias)[:, None]
        return result.reshape(x.shape)

    def _batch_norm(self, operation: Operation, x: Tensor) -> Tensor:
        """In the grouped layout each channel belongs to one client, so each client has its own statistics."""
        options, names = operation.options, operation.tensors
        means, variances = (self._active(names[role]).view(-1) for role in ("running_mean", "running_var"))
        counter = self._active(names["num_batches_tracked"]) if "num_batches_tracked" in names else None
        weight, bias = self._side_by_side(operation)
        pixels = x[0, 0].numel()
        if not options["training"] or (self._is_unpadded and self._rows * pixels > 1):
            if counter is not None:
                counter += 1
            return batch_norm(x, means, variances, weight, bias, **options)
        # Padding must count for nothing. A client with a single value uses its running statistics, as when alone.
        values = x.movedim(1, -1).reshape(self._rows, pixels, -1).to(means.dtype)
        counts = (self._scale.count_nonzero(dim=1) * pixels).to(x.device)
        if counter is not None:
            counter += counts > 1
        shares = (self._scale.T / pixels).to(means).repeat_interleave(operation.shape[0], dim=1)
        counts = counts.repeat_interleave(operation.shape[0]).to(means)
        mean = torch.where(counts > 1, (values.sum(1) * shares).sum(0), means)
        centred = values - mean
        variance = torch.where(counts > 1, ((centred * centred).sum(1) * shares).sum(0), variances)
        with torch.no_grad():
            means.lerp_(mean, options["momentum"])
            variances.lerp_(variance * counts / (counts - 1).clamp(min=1), options["momentum"])
        factor = (variance + options["eps"]).rsqrt()
        result: Tensor = centred * (factor if weight is None else factor * weight)
        result = result if bias is None else result.add_(bias)
        return result.view(self._rows, *x.shape[2:], -1).movedim(-1, 1)

    @cached_property
    def _is_unpadded(self) -> bool:
        return bool(self._scale.all())

    def _attention(self, operation: Operation, x: Tensor) -> Tensor:
        options, names, (rows, length, width) = operation.options, operation.tensors, x.shape
        heads = options["num_heads"]
        packed = self._product(x, names["in_proj_weight"], names.get("in_proj_bias"))
        by_head = packed.view(rows, length, 3, heads, -1).permute(2, 0, 3, 1, 4).flatten(1, 2)
        queries, keys, values = by_head.unbind()
        likeness = torch.baddbmm(x.new_zeros(()), queries, keys.mT, beta=0, alpha=(width / heads) ** -0.5)
        attention = self._dropout(likeness.softmax(-1), options["dropout_p"] * options["training"])
        if options["need_weights"]:
            each = attention.unflatten(0, (rows, heads))
            self._further[len(self._values)] = [each.mean(1) if options["average_attn_weights"] else each]
        mixed = attention.bmm(values).view(rows, heads, length, -1).transpose(1, 2).flatten(2)
        return self._product(mixed, names["out_proj_weight"], names.get("out_proj_bias"))

    def _recurrent(self, operation: Operation, x: Tensor, *first_states: Tensor) -> Tensor:
        """Torch lists, for each layer and then each direction, two matrices and perhaps their two biases."""
        options, last_states = operation.options, list[list[Tensor]]()
        leaves, by_client = map(self._leaf, operation.tensors.values()), (self._clients, self._rows)
        sequence = torch.unflatten(x, 0, by_client).movedim(2, 0)
        for layer in range(options["layers"]):
            sequence, halves = self._dropout(sequence, options["dropout"] * (layer > 0 and options["training"])), []
            for is_reversed in range(1 + options["is_bidirectional"]):
                weights = list(islice(leaves, 4 if options["has_biases"] else 2))
                states = [each[:, len(last_states)].unflatten(0, by_client).to(weights[0]) for each in first_states]
                given = (sequence.flip(0) if is_reversed else sequence).to(weights[0])
                with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # rounding would add up over time
                    found, last = run_over_time(operation.name, given, states, weights)
                halves.append(found.flip(0) if is_reversed else found)
                last_states.append(last)
            sequence = torch.cat(halves, -1) if options["is_bidirectional"] else halves[0]
        by_state = zip(*last_states, strict=True)
        self._further[len(self._values)] = [torch.stack(each, 2).flatten(0, 1) for each in by_state]
        return sequence.flatten(1, 2).transpose(0, 1)


_GROUPED = Kind.CONVOLUTION, Kind.GROUP_NORM, Kind.BATCH_NORM
_OF_EITHER_FORM = Kind.ELEMENTWISE, Kind.BY_CHANNEL, Kind.DROPOUT
_RULES: dict[Kind, Callable[..., Tensor]] = {
    Kind.RESHAPE: _Step._reshape,
    Kind.ZEROS: _Step._zeros,
    Kind.PARAMETER: _Step._parameter,
    Kind.FURTHER_RESULT: _Step._further_result,
    Kind.DROPOUT: _Step._drop,
    Kind.LINEAR: _Step._linear,
    Kind.CONVOLUTION: _Step._convolution,
    Kind.EMBEDDING: _Step._embedding,
    Kind.GROUP_NORM: _Step._group_norm,
    Kind.LAYER_NORM: _Step._layer_norm,
    Kind.BATCH_NORM: _Step._batch_norm,
    Kind.ATTENTION: _Step._attention,
    Kind.RECURRENT: _Step._recurrent,
}


def _pooling_first(recorded: Sequence[Operation]) -> list[Operation]:
    """Move a ReLU after the max pool that is its only reader, where it gives the same result from fewer values."""
    operations, readers = list(recorded), Counter(index for one in recorded for index in one.inputs)
    for index in range(1, len(operations)):
        relu, pool = operations[index - 1 : index + 1]
        if relu.name == "relu" and pool.name.startswith("max_pool") and pool.inputs == (index,) and readers[index] == 1:
            operations[index - 1] = pool.reading(relu.inputs[0])
            operations[index] = replace(relu.reading(index), shape=pool.shape)
    return operations


def _overwriting(operations: Sequence[Operation]) -> list[Operation]:
    """Make a ReLU work in place if nothing else reads its input, not even the previous layer's backward pass."""
    readers = Counter(index for one in operations for index in one.inputs)
    spare = {index for index, one in enumerate(operations, 1) if one.kind in _GROUPED and readers[index] == 1}
    return [
        replace(one, function=Tensor.relu_, arguments=(Value(one.inputs[0]),), options={})
        if one.name == "relu" and one.inputs[0] in spare
        else one
        for one in operations
    ]
