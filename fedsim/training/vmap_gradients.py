"""Gradients for a cohort from `torch.vmap`, for any network and any loss that is a pure function."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fedsim.common.parts import Parts, Weights
from fedsim.core.client import Client
from fedsim.core.low_rank import CohortWeights, Stack
from fedsim.data.federated import Rows

# It speaks to torch's developers, of an operation that is batched by a loop.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented the batching rule")


class CannotBatch(Exception):
    """These clients must train one at a time. The message says why."""


@dataclass(frozen=True)
class _Varying:
    """Marks a value that differs between the clients, by its place among the stacked tensors."""

    place: int


class VmapGradients:
    """A client's `loss` and `penalty` over many clients, each with its own instruction and state."""

    def __init__(self, client: Client, contexts: Sequence[tuple[Parts, Parts]], trainable: list[str]) -> None:
        self._client = client
        self._contexts = contexts
        self._trainable = trainable
        self._varying: list[Tensor] = []
        self._template = self._merge(contexts)
        self._is_padding_checked = False

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        def one(own: Weights, context: Any, x: Tensor, y: Tensor) -> Tensor:
            return self._client.loss(own, Rows(x, y), *context)

        stacks = cast(Weights, weights)  # only a replay has the low-rank form
        leaves, losses = self._map(one, stacks, len(scale), batch.x, batch.y)
        if losses.shape != scale.shape:
            raise CannotBatch("`loss` does not return one value for each row")
        gradients: dict[str, Stack] = {**self._gradients(losses, leaves, scale.to(losses))}
        if not self._is_padding_checked and not scale.all():
            counts = scale.count_nonzero(dim=1)
            # Padding repeats the first row, which a batch of one row might not notice. So prefer a longer one.
            index = int(torch.where(counts < scale.shape[1], counts, 0).argmax())
            self._check_rows_are_independent(stacks, index, Rows(batch.x[index], batch.y[index]), int(counts[index]))
            self._is_padding_checked = bool(counts[index] > 1)
        return losses.detach(), gradients

    def penalty_gradients(self, weights: Weights, clients: int) -> Weights:
        def one(own: Weights, context: Any) -> Tensor:
            penalty = self._client.penalty(own, *context)
            return torch.as_tensor(0.0 if penalty is None else penalty).reshape(())

        leaves, penalties = self._map(one, weights, clients)
        return self._gradients(penalties, leaves, torch.ones_like(penalties))

    def _check_rows_are_independent(self, weights: Weights, index: int, padded: Rows, rows: int) -> None:
        """Padding is sound only if it leaves the real rows' losses as they were. Try that on one client."""
        own = {name: stack[index] for name, stack in weights.items()}
        with torch.no_grad(), self._client.model.evaluating():  # so that dropout does not tell the two apart
            with_padding, without = (
                self._client.loss(own, batch, *self._contexts[index])
                for batch in (padded, Rows(padded.x[:rows], padded.y[:rows]))
            )
        rounding = torch.finfo(self._client.model.accelerator.autocast or without.dtype).eps ** 0.7
        if not torch.allclose(with_padding[:rows], without, rtol=rounding, atol=rounding, equal_nan=True):
            raise CannotBatch("a row's loss depends on the other rows of its batch")

    def _map(
        self, one: Callable[..., Tensor], weights: Weights, clients: int, *stacks: Tensor
    ) -> tuple[Weights, Tensor]:
        leaves = {name: stack[:clients].detach() for name, stack in weights.items()}
        for name in self._trainable:
            leaves[name].requires_grad_()

        def with_context(own: Weights, varying: list[Tensor], *rest: Tensor) -> Tensor:
            return one(own, _fill(self._template, varying), *rest)

        varying = [stack[:clients] for stack in self._varying]
        return leaves, torch.vmap(with_context, randomness="different")(leaves, varying, *stacks)

    def _gradients(self, values: Tensor, leaves: Weights, scale: Tensor) -> Weights:
        if not values.requires_grad:
            return {}
        found = torch.autograd.grad(values, [leaves[name] for name in self._trainable], scale, allow_unused=True)
        return {name: gradient for name, gradient in zip(self._trainable, found, strict=True) if gradient is not None}

    def _merge(self, values: Sequence[Any]) -> Any:
        """One template for values of equal `form`. What the clients share is held once."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if isinstance(first, dict):
            return {key: self._merge([value[key] for value in values]) for key in first}
        if isinstance(first, list | tuple):
            return type(first)(self._merge(items) for items in zip(*values, strict=True))
        if isinstance(first, Tensor):
            self._varying.append(torch.stack(list(values)))
        elif type(first) in (int, float) and len(set(values)) > 1:
            self._varying.append(self._client.model.visit(torch.tensor(values, dtype=torch.float64)))
        else:
            return first
        return _Varying(len(self._varying) - 1)


def _fill(template: Any, varying: list[Tensor]) -> Any:
    if isinstance(template, dict):
        return {key: _fill(value, varying) for key, value in template.items()}
    if isinstance(template, list | tuple):
        return type(template)(_fill(value, varying) for value in template)
    return varying[template.place] if isinstance(template, _Varying) else template
