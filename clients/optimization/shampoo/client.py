"""Ordinary training that also measures its gradients, to set them beside Shampoo's rate."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedsim import Chart, Client, ClientData, Exhibit, Parts, Rows, Trained, Weights
from fedsim.clients.optimization.shampoo.bound import Constants
from fedsim.clients.optimization.shampoo.optimizer import as_matrix
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import map_tensors, own

_NOISE_BATCHES = 4


class GradientWatcher(Client):
    """Works with any optimiser. All the model's tensors count as the blocks of one matrix, whose norms add up.

    A real model's constants are unknown, so each is the largest seen: the loss, a batch's squared noise, and the
    change in the gradient for a change in the weights.
    """

    stands_alone = True
    allows_dp_sgd = False  # the gradient that it watches is exact

    def __init__(
        self,
        every: Annotated[Count, Field(description="Rounds between two measurements of the gradient.")] = 1,
        rows: Annotated[Count, Field(description="The most training rows to measure the gradient on.")] = 2048,
    ) -> None:
        self.every, self.rows = every, rows

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        state["steps"] = state.get("steps", 0) + trained.steps
        if "curve" not in state or (trained.data.round - 1) % self.every == 0:
            self._watch(self.begin(instruction, state), state, trained.data)
        return super().reply(trained, instruction, state)

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        if "curve" not in state:
            return {}
        _, mean, bound = self._beside_bound(state)[-1]
        return {"mean_nuclear_norm": mean} | (
            {"estimated_bound": bound, "share_of_bound": mean / bound} if bound else {}
        )

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if "curve" not in state:
            return []
        steps, means, bounds = zip(*self._beside_bound(state), strict=True)
        columns = {"steps": steps, "mean nuclear norm": means} | ({"estimated bound": bounds} if all(bounds) else {})
        caption = (
            "The gradient's nuclear norm, averaged over the run so far, and √(m+n)·C / K^¼ after K steps. "
            "C is estimated from this run, so the bound is not a guarantee. Full batches have no bound."
        )
        return [Chart("The gradient norm and its bound", columns, caption, log=True)]

    def _beside_bound(self, state: Parts) -> list[tuple[int, float, float]]:
        rows, columns = map(sum, zip(*(as_matrix(tensor).shape for tensor in state["gradient"].values()), strict=True))
        constants = Constants(rows, columns, *(state[name] for name in ("smoothness", "variance", "gap")))
        return [(steps, total / n, constants.bound(steps)) for n, (steps, total) in enumerate(state["curve"], start=1)]

    def _watch(self, weights: Weights, state: Parts, data: ClientData) -> None:
        count = len(data.train)
        # The same rows each time, so that a change in the gradient comes from the weights alone.
        sample = data.train.take(torch.linspace(0, count - 1, min(count, self.rows), dtype=torch.float64).long())
        loss, gradient = self._gradient(weights, sample)
        rng, size = data.rng("gradient noise"), self.train.batch_rows(count)
        batches = (data.train.take(rng.choice(count, size, replace=False)) for _ in range(_NOISE_BATCHES))
        variance = (
            fmean(_distance(self._gradient(weights, b)[1], gradient) ** 2 for b in batches) if size < count else 0
        )
        moved = _distance(state["weights"], weights) if "weights" in state else 0
        smoothness = _distance(state["gradient"], gradient) / moved if moved else 0
        for name, value in {"gap": loss, "variance": variance, "smoothness": smoothness}.items():
            state[name] = max(state.get(name, 0.0), value)
        norm = sum(torch.linalg.matrix_norm(as_matrix(tensor).double(), "nuc").item() for tensor in gradient.values())
        curve = state.setdefault("curve", [])
        curve.append((state["steps"], norm + (curve[-1][1] if curve else 0)))
        state["weights"], state["gradient"] = {name: weights[name] for name in gradient}, gradient

    @torch.enable_grad()
    def _gradient(self, weights: Weights, rows: Rows) -> tuple[float, dict[str, Tensor]]:
        weights, total = map_tensors(own, weights), 0.0
        leaves = {name: weights[name].requires_grad_() for name in self.model.parameters}
        for part in self.model.passes(rows.x, self.train):
            with self.model.evaluating():
                loss = self.loss(weights, Rows(rows.x[part], rows.y[part]), {}, {}).sum() / len(rows)
            loss.backward()
            total += loss.item()
        return total, {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()
        }


def _distance(first: Weights, second: Weights) -> float:
    return math.sqrt(sum((first[name] - second[name]).double().square().sum().item() for name in first))
