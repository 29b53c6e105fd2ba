"""Server optimisers: Hsu et al. 2019 (arXiv:1909.06335), and Reddi et al. 2021 (arXiv:2003.00295), Algorithm 2."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fedsim.common.parts import Weights
from fedsim.core.round import Updates
from fedsim.core.strategy import Strategy
from fedsim.core.wrapper import Wrapper
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.server import ServerSettings
from fedsim.training.optimizers import remembering

Moments = dict[str, tuple[Tensor, ...]]
"""A server optimiser's state: for each tensor's name, its momentum, or its first and second moments."""
Rule = dict[str, Any]
"""The keys of a resolved `server` block."""


def server_step(rule: Rule, moments: Moments, change: Weights, buffers: Collection[str]) -> tuple[Weights, Moments]:
    """Turn a strategy's change to the model into the step of a server optimiser.

    Args:
        rule: The optimiser's `name` (`sgd`, `momentum`, `adam`, `yogi` or `adagrad`) and `lr`, with `momentum`,
            `beta_2` and `tau` where it uses them.
        moments: The state that the last call returned, or an empty dict.
        change: The strategy's change, such as the mean update.
        buffers: The names of tensors, such as BatchNorm's statistics, whose change is passed on unaltered.

    Returns:
        The step to add to the model, and the new state.

    Examples:
        >>> import torch
        >>> from fedsim.toolkit.training import server_step
        >>> rule, change = {"name": "momentum", "lr": 1.0, "momentum": 0.5}, {"w": torch.tensor(2.0)}
        >>> _, moments = server_step(rule, {}, change, buffers=())
        >>> server_step(rule, moments, change, buffers=())[0]["w"].item()
        3.0
    """
    steps, moments = dict(change), dict(moments)
    for name, delta in change.items():
        if name not in buffers:
            steps[name], moments[name] = _step(rule, delta, *moments.get(name, ()))
    return steps, moments


def _step(
    rule: Rule, delta: Tensor, m: Tensor | float = 0.0, v: Tensor | float = 0.0
) -> tuple[Tensor, tuple[Tensor, ...]]:
    if rule["name"] == "sgd":
        return rule["lr"] * delta, ()
    if rule["name"] == "momentum":
        velocity = rule["momentum"] * m + delta
        return rule["lr"] * velocity, (velocity,)
    mean, square = rule["momentum"] * m + (1 - rule["momentum"]) * delta, delta.square()
    if rule["name"] == "adagrad":
        second = v + square
    elif rule["name"] == "yogi":
        second = v - (1 - rule["beta_2"]) * square * torch.sign(v - square)
    else:
        second = rule["beta_2"] * v + (1 - rule["beta_2"]) * square
    return rule["lr"] * mean / (second.sqrt() + rule["tau"]), (mean, second)


class WithServerOptimizer(Wrapper):
    """Any strategy under the scenario's `server` block."""

    takes_newcomers = True

    def __init__(self, base: Strategy, settings: ServerSettings, plugin: Plugin | None = None) -> None:
        """`plugin` is a torch optimiser, for which minus the strategy's change is the gradient."""
        super().__init__(base)
        self.rule = settings.model_dump()
        self.moments: dict[str, Any] = {}
        self.plugin = plugin

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "plugin"}

    def aggregate(self, updates: Updates) -> Weights | None:
        change = self.base.aggregate(updates)
        if not isinstance(change, dict):
            return change
        if self.plugin is None:
            step, self.moments = server_step(self.rule, self.moments, change, updates.round.buffers)
            return step
        weights = updates.round.weights
        stepped = {name: weights[name].clone() for name in change if name not in updates.round.buffers}
        for name, tensor in stepped.items():
            tensor.grad = -change[name].to(tensor.dtype)
        if stepped:
            optimizer = self.plugin.build(params=list(stepped.values()), lr=self.rule["lr"])
            with remembering(optimizer, stepped, self.moments):
                optimizer.step()
        return change | {name: tensor - weights[name] for name, tensor in stepped.items()}
