"""A chain of quadratics, whose optimum has a closed form."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsim import ClientData
from fedsim.clients.klevel.problem import Batch, Level, Problem
from fedsim.toolkit.randomness import stream

_RIDGE = 0.5


class Quadratic(Problem):
    """g_k = y_k' A y_k / 2 - y_k' (B y_{k-1} + c) and f = ||y_L - t||^2 / 2 + rho ||x||^2 / 2, with y_0 = x.

    Each node has its own A, B, c and t, drawn from the seed. It reads no rows.
    """

    def __init__(
        self,
        levels: Annotated[int, Field(ge=1, le=50, description="K, the number of levels, including the top.")] = 3,
        size: Annotated[int, Field(ge=1, le=200, description="The dimension of each variable.")] = 5,
        noise: Annotated[float, Field(ge=0, description="The standard deviation of the gradient noise.")] = 0.0,
    ) -> None:
        self._names = ["x", *(f"y{k}" for k in range(1, levels))]
        self._size = size
        self._noise = noise

    def defaults(self) -> dict[str, Any]:
        return {"model": "none", "rounds": 2000}

    def levels(self) -> Sequence[Level]:
        rng, size = stream(self.seed, "quadratic chain"), self._size
        shape = len(self._names) - 1, len(self.nodes), size
        drawn = (
            rng.uniform(0.5, 1.5, shape),
            np.eye(size) + 0.3 * rng.normal(size=(*shape, size)) / np.sqrt(size),
            rng.normal(size=shape),
            rng.normal(size=shape[1:]),
        )
        self.a, self.b, self.c, self.t = (torch.from_numpy(values).to(self.dtype) for values in drawn)
        losses: list[Any] = [self._upper, *(partial(self._lower, k) for k in range(len(self.a)))]
        return [Level(name, torch.zeros(size), loss, rows=None) for name, loss in zip(self._names, losses, strict=True)]

    def sample(self, level: Level, data: ClientData, size: int | None, rng: np.random.Generator) -> Batch:
        """Linear terms that add independent noise to every entry of a direction: f's reach x and each z."""
        if not self._noise or size is None:
            return {}
        entries = self._size * (len(self._names) if level.name == "x" else 1)
        return {"noise": torch.from_numpy(rng.normal(0, self._noise, entries))}

    def optimum(self) -> Tensor:
        p, gap = self._chain()
        curvature = (p.mT @ p).mean(dim=0) + _RIDGE * torch.eye(self._size)
        optimum: Tensor = torch.linalg.solve(curvature, (p.mT @ gap[:, :, None]).mean(dim=0)[:, 0])
        return optimum

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        """Compute the true objective, with the lower levels solved exactly."""
        (p, gap), x = self._chain(), v.x.double()
        return {"objective": float((p @ x - gap).square().sum(dim=1).mean() + _RIDGE * x @ x) / 2}

    def _chain(self) -> tuple[Tensor, Tensor]:
        """P and t - r, by node, where y_L* = P x + r. In global scope all nodes have the same P and r."""
        p, r = torch.eye(self._size).double()[None], torch.zeros(1, self._size, 1).double()
        for level in zip(self.a.double(), self.b.double(), self.c.double(), strict=True):
            a, b, c = (each.mean(dim=0, keepdim=True) for each in level) if self.scope == "global" else level
            p, r = b @ p / a[:, :, None], (b @ r + c[:, :, None]) / a[:, :, None]
        return p, self.t - r[:, :, 0]

    def _upper(self, v: Any, batch: Any) -> Tensor:
        values = [getattr(v, name) for name in self._names]
        loss: Tensor = ((values[-1] - self.t[batch.node]).square() + _RIDGE * v.x.square()).sum() / 2
        return loss + batch.noise @ torch.cat(values) if hasattr(batch, "noise") else loss

    def _lower(self, k: int, v: Any, batch: Any) -> Tensor:
        above, y, node = getattr(v, self._names[k]), getattr(v, self._names[k + 1]), batch.node
        loss: Tensor = (y * (self.a[k][node] * y / 2 - self.b[k][node] @ above - self.c[k][node])).sum()
        return loss + batch.noise @ y if hasattr(batch, "noise") else loss
