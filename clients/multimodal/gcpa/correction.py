"""GCPA's correction: one small network, shared by all encoders, that turns each vector towards the consensus."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear

from fedsim import Weights
from fedsim.toolkit.randomness import stream
from fedsim.toolkit.tensors import map_tensors, own
from fedsim.toolkit.training import adamw, remembering

_HELD_OUT, _MANY_HELD_OUT, _ROWS_AT_ONCE = 0.1, 4096, 8192


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of GCPA's correction. The defaults are the authors'.

    Args:
        tau: The drift, 1 minus the cosine between a vector and its correction, that is not penalised.
        penalty: The weight of any further drift.
        steps: The most training steps. Training also stops early on a held-out loss.
        batch_size: The rows in a step.
        lr: AdamW's learning rate.
    """

    tau: float = 0.08
    penalty: float = 0.7
    steps: int = 10_000
    batch_size: int = 4096
    lr: float = 2e-3


def unit(vectors: Tensor) -> Tensor:
    scaled: Tensor = vectors / (vectors.norm(dim=-1, keepdim=True) + 1e-8)
    return scaled


def untrained(width: int, seed: int = 0) -> Weights:
    """The weights of a network that changes nothing."""
    hidden, rng = max(8, 2 * width), stream(seed, "correction's start")

    def drawn(*shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(-1, 1, shape) / math.sqrt(width)).float()

    layers = {
        "norm": (torch.ones(width), torch.zeros(width)),
        "hidden": (drawn(hidden, width), drawn(hidden)),
        "step": (torch.zeros(width, hidden), torch.zeros(width)),
        "gate": (torch.zeros(width, width), torch.zeros(width)),
    }
    return {
        f"{layer}.{name}": pair[index]
        for layer, pair in layers.items()
        for index, name in enumerate(("weight", "bias"))
    }


def correct(weights: Weights, vectors: Tensor) -> Tensor:
    """T(û) = unit(û + sigmoid(gate(s)) * step(GELU(hidden(s)))), with û = unit(vectors) and s = LayerNorm(û)."""

    def layer(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"].to(vectors.dtype), weights[f"{name}.bias"].to(vectors.dtype)

    directions = unit(vectors)
    s = layer_norm(directions, directions.shape[-1:], *layer("norm"))
    step = linear(gelu(linear(s, *layer("hidden"))), *layer("step"))
    return unit(directions + linear(s, *layer("gate")).sigmoid() * step)


def drift(corrected: Tensor, directions: Tensor) -> Tensor:
    return 1 - (corrected * directions).sum(dim=-1)


def correction_loss(corrected: Tensor, directions: Tensor, targets: Tensor, recipe: Recipe) -> Tensor:
    """For each row, 1 - T(û)·c + λ max(0, 1 - T(û)·û - τ)."""
    return drift(corrected, targets) + recipe.penalty * (drift(corrected, directions) - recipe.tau).relu()


class Trainer:
    """Trains the correction from one check to the next. All that changes is in `state`, which can be stored."""

    def __init__(self, mapped: Sequence[Tensor], recipe: Recipe, seed: int, state: dict[str, Any]) -> None:
        self._recipe, self._seed, self.state = recipe, seed, state
        self._directions = unit(torch.stack(list(mapped))).float()
        self._targets = unit(self._directions.mean(dim=0))
        order = torch.from_numpy(stream(seed, "correction's rows").permutation(len(self._targets)))
        count = max(round(_HELD_OUT * len(order)), 1)
        self._held_out, self._rows = order[:count], order[count:]
        self._interval, self._patience = (40, 100) if count >= _MANY_HELD_OUT else (20, 50)
        if not state:
            start = untrained(self._targets.shape[1], seed)
            state.update(weights=start, best=start, lowest=self._held_out_loss(start), steps=0, stale=0, optimizer={})

    @property
    def is_done(self) -> bool:
        return bool(self.state["steps"] >= self._recipe.steps or self.state["stale"] >= self._patience)

    @torch.enable_grad()
    def advance(self) -> float:
        """Train until the next check, and return the held-out loss."""
        state, recipe = self.state, self._recipe
        rng, weights = stream(self._seed, "correction", round=state["steps"]), map_tensors(own, state["weights"])
        optimizer = adamw([tensor.requires_grad_() for tensor in weights.values()], recipe.lr, 1e-4)
        steps = min(self._interval, recipe.steps - state["steps"])
        with remembering(optimizer, weights, state["optimizer"]):
            for _ in range(steps):
                encoder = int(rng.integers(len(self._directions)))
                rows = self._rows[rng.integers(len(self._rows), size=min(recipe.batch_size, len(self._rows)))]
                optimizer.zero_grad()
                self._loss(weights, encoder, rows).mean().backward()
                torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
                optimizer.step()
        weights = map_tensors(Tensor.detach, weights)
        state.update(weights=weights, steps=state["steps"] + steps, stale=state["stale"] + 1)
        if (loss := self._held_out_loss(weights)) < state["lowest"]:
            state.update(best=weights, lowest=loss, stale=0)
        return loss

    def _loss(self, weights: Weights, encoder: int, rows: Tensor) -> Tensor:
        directions = self._directions[encoder, rows]
        return correction_loss(correct(weights, directions), directions, self._targets[rows], self._recipe)

    def _held_out_loss(self, weights: Weights) -> float:
        encoders, blocks = range(len(self._directions)), self._held_out.split(_ROWS_AT_ONCE)
        total = math.fsum(float(self._loss(weights, encoder, rows).sum()) for encoder in encoders for rows in blocks)
        return total / (len(encoders) * len(self._held_out))
