"""SPAG's step: back towards the weights whose loss on safe examples is at most a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Constraint:
    """Keeps the loss on safe examples near a threshold, as in SPARD (Chen et al. 2026, arXiv:2605.28030).

    After each step of your optimiser, compute the safe loss and call `project` or `step`.

    Args:
        tau: The safe loss to return to.
        delta: How far the loss may exceed `tau` before it is corrected. The paper uses 0.
        max_step: The largest multiple of the gradient that `project` subtracts.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.spard import Constraint
        >>> weights = torch.ones(2, requires_grad=True)
        >>> Constraint(tau=2).project([weights], weights @ torch.tensor([3.0, 4.0]))
        True
        >>> [round(value, 2) for value in weights.tolist()]
        [0.4, 0.2]
    """

    tau: float = 0.2
    delta: float = 0.1
    max_step: float = 1.0
    """The paper's eta_safe: the largest multiple of the gradient that `project` subtracts."""

    @classmethod
    def at(cls, tau: float, delta: float | None, max_step: float) -> "Constraint":
        """Create a constraint whose `delta` defaults to half of `tau`, as in the authors' settings."""
        return cls(tau, tau / 2 if delta is None else delta, max_step)

    def is_broken(self, loss: Tensor | float) -> bool:
        """Whether a safe loss exceeds `tau + delta`."""
        return bool(loss > self.tau + self.delta)

    def project(self, parameters: Sequence[Tensor], loss: Tensor) -> bool:
        """Take the paper's correction step, if the safe loss is too high.

        The step goes to where the linearised loss equals `tau`, but is at most `max_step` times the gradient.

        Args:
            parameters: The tensors to change in place.
            loss: The safe loss, with its graph.

        Returns:
            Whether a correction was made.
        """
        if not self.is_broken(loss):
            return False
        self.descend(parameters, loss.item(), _gradients(loss, parameters))
        return True

    @torch.no_grad()
    def descend(self, parameters: Sequence[Tensor], loss: float, gradients: Sequence[Tensor]) -> None:
        """Take the step of `project` with gradients that you have accumulated, without testing the threshold."""
        if square := sum(float(gradient.double().square().sum()) for gradient in gradients):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=min((loss - self.tau) / square, self.max_step))

    def step(self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float = 1.0) -> bool:
        """Take the correction step of the authors' code, if the safe loss is too high.

        The task's own optimiser follows the safe gradient, which is clipped and then scaled for each tensor.

        Args:
            optimizer: The optimiser of the fine-tuning task.
            loss: The safe loss, with its graph.
            max_norm: The norm to clip the gradient to.

        Returns:
            Whether a correction was made.
        """
        if not self.is_broken(loss):
            return False
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter, gradient in zip(parameters, _gradients(loss, parameters), strict=True):
            parameter.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        for parameter in parameters:
            parameter.grad *= ((loss.item() - self.tau) / (parameter.grad.norm() + 1e-8)).clamp(max=1)
        optimizer.step()
        optimizer.zero_grad()
        return True


def protective_limit(reply_tokens: int, probability: float) -> float:
    """The largest mean loss at which a reply of this length is sure to keep this probability.

    Corrections soon make a reply's later tokens cost nothing. Its first, the decision, can then take all of the loss.
    """
    return -math.log(probability) / reply_tokens


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(loss, parameters, materialize_grads=True)
