"""SPAG's step: back towards the weights whose loss on safe examples is at most a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Constraint:
    """The safe loss is to stay at `tau`. It is corrected once it passes `tau + delta`; the paper's delta is 0.

    Each correction takes the safe loss, with its graph, after the task's step. It changes the parameters in place,
    and says whether it fired.
    """

    tau: float = 0.2
    delta: float = 0.1
    max_step: float = 1.0
    """The paper's eta_safe: the largest multiple of the gradient that `project` subtracts."""

    @classmethod
    def at(cls, tau: float, delta: float | None, max_step: float) -> "Constraint":
        """Without a `delta` it is half of `tau`, as in the authors' settings."""
        return cls(tau, tau / 2 if delta is None else delta, max_step)

    def is_broken(self, loss: Tensor | float) -> bool:
        return bool(loss > self.tau + self.delta)

    def project(self, parameters: Sequence[Tensor], loss: Tensor) -> bool:
        """The paper's step: onto the plane where the linearised loss is `tau`, unless that passes `max_step`."""
        if not self.is_broken(loss):
            return False
        self.descend(parameters, loss.item(), _gradients(loss, parameters))
        return True

    @torch.no_grad()
    def descend(self, parameters: Sequence[Tensor], loss: float, gradients: Sequence[Tensor]) -> None:
        """The step of `project`, for a gradient that was accumulated in parts."""
        if square := sum(float(gradient.double().square().sum()) for gradient in gradients):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=min((loss - self.tau) / square, self.max_step))

    def step(self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float = 1.0) -> bool:
        """The authors' released step: the task's own optimiser follows the clipped gradient, scaled by tensor."""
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
