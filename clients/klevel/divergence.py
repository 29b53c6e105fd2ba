"""Telling which step size made a run diverge.

The levels drive each other, so the one that has grown most is often not the cause. Their curvatures tell.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsim.clients.klevel.hierarchy import Draw, Hierarchy

_GROWTH_AT_MOST = 1e8
_STABLE = 1.5
"""Gradient descent diverges where step size times curvature passes 2, and somewhat earlier on noisy batches."""
_POWER_STEPS = 40


def has_diverged(points: Tensor, start: Tensor) -> list[bool]:
    verdicts: list[bool] = (~(points.abs().amax(dim=1) <= _GROWTH_AT_MOST * (1 + start.abs().max()))).tolist()
    return verdicts


def explain(hierarchy: Hierarchy, last: Tensor, draw: Draw, lr_x: float, rates: dict[str, list[float]]) -> str:
    """`last` is the node's last sound point, and `rates` has the lower levels' step sizes by option."""
    names, curved = hierarchy.variables.names, []
    for index in range(1, len(names) if rates else 0):
        ends = [end for point in (hierarchy.start, last) for end in _curvatures(hierarchy, index, point, draw)]
        curved.append((index, f"level {index + 1} ({names[index]})", min(ends, default=0), max(ends, default=0)))
    for index, level, _, most in curved:
        if steep := {option: each[index - 1] for option, each in rates.items() if each[index - 1] * most > _STABLE}:
            steps = " and ".join(f"strategy.{option} from {rate:g}" for option, rate in steep.items())
            return f"{level} has diverged. Its curvature is about {most:.3g}, so lower {steps} to under {1 / most:.2g}."
    for index, level, least, most in curved:
        if least < -1e-3 * max(most, -least):
            return (
                f"{level} has diverged, and its loss is not convex: it has a curvature of {least:.3g}. "
                f"Add a ridge or proximal term to it, or lower strategy.lr_z from {rates['lr_z'][index - 1]:g}."
            )
    return f"level 1 ({names[0]}) has diverged. Lower its step size, train.lr, from {lr_x:g} to {lr_x / 5:g} or less."


def _curvatures(hierarchy: Hierarchy, index: int, point: Tensor, draw: Draw) -> Sequence[float]:
    """The two ends of the spectrum of a lower level's Hessian, as far as they are finite."""
    values = [value.detach().requires_grad_() for value in hierarchy.values(point)]
    own = values[index]
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(
            hierarchy.loss(index, values, draw), own, create_graph=True, materialize_grads=True
        )

    def times_hessian(vector: Tensor) -> Tensor:
        return torch.autograd.grad(slope, own, vector, retain_graph=True, materialize_grads=True)[0]

    if not slope.requires_grad:
        return []
    first = _dominant(times_hessian, own)
    second = first + _dominant(lambda vector: times_hessian(vector) - first * vector, own)
    return [float(end) for end in (first, second) if end.isfinite()]


def _dominant(times: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """The eigenvalue of largest size, by power iteration."""
    vector = torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_STEPS):
        vector = torch.nn.functional.normalize(times(vector), dim=0)
    return vector @ times(vector)
