"""The user's own loss as a function of the network's outputs, so that a replay can do the rest."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from fedsim.common.parts import Weights
from fedsim.core.client import USERS_CODE, CannotBatch, Client, falling_back
from fedsim.data.federated import Rows
from fedsim.training.contexts import Context, Contexts

OutputLoss = Callable[[Tensor, Rows, Tensor], tuple[Tensor, Tensor]]
"""From the outputs, the batch and each row's share: each row's loss, and the gradient of each client's mean loss at
the outputs. All begin with the axes (clients, rows)."""


class _NeedsMore(BaseException):
    """Raised when the loss needs more than the outputs. It is not an Exception, so the user's code cannot catch it."""


def _refuse(*_: object) -> NoReturn:
    raise _NeedsMore


class _Absent:
    """A placeholder for the weights or the module, which raises if it is used."""

    __getattribute__ = __getitem__ = __iter__ = __len__ = __contains__ = __or__ = __ror__ = __call__ = _refuse


class _OnePass(_Absent):
    """A placeholder for a module that may be called only once, with `x`."""

    def __init__(self, outputs: Tensor, x: Tensor) -> None:
        self.given = [outputs], x

    def __call__(self, *given: Any, **named: Any) -> Tensor:  # type: ignore[override]
        left, x = object.__getattribute__(self, "given")
        is_the_pass = len(given) == 1 and given[0] is x and not named and torch.is_grad_enabled()
        outputs: Tensor = left.pop() if is_the_pass and left else _refuse()
        return outputs.clone()


class OwnLoss:
    """Runs the client's `loss` on a stand-in model that only returns the outputs.

    The loss never sees padding, so it may mix the rows of a batch and return their mean.
    """

    def __init__(self, client: Client, contexts: Contexts) -> None:
        self._contexts, self._client, self._model = contexts, copy.copy(client), copy.copy(client.model)
        vars(self._client).update(model=self._model)
        vars(self._model).update(module=_Absent())

    def works_on(self, batch: Rows, shape: tuple[int, ...]) -> bool:
        x, scale = batch.x[None].clone(), torch.full((1, len(batch)), 1 / len(batch))
        try:
            self(x.new_zeros(1, len(batch), *shape, dtype=self._model.dtype), Rows(x, batch.y[None].clone()), scale)
        except CannotBatch:
            return False
        return torch.equal(x[0], batch.x)

    def __call__(self, outputs: Tensor, batch: Rows, scale: Tensor) -> tuple[Tensor, Tensor]:
        outputs, counts = outputs.detach().requires_grad_(), scale.count_nonzero(dim=1)
        losses, total = outputs.new_zeros(scale.shape), outputs.new_zeros(())
        sizes = sorted(set(counts.tolist()))
        with torch.enable_grad():
            for size in sizes:
                clients = (counts == size).nonzero()[:, 0] if len(sizes) > 1 else slice(len(counts))
                given = (stack[clients, :size] for stack in (outputs, batch.x, batch.y))
                means = self._contexts.map(self._mean_loss, clients, *given)
                losses[clients], total = means.detach().to(losses)[:, None], total + means.sum()
        with falling_back(USERS_CODE):
            return losses, torch.autograd.grad(total, outputs)[0]

    def _mean_loss(self, context: Context, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        weights, module = _Absent(), _OnePass(outputs, x)
        vars(self._model).update(as_module=lambda given, use: use(module) if given is weights else _refuse())
        try:
            return self._client.loss(cast(Weights, weights), Rows(x, y), *context).mean()
        except _NeedsMore:
            raise CannotBatch("the loss uses the model differently from batch to batch") from None
