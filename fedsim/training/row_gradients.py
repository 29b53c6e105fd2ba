"""DP-SGD's gradient: the sum of the rows' gradients, each clipped on its own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.common.parts import Weights, own
from fedsim.core.client import Client
from fedsim.core.low_rank import Factored, Repeated, Stack, add_products, dense
from fedsim.core.spec import MethodSpec
from fedsim.data.examples import LazyRows
from fedsim.data.federated import Rows
from fedsim.models.model import Model
from fedsim.training.batched import Gradients, output_loss, replaying
from fedsim.training.batched_optimizer import clip_factors, formed_unless_thin
from fedsim.training.contexts import Context, Contexts
from fedsim.training.dropout import Dropout

GRADIENT_BYTES = 256 * 1024**2
"""The memory allowed for per-row gradients. A batch that needs more is processed in pieces."""
_LEAST_FACTOR = 1e-30
"""A row with a smaller clipping factor is dropped, because float32 could round the factor up noticeably."""


def add_clipped(of_rows: Mapping[str, Stack], clip: float, scale: Tensor, into: Weights) -> None:
    """Add to each client's tensors its rows' gradients, clipped and then multiplied by `scale`.

    `scale` is (clients, rows), and `of_rows` has the rows of one client after those of another.
    """
    stacks, clients = formed_unless_thin({name: one for name, one in of_rows.items() if name in into}), len(scale)
    factors = clip_factors(stacks, clip, torch.float64)  # since a norm that came out too small would let a row pass
    if not factors.min().item() > _LEAST_FACTOR:  # a row that made the update NaN would show that it was in the batch
        stacks, factors = (
            {name: _finite(one) for name, one in stacks.items()},
            factors.where(factors > _LEAST_FACTOR, 0),
        )
    factors = (factors.view(scale.shape) * scale.to(factors)).to(next(iter(into.values())))
    for name, stack in stacks.items():
        if isinstance(stack, Factored):
            left = (stack.left * factors.view(-1, 1, 1)).reshape(clients, -1, stack.left.shape[2])
            add_products(into[name], left.mT, stack.right.reshape(clients, -1, stack.right.shape[2]))
        else:
            into[name].view(clients, 1, -1).baddbmm_(factors[:, None], dense(stack).reshape(*scale.shape, -1))


def _finite(stack: Stack) -> Stack:
    if isinstance(stack, Factored):
        return replace(stack, left=stack.left.nan_to_num(0, 0, 0), right=stack.right.nan_to_num(0, 0, 0))
    return dense(stack).nan_to_num(0, 0, 0)


class RowReplay:
    """A replay with each row as a client, so that no loss or layer can mix the rows.

    A linear layer's gradient is never formed for a row. Its norm follows from the two factors, and the clipped sum is
    one product.
    """

    def __init__(self, model: Model, replay: Gradients) -> None:
        self._replay, self._matrices = replay, model.operations.matrices

    def gradients(self, stacks: Weights, batch: Rows, clients: int, rows: int) -> dict[str, Stack]:
        weights = {
            name: Repeated(stack) if name in self._matrices else stack.repeat_interleave(rows, dim=0)
            for name, stack in stacks.items()
        }
        x, y = (each.reshape(clients * rows, 1, *each.shape[2:]) for each in (batch.x, batch.y))
        with torch.enable_grad():
            return self._replay.gradients(weights, Rows(x, y), torch.ones(clients * rows, 1))[1]


class RowGradients:
    """One client's per-row gradients. Each comes from the client's `loss` on that row alone."""

    def __init__(self, client: Client, spec: MethodSpec, weights: Weights, context: Context, dropout: Dropout) -> None:
        """Gradients are taken at `weights`, with respect to the tensors that require them."""
        self._client, self._spec, self._weights, self._context, self._dropout = client, spec, weights, context, dropout
        self._leaves = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
        self._replay: RowReplay | None = None
        self._is_first, self._can_map = True, client.model.pretrained is None

    def add_clipped(self, batch: Rows, clip: float, scale: float, into: Weights) -> None:
        """Add the rows' clipped gradients to `into`, whose tensors have a first axis of one."""
        row_bytes = sum(leaf.nbytes for leaf in self._leaves.values())
        most = self._client.train.micro_batch or max(GRADIENT_BYTES // row_bytes, 1)
        for start in range(0, len(batch), most):
            rows = batch if len(batch) <= most else batch.take(np.arange(start, min(start + most, len(batch))))
            add_clipped(self._of(rows), clip, torch.full((1, len(rows)), scale, dtype=torch.float64), into)

    def _of(self, rows: Rows) -> Mapping[str, Stack]:
        # The user's collate function may mix the rows, so it gets one at a time.
        if isinstance(rows, LazyRows) and rows.examples.fallback_reason:
            return self._one_by_one(rows)
        if self._is_first:
            self._replay, self._is_first = self._find_replay(rows), False
        if self._replay:
            one_client = {name: tensor.detach()[None] for name, tensor in self._weights.items()}
            return self._replay.gradients(one_client, Rows(rows.x[None], rows.y[None]), 1, len(rows))
        if self._can_map:
            self._can_map = False
            with suppress(RuntimeError, NotImplementedError):  # the loop below raises any error of the loss itself
                mapped = torch.vmap(torch.func.grad(self._loss_of_row), (None, 0, 0), randomness="different")
                stacks: Weights = mapped({name: leaf.detach() for name, leaf in self._leaves.items()}, rows.x, rows.y)
                self._can_map = True
                return stacks
        return self._one_by_one(rows)

    def _find_replay(self, rows: Rows) -> RowReplay | None:
        model = self._client.model
        if self._weights.keys() != set(model.names) or model.keeps_statistics:
            return None
        # Blank, so that no row can decide the path.
        blank = Rows(torch.zeros_like(rows.x[:1]), torch.zeros_like(rows.y[:1]))
        loss = output_loss(self._client, self._spec, lambda: Contexts(model, [self._context]), lambda: blank)
        return loss and RowReplay(model, replaying(model, loss, self._dropout))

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
