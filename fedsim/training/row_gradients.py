"""The sum of some rows' gradients, each clipped on its own, as DP-SGD needs it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.common.parts import Weights, map_tensors, own
from fedsim.core.client import Client
from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Stack, add_product
from fedsim.core.spec import MethodSpec
from fedsim.data.examples import LazyRows
from fedsim.data.federated import Rows
from fedsim.training.batched import Gradients, linear_inputs, replaying
from fedsim.training.batched_optimizer import clip_factors, formed_unless_thin
from fedsim.training.contexts import Context, Contexts
from fedsim.training.dropout import Dropout
from fedsim.training.output_loss import output_loss

_GRADIENT_BYTES = 256 * 1024**2
"""For the rows' own gradients. A batch that needs more is taken in parts."""


class RowGradients:
    """Each row's gradient comes from the client's `loss` on that row alone, so no loss or layer can mix the rows.

    A recorded network is replayed with each row as a client. A linear layer's gradient is then never formed for a
    row: its norm follows from the two factors, and the clipped sum is one product.
    """

    def __init__(self, client: Client, spec: MethodSpec, weights: Weights, context: Context, dropout: Dropout) -> None:
        """It differentiates at `weights`, by those that need a gradient."""
        self._client, self._spec, self._weights, self._context, self._dropout = client, spec, weights, context, dropout
        self._leaves = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
        self._values = map_tensors(Tensor.detach, weights)
        linear = linear_inputs(client.model.operations or []).keys() & weights.keys()
        self._matrices: CohortWeights = {name: LowRank(self._values[name], 0, 0) for name in linear}
        """With no rows of their own, so that all the rows share one product."""
        row_bytes = sum(leaf.nbytes for leaf in self._leaves.values())
        self._most_rows = client.train.micro_batch or max(_GRADIENT_BYTES // row_bytes, 1)
        self._replay: Gradients | None = None
        self._is_first, self._can_map = True, client.model.pretrained is None

    def add_clipped(self, batch: Rows, clip: float, scale: float, into: Weights) -> None:
        """Add each row's gradient, clipped and then multiplied by `scale`. `into` has contiguous tensors."""
        for rows in self._parts(batch):
            stacks = formed_unless_thin(self._of(rows))
            # In float64, since a norm that came out too small would let a row pass the clip.
            factors = clip_factors(stacks, clip, torch.float64)
            if not factors.min().item() > 0:  # a row that made the update NaN would show that it was in the batch
                stacks, factors = _finite(stacks), factors.nan_to_num(0)
            factors = factors.mul_(scale).to(self._client.model.dtype)
            for name, stack in stacks.items():
                if isinstance(stack, Factored):
                    add_product(
                        into[name], (stack.left * factors.view(-1, 1, 1)).flatten(0, 1).T, stack.right.flatten(0, 1)
                    )
                else:
                    into[name].view(-1).addmv_(stack.reshape(len(rows), -1).T, factors)

    def _parts(self, batch: Rows) -> Iterator[Rows]:
        most = self._most_rows
        if 0 < len(batch) <= most:
            return iter([batch])
        return (batch.take(np.arange(start, min(start + most, len(batch)))) for start in range(0, len(batch), most))

    def _of(self, rows: Rows) -> Mapping[str, Stack]:
        # The user's collate function may mix the rows, so it gets one at a time.
        if isinstance(rows, LazyRows) and rows.examples.fallback_reason:
            return self._one_by_one(rows)
        if self._is_first:
            self._replay, self._is_first = self._find_replay(rows), False
        if self._replay:
            return self._replayed(self._replay, rows)
        if self._can_map:
            self._can_map = False
            with suppress(RuntimeError, NotImplementedError):  # the loop raises whatever is the loss's own fault
                mapped = torch.vmap(torch.func.grad(self._loss_of_row), (None, 0, 0), randomness="different")
                stacks: Weights = mapped({name: leaf.detach() for name, leaf in self._leaves.items()}, rows.x, rows.y)
                self._can_map = True
                return stacks
        return self._one_by_one(rows)

    def _find_replay(self, rows: Rows) -> Gradients | None:
        model = self._client.model
        if self._weights.keys() != set(model.names) or model.keeps_statistics:
            return None
        # Blank, so that no row can decide the path.
        blank = Rows(torch.zeros_like(rows.x[:1]), torch.zeros_like(rows.y[:1]))
        loss = output_loss(self._client, self._spec, lambda: Contexts(model, [self._context]), lambda: blank)
        return loss and replaying(model, loss, self._dropout)

    def _replayed(self, replay: Gradients, rows: Rows) -> dict[str, Stack]:
        count, shared = len(rows), self._matrices.copy()
        shared |= {name: each.expand(count, *each.shape) for name, each in self._values.items() if name not in shared}
        with torch.enable_grad():
            found = replay.gradients(shared, Rows(rows.x[:, None], rows.y[:, None]), torch.ones(count, 1))[1]
        return {name: stack for name, stack in found.items() if name in self._leaves}

    def _one_by_one(self, rows: Rows) -> Weights:
        stacks = {name: leaf.new_zeros(len(rows), *leaf.shape) for name, leaf in self._leaves.items()}
        for index in range(len(rows)):
            with torch.enable_grad():
                loss = self._loss(self._leaves, rows.take(np.array([index])))
                found = torch.autograd.grad(loss, list(self._leaves.values()), materialize_grads=True)
            for stack, gradient in zip(stacks.values(), found, strict=True):
                stack[index] = gradient
        return stacks

    def _loss_of_row(self, leaves: Weights, x: Tensor, y: Tensor) -> Tensor:
        return self._loss(leaves, Rows(x[None], y[None]))

    def _loss(self, leaves: Weights, row: Rows) -> Tensor:
        # Copies, so that nothing a model writes into its buffers outlives the row.
        buffers = {name: own(self._weights[name]) for name in self._client.model.buffers}
        return self._client.loss(self._weights | buffers | leaves, row, *self._context).mean()


def _finite(stacks: Mapping[str, Stack]) -> dict[str, Stack]:
    return {
        name: replace(one, left=one.left.nan_to_num(0, 0, 0), right=one.right.nan_to_num(0, 0, 0))
        if isinstance(one, Factored)
        else one.nan_to_num(0, 0, 0)
        for name, one in stacks.items()
    }
