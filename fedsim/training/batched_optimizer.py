"""The update rules of torch.optim, applied in place to a stack of clients."""

import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from fedsim.core.low_rank import CohortWeights, Factored, LowRank, Stack, dense, first_clients
from fedsim.scenario.schema import TrainSettings

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class BatchedOptimizer:
    """A gradient covers the first clients of the stack: those that still have batches. The rest stay untouched."""

    def __init__(self, weights: CohortWeights, settings: TrainSettings, lr: float) -> None:
        self._weights = weights
        self._lr = lr
        self._settings = settings
        self._moments: dict[tuple[str, int], Tensor] = {}
        self._steps: Counter[str] = Counter()

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Stack]) -> None:
        for name, gradient in gradients.items():
            stack = self._weights[name]
            if isinstance(stack, LowRank):
                assert isinstance(gradient, Factored)
                stack.descend(gradient, self._lr)
            elif isinstance(gradient, Factored) and self._settings.is_plain_sgd:
                first_clients(stack, len(gradient)).baddbmm_(gradient.left.mT, gradient.right, alpha=-self._lr)
            else:
                rule = self._sgd if self._settings.optimizer == "sgd" else self._adam
                rule(name, first_clients(stack, len(gradient)), dense(gradient))

    @torch.no_grad()
    def step_with_penalty(self, gradients: Mapping[str, Stack], penalties: Mapping[str, Tensor]) -> None:
        """Plain SGD can take the two in turn, which spares forming a factored gradient."""
        if self._settings.is_plain_sgd:
            self.step(gradients)
            self.step(penalties)
            return
        both = {name: dense(gradients[name]) + one if name in gradients else one for name, one in penalties.items()}
        self.step({**gradients, **both})

    def _moment(self, name: str, order: int, weights: Tensor) -> Tensor:
        if (name, order) not in self._moments:
            self._moments[name, order] = torch.zeros_like(weights)
        return self._moments[name, order][: len(weights)]

    def _sgd(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        settings = self._settings
        if settings.weight_decay:
            gradient = gradient.add(weights, alpha=settings.weight_decay)
        if settings.momentum:
            gradient = self._moment(name, 1, weights).mul_(settings.momentum).add_(gradient)
        weights.add_(gradient, alpha=-self._lr)

    def _adam(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        settings = self._settings
        if settings.weight_decay and settings.optimizer == "adamw":
            weights.mul_(1 - self._lr * settings.weight_decay)
        elif settings.weight_decay:
            gradient = gradient.add(weights, alpha=settings.weight_decay)
        self._steps[name] += 1
        steps = self._steps[name]
        mean = self._moment(name, 1, weights).lerp_(gradient, 1 - _BETA_1)
        square = self._moment(name, 2, weights).mul_(_BETA_2).addcmul_(gradient, gradient, value=1 - _BETA_2)
        spread = square.sqrt().div_(math.sqrt(1 - _BETA_2**steps)).add_(_EPSILON)
        weights.addcdiv_(mean, spread, value=-self._lr / (1 - _BETA_1**steps))
