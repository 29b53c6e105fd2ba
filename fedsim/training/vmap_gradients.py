"""Gradients for a cohort from `torch.vmap`, for any network and any loss that is a pure function."""

from typing import Any, cast

import torch
from torch import Tensor

from fedsim.common.parts import Weights
from fedsim.core.client import USERS_CODE, CannotBatch, Client, falling_back
from fedsim.core.low_rank import CohortWeights, Stack
from fedsim.data.federated import Rows
from fedsim.training.contexts import Contexts

_NOT_BY_ROW = "`loss` does not return one value for each row"
_MIXES_ROWS = "a row's loss depends on the other rows of its batch"


class VmapGradients:
    """A client's `loss` and `penalty` over many clients."""

    def __init__(self, client: Client, contexts: Contexts, trainable: list[str], maps_penalty: bool) -> None:
        self._client = client
        self._contexts = contexts
        self._trainable, self._maps_penalty = trainable, maps_penalty
        self._is_padding_checked = False
        self._latest: Weights = {}

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        def one(context: Any, own: Weights, x: Tensor, y: Tensor) -> Tensor:
            return self._client.loss(own, Rows(x, y), *context)

        stacks = cast(Weights, weights)  # only a replay has the low-rank form
        if self._client.model.task.mixes_rows and not scale.all():
            raise CannotBatch(_MIXES_ROWS)
        if not self._is_padding_checked and not scale.all():
            counts = scale.count_nonzero(dim=1)
            # Padding repeats the first row, which a batch of one row might not notice. So prefer a longer one.
            index = int(torch.where(counts < scale.shape[1], counts, 0).argmax())
            self._check_rows_are_independent(stacks, index, Rows(batch.x[index], batch.y[index]), int(counts[index]))
            self._is_padding_checked = bool(counts[index] > 1)
        self._latest = leaves = self._leaves(stacks, len(scale))
        losses = self._contexts.map(one, slice(len(scale)), leaves, batch.x, batch.y)
        if losses.shape != scale.shape:
            raise CannotBatch(_NOT_BY_ROW)
        gradients: dict[str, Stack] = {**self._gradients(losses, leaves, scale.to(losses))}
        return losses.detach(), gradients

    def penalty_gradients(self, weights: Weights, clients: int) -> Weights:
        def one(context: Any, own: Weights) -> Tensor:
            penalty = self._client.penalty(own, *context)
            return torch.as_tensor(0.0 if penalty is None else penalty).reshape(())

        # The loss's own leaves, so that a penalty which reads what the loss has left behind is not silently lost.
        leaves, self._latest = self._latest or self._leaves(weights, clients), {}
        penalties = self._contexts.map(one, slice(clients), leaves)
        return self._gradients(penalties, leaves, torch.ones_like(penalties))

    def _check_rows_are_independent(self, weights: Weights, index: int, padded: Rows, rows: int) -> None:
        """Padding is sound only if it leaves the real rows' losses as they were. Try that on one client."""
        own, context = {name: stack[index] for name, stack in weights.items()}, self._contexts.each[index]

        def objective(batch: Rows) -> Tensor:
            losses = self._client.loss(own, batch, *context)
            penalty = self._client.penalty(own, *context) if self._maps_penalty else None
            if losses.shape != (len(batch),):
                raise CannotBatch(_NOT_BY_ROW)
            return (
                losses[:rows]
                if penalty is None
                else torch.cat([losses[:rows], torch.as_tensor(penalty).to(losses).view(1)])
            )

        # In evaluation mode, so that dropout does not tell the two apart.
        with falling_back(USERS_CODE), torch.no_grad(), self._client.model.evaluating():
            with_padding, without = objective(padded), objective(Rows(padded.x[:rows], padded.y[:rows]))
        rounding = torch.finfo(self._client.model.accelerator.autocast or without.dtype).eps ** 0.7
        if not torch.allclose(with_padding, without, rtol=rounding, atol=rounding, equal_nan=True):
            raise CannotBatch(_MIXES_ROWS)

    def _leaves(self, weights: Weights, clients: int) -> Weights:
        leaves = {name: stack[:clients].detach() for name, stack in weights.items()}
        for name in self._trainable:
            leaves[name].requires_grad_()
        return leaves

    def _gradients(self, values: Tensor, leaves: Weights, scale: Tensor) -> Weights:
        if not values.requires_grad:
            return {}
        with falling_back(USERS_CODE):
            wanted = [leaves[name] for name in self._trainable]
            found = torch.autograd.grad((values * scale).sum(), wanted, allow_unused=True)
        return {name: gradient for name, gradient in zip(self._trainable, found, strict=True) if gradient is not None}
