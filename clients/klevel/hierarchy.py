"""A problem's directions, from gradients and Hessian-vector products alone.

A point is one flat vector s = (x, y_1..y_L, z_1..z_L), where z_k is shaped like y_k and tracks the solution of the
linear system in level k's hypergradient.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import ClientData
from fedsim.clients.klevel.problem import Batch, Level, Problem
from fedsim.clients.klevel.variables import Variables
from fedsim.toolkit.tensors import form

Draw = tuple[Tensor, list[Batch]]
"""A node's number, and its batch for each level."""


class Hierarchy:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.levels = list(problem.levels())
        _check(self.levels)
        self.variables = Variables(self.levels, problem.dtype)
        self.top, self.lower = self.variables.sizes[0], sum(self.variables.sizes[1:])
        """The sizes of x, and of all the y together."""
        self.start = torch.cat([*self.variables.starts, torch.zeros(self.lower, dtype=problem.dtype)])
        self.is_composition = all(level.value for level in self.levels[1:])
        scored = [index for index, level in enumerate(self.levels) if level.start is problem.model.module]
        self.model_level = scored[-1] if scored else None

    def values(self, point: Tensor) -> Sequence[Tensor]:
        """Split a point into x and each y. A point that ends after x gives only x."""
        return [point] if len(point) == self.top else point[: self.top + self.lower].split(self.variables.sizes)

    def inspect(self, hook: Callable[..., Any], point: Tensor, data: ClientData) -> Any:
        """`hook(v, z, data)` at a point, with no dropout. The hook may take gradients in `v`."""
        variables = self.variables
        adjoints = point[self.top + self.lower :].split(variables.sizes[1:]) if self.lower else ()
        z = {variables.names[index]: variables.tensors(index, flat) for index, flat in enumerate(adjoints, start=1)}
        variables.train(False)
        try:
            with torch.enable_grad():
                return variables.call(hook, self.values(point.detach().requires_grad_()), z, data)
        finally:
            variables.train(True)

    def directions(self, points: Tensor, draws: Sequence[Draw], at_once: bool) -> tuple[Tensor, Tensor]:
        """D(s) and f at each row of `points`. With A = f - sum_k <z_k, grad_k g_k>:

        D[x] = dA/dx,   D[y_k] = grad_k g_k,   D[z_k] = -dA/dy_k
        """
        x, y, z = points.detach().split([self.top, self.lower, self.lower], dim=1)
        # Each g_k takes its own variable from `own`, so that one pass gives every level's partial gradient.
        held, own = torch.cat([x, y], dim=1).requires_grad_(), y.clone().requires_grad_()
        with torch.enable_grad():
            upper, lower = _map(self._losses, (held, own), draws, at_once)
            (slopes,) = _gradients(lower.sum(), [own], create_graph=True)
            by_held, by_own = _gradients(upper.sum() - (z * slopes).sum(), [held, own])
        by_x, by_y = by_held.split([self.top, self.lower], dim=1)
        return torch.cat([by_x, slopes.detach(), -(by_y + by_own)], dim=1), upper.detach()

    def plug_in(self, points: Tensor, draws: Sequence[Draw], at_once: bool) -> tuple[Tensor, Tensor, Tensor]:
        """For a composition, with each y computed from one batch: the gradient of f in x, f, and all the values."""
        x = points[:, : self.top].detach().requires_grad_()
        with torch.enable_grad():
            upper, values = _map(self.composed, (x,), draws, at_once)
            (slopes,) = _gradients(upper.sum(), [x])
        return slopes, upper.detach(), values.detach()

    def loss(self, index: int, values: Sequence[Tensor], draw: Draw) -> Tensor:
        """f for the first level, and else g_k. A composition's is ||y_k - h_k||^2 / 2."""
        level = self.levels[index]
        if level.loss is None:
            return (values[index] - self._value(index, values, draw)).square().sum() / 2
        loss = self.variables.call(level.loss, values[: index + 1] if index else values, _batch(draw, index))
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss of {level.name!r} returned a {type(loss).__name__}; return a tensor")
        return loss.mean() if loss.ndim else loss

    def _value(self, index: int, values: Sequence[Tensor], draw: Draw) -> Tensor:
        def flat_value(v: Any, batch: Any) -> Tensor:
            return self.variables.flatten(index, function(v, batch))

        function: Any = self.levels[index].value
        value: Tensor = self.variables.call(flat_value, values[:index], _batch(draw, index))
        return value

    def _losses(self, held: Tensor, own: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        values = self.values(held)
        upper = self.loss(0, values, draw)
        lower = torch.zeros_like(upper)
        for index, value in enumerate(own.split(self.variables.sizes[1:]) if self.lower else (), start=1):
            lower = lower + self.loss(index, [*values[:index], value], draw)
        return upper, lower

    def composed(self, x: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        """f, and x with every y, where each y is its function of those above on this draw."""
        values = [x]
        for index in range(1, len(self.levels)):
            values.append(self._value(index, values, draw))
        return self.loss(0, values, draw), torch.cat(values)


def _batch(draw: Draw, index: int) -> SimpleNamespace:
    return SimpleNamespace(**{"node": draw[0]} | draw[1][index])


def _gradients(total: Tensor, leaves: list[Tensor], create_graph: bool = False) -> Sequence[Tensor]:
    if not total.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(total, leaves, create_graph=create_graph, materialize_grads=True)


def _map(function: Callable[..., Any], stacks: Sequence[Tensor], draws: Sequence[Draw], at_once: bool) -> list[Tensor]:
    """`function` of each row of the stacks and its draw, with the results stacked."""
    if not at_once:
        results, before = [], torch.get_rng_state()
        for row, draw in enumerate(draws):
            torch.set_rng_state(before)  # a node's two points must meet the same dropout mask
            results.append(function(*(stack[row] for stack in stacks), draw))
        return [torch.stack(column) for column in zip(*results, strict=True)]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row, draw in enumerate(draws):
        groups[form(draw[1])].append(row)
    mapped = torch.vmap(function)  # it refuses random draws, and the nodes then go one at a time
    if len(groups) == 1:
        return list(mapped(*stacks, _stacked(draws)))
    results = [
        mapped(*(stack[rows] for stack in stacks), _stacked([draws[row] for row in rows])) for rows in groups.values()
    ]
    order = torch.tensor([row for rows in groups.values() for row in rows]).argsort()
    return [torch.cat(column)[order] for column in zip(*results, strict=True)]


def _stacked(draws: Sequence[Draw]) -> Draw:
    nodes, batches = zip(*draws, strict=True)
    levels = zip(*batches, strict=True)
    return torch.stack(nodes), [{name: torch.stack([one[name] for one in each]) for name in each[0]} for each in levels]


def _check(levels: list[Level]) -> None:
    if not levels or not all(isinstance(level, Level) for level in levels):
        raise ValueError("`levels` must return a list of fedsim.clients.klevel.Level, from the top down")
    names = [level.name for level in levels]
    for index, level in enumerate(levels):
        error = None
        if not str(level.name).isidentifier() or names.count(level.name) > 1:
            error = "needs a name of its own that can follow `v.`"
        elif not isinstance(level.start, Tensor | nn.Module):
            error = f"starts from a {type(level.start).__name__}. Give a tensor or a torch.nn.Module"
        elif (level.loss is None) == (level.value is None) or (level.value and not index):
            error = "needs a `loss` or, below the top, a `value`, and not both"
        elif level.rows not in ("train", "validation", None) and not _is_share(level.rows):
            error = f"has rows={level.rows!r}. Give 'train', 'validation', None, or a share such as (0, 0.8)"
        elif isinstance(level.start, nn.Module) and any(
            getattr(layer, "track_running_stats", False) for layer in level.start.modules()
        ):
            error = "keeps running statistics, as BatchNorm does, and no loss decides those. Use GroupNorm"
        if error:
            raise ValueError(f"the level {level.name!r} {error}")


def _is_share(rows: object) -> bool:
    return isinstance(rows, tuple | list) and len(rows) == 2 and 0 <= rows[0] < rows[1] <= 1
