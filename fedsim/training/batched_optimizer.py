"""SGD, Adam and AdamW for a cohort's stacked weights, with the results of torch's own for each client."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedsim.core.low_rank import Factored, LowRank, Stack, add_products, dense, first_clients, norms, products, scaled
from fedsim.scenario.train import TrainSettings
from fedsim.training.quadratic import Quadratic

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
_CLIP_EPSILON = 1e-6
_BLOCK_BYTES = 2 * 1024**2
_HAVE_FUSED_KERNELS = "cpu", "cuda", "mps"


def clip_factors(gradients: Mapping[str, Stack], norm: float, dtype: torch.dtype) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies each client's gradients by."""
    lengths = norms(torch.stack([norms(stack, dtype) for stack in gradients.values()], dim=1), dtype)
    return (norm / (lengths + _CLIP_EPSILON)).clamp_(max=1)


def formed_unless_thin(gradients: Mapping[str, Stack]) -> dict[str, Stack]:
    """Multiply out the factored gradients, except the thin ones, because they will be read twice."""
    return {name: one if isinstance(one, Factored) and one.is_thin else dense(one) for name, one in gradients.items()}


@lru_cache(maxsize=64)
def sgd_factors(
    steps: int, lr: float, momentum: float, nesterov: bool, decay: float, pull: float
) -> NDArray[np.float64] | None:
    """Compute `LowRank`'s coefficients for SGD with momentum, weight decay and a pull to the starting weights.

    This runs SGD on the weights' coordinates in the basis of the start and of each step's `-lr * gradient`. It returns
    None for plain SGD, where all coefficients are 1.
    """
    if not (momentum or decay or pull):
        return None
    factors, move = np.zeros((steps + 1, steps + 1)), np.zeros(steps + 1)
    factors[0, 0] = 1
    for step in range(1, steps + 1):
        before = factors[step - 1]
        plain = -lr * (decay * before + pull * (before - factors[0]))
        plain[step] = 1
        move = momentum * move + plain
        factors[step] = before + (plain + momentum * move if nesterov else move)
    return factors


class BatchedOptimizer:
    """Steps the first clients of the stack, which are those that still have batches, and leaves the rest alone."""

    def __init__(
        self,
        weights: Mapping[str, Tensor | LowRank],
        settings: TrainSettings,
        lr: float,
        penalty: Mapping[str, Quadratic],
    ) -> None:
        """The tensors of `penalty` are stacked too, or have a first axis of one. A `LowRank` has its own part of it."""
        self._weights, self._settings, self._lr = weights, settings, lr
        self._penalty = {name: part for name, part in penalty.items() if isinstance(weights[name], Tensor)}
        self._has_no_memory = settings.optimizer == "sgd" and not settings.momentum
        self._memory: dict[str, list[Tensor]] = {}
        self._steps: dict[str, int] = defaultdict(int)

    def step(self, gradients: Mapping[str, Stack], clients: int, more: Mapping[str, Tensor] | None = None) -> None:
        """Take one step. `more` has the gradients of a penalty that is not quadratic."""
        gradients, penalty, more = dict(gradients), self._penalty, more or {}
        for name in (penalty.keys() | more.keys()) - gradients.keys():
            gradients[name] = torch.zeros_like(self._active(name, clients))
        if self._settings.clip_norm and gradients:
            whole = {name: self._whole(name, gradients[name], more.get(name)) for name in (*penalty, *more)}
            gradients, penalty, more = formed_unless_thin(gradients | whole), {}, {}
            dtype = torch.promote_types(self._weights[next(iter(gradients))].dtype, torch.float32)
            factors = clip_factors(gradients, self._settings.clip_norm, dtype)
            gradients = {name: scaled(gradient, factors) for name, gradient in gradients.items()}
        alike: dict[tuple[int, torch.dtype], list[list[Tensor]]] = defaultdict(list)
        for name, gradient in gradients.items():
            if isinstance(stack := self._weights[name], LowRank):
                assert isinstance(gradient, Factored)
                stack.descend(gradient, self._lr)
            elif self._has_no_memory:
                self._descend(first_clients(stack, clients), gradient, penalty.get(name), more.get(name))
            else:
                self._steps[name] += 1
                if name in penalty or name in more:
                    gradient = self._whole(name, gradient, more.get(name))
                weights, *memory = self._remembered(name, stack, clients)
                if isinstance(gradient, Factored) and weights.is_cpu and weights.nbytes > 2 * _BLOCK_BYTES:
                    self._in_blocks(self._steps[name], gradient, weights, *memory)
                else:
                    laid_out = dense(gradient) if stack.is_contiguous() else dense(gradient).movedim(2, -1)
                    alike[self._steps[name], stack.dtype].append([weights, laid_out.contiguous(), *memory])
        for (steps, _), tensors in alike.items():
            self._rule(steps, *map(list, zip(*tensors, strict=True)))

    def _active(self, name: str, clients: int) -> Tensor:
        stack = self._weights[name]
        assert isinstance(stack, Tensor)
        return first_clients(stack, clients)

    def _whole(self, name: str, gradient: Stack, more: Tensor | None) -> Tensor:
        """Return the dense gradient with the penalty's gradient added."""
        total, clients = dense(gradient), len(gradient)
        if part := self._penalty.get(name):
            if part.pull:
                weights = self._active(name, clients)
                total = total.add(weights if part.anchor is None else weights - part.anchor[:clients], alpha=part.pull)
            total = total if part.slope is None else total + part.slope[:clients]
        return total if more is None else total + more

    def _descend(self, weights: Tensor, gradient: Stack, part: Quadratic | None, more: Tensor | None) -> None:
        """Without momentum, each term moves the weights in place, and a factored gradient is never formed."""
        lr, clients = self._lr, len(weights)
        kept = 1 - lr * (self._settings.weight_decay + (part.pull if part else 0))
        if isinstance(gradient, Factored):
            add_products(weights, gradient.left.mT, gradient.right, kept, -lr)
        else:
            (weights if kept == 1 else weights.mul_(kept)).add_(dense(gradient), alpha=-lr)
        if part and part.anchor is not None:
            weights.add_(part.anchor[:clients], alpha=lr * part.pull)
        if part and part.slope is not None:
            weights.add_(part.slope[:clients], alpha=-lr)
        if more is not None:
            weights.add_(more, alpha=-lr)

    def _remembered(self, name: str, stack: Tensor, clients: int) -> list[Tensor]:
        """The weights, and what the rule keeps for them. A fused kernel reads each as one run of memory."""
        if name not in self._memory:
            weights = stack if stack.is_contiguous() else stack.movedim(2, -1)  # kernels have their channels last
            moments = 1 if self._settings.optimizer == "sgd" else 2
            self._memory[name] = [weights, *(torch.zeros_like(weights) for _ in range(moments))]
        return self._memory[name] if clients == stack.shape[0] else [each[:clients] for each in self._memory[name]]

    def _in_blocks(self, steps: int, gradient: Factored, *tensors: Tensor) -> None:
        """Step a few clients at a time, so that their gradients are used while they are still in the cache."""
        size = max(_BLOCK_BYTES * len(gradient) // tensors[0].nbytes, 1)
        blocks = (each.split(size) for each in (gradient.left.mT, gradient.right, *tensors))
        for left, right, weights, *memory in zip(*blocks, strict=True):
            self._rule(steps, [weights], [products(left, right)], *([each] for each in memory))

    def _rule(self, steps: int, *tensors: list[Tensor]) -> None:
        if self._settings.optimizer == "sgd":
            self._momentum(*tensors)
        else:
            self._adam(steps, *tensors)

    def _momentum(self, weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor]) -> None:
        settings = self._settings
        options: dict[str, Any] = {"momentum": settings.momentum, "nesterov": settings.nesterov, "dampening": 0.0}
        options |= {"lr": self._lr, "weight_decay": settings.weight_decay, "maximize": False}
        sgd(weights, gradients, [*velocities], fused=_can_fuse(weights[0]), **options)

    def _adam(
        self, steps: int, weights: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor]
    ) -> None:
        settings, is_decoupled = self._settings, self._settings.optimizer == "adamw"
        options: dict[str, Any] = _ADAM | {"lr": self._lr, "weight_decay": settings.weight_decay}
        if _can_fuse(weights[0]):  # directly, since `adam` takes longer to sort the tensors than a small step takes
            counts = [torch.full((), steps, dtype=torch.float32, device=weights[0].device)] * len(weights)
            fused = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
            fused(weights, gradients, means, squares, [], counts, **options)
        else:
            counts = [torch.tensor(steps - 1.0) for _ in weights]
            adam(weights, gradients, means, squares, [], counts, decoupled_weight_decay=is_decoupled, **options)


def _can_fuse(tensor: Tensor) -> bool:
    return tensor.device.type in _HAVE_FUSED_KERNELS and tensor.element_size() >= 4
