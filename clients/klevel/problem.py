"""What a user writes to state a K-level problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedsim import Cell, ClientData, Exhibit, Model, Weights
from fedsim.toolkit.data import Indices, Roster
from fedsim.toolkit.randomness import stream
from fedsim.toolkit.training import draw_rows

Scope = Literal["global", "local"]
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Level:
    """A variable, and what decides it. Both functions take `(v, batch)`, where `v` has the variables by name."""

    name: str
    start: Tensor | nn.Module
    loss: Callable[[Any, Any], Tensor] | None = None
    """What the variable minimises. The first level's may use every variable; another's, its own and those above."""
    _: KW_ONLY
    value: Callable[[Any, Any], Any] | None = None
    """In place of `loss`, for a composition: the variable is the mean of this function of those above."""
    rows: Literal["train", "validation"] | tuple[float, float] | None = "train"
    """Where its batches come from. A pair such as (0, 0.8) is a fixed random share of the training rows."""


class Problem(ABC):
    """K levels, from the top down. Constructor arguments become YAML options.

    One object serves every node, so it holds settings only. The four attributes below are set before `levels`.
    """

    nodes: Roster
    model: Model
    """The scenario's model. The last level that starts from `model.module` is the one that the run scores and saves."""
    seed: int
    dtype: torch.dtype
    scope: Scope = "global"
    """Whether a lower level minimises the nodes' mean loss, or each node has its own chain."""

    @abstractmethod
    def levels(self) -> Sequence[Level]:
        """Called once. Raise ValueError to refuse the scenario."""

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario leaves out. `train.lr` is the top level's step."""
        return {}

    # At a node.

    def check(self, data: ClientData) -> None:
        """Raise ValueError, before a node's first step, to stop the run because its rows will not do."""
        return

    def sample(self, level: Level, data: ClientData, size: int | None, rng: np.random.Generator) -> Batch:
        """The tensors of one batch, drawn with replacement. A size of None asks for all the level's rows."""
        if level.rows is None:
            return {}
        if level.rows == "validation":
            held = data.validation
            rows = held if size is None else held.take(rng.integers(len(held), size=size))
        else:
            span = (0, 1) if level.rows == "train" else level.rows
            rows = draw_rows(data, _share(self.seed, data.client, data.train_rows, *span), size, rng)
        return {"x": rows.x, "y": rows.y}

    def measure(self, v: Any, data: ClientData) -> dict[str, float]:
        """A node's own figures, in the rounds that are evaluated. Their means over the nodes go to `figures`."""
        return {}

    def survey(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, float]:
        """Numbers too costly to find in every round, for the first level's batches to hold. They stay at the node.

        `z` has each lower level's adjoint by name: a module's as its parameters, and a tensor's under the empty name.
        """
        return {}

    def summarize(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, Any]:
        """JSON for `conclude`, after the last round and in global scope. Every node is given the nodes' means."""
        return {}

    # At the relay, where `v` holds the nodes' means: of every variable in global scope, and else of the first.

    def optimum(self) -> Tensor | None:
        """The first variable at the solution for `self.scope`, where it is known."""
        return None

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        """What an evaluated round records. `measured` includes `objective`, the first level's loss on all its rows."""
        return measured

    def conclude(self, summaries: Mapping[str, dict[str, Any]]) -> None:
        """Keep what `describe` and `report` need of `summarize`'s answers, by node. Some nodes may have given none."""
        return

    def describe(self, v: Any, node: str) -> dict[str, Cell]:
        """More columns for a node's row of clients.csv."""
        return {}

    def report(self, v: Any) -> Sequence[Exhibit]:
        """The problem's own tables and charts."""
        return ()


@lru_cache(maxsize=8192)
def _share(seed: int, node: str, rows: int, start: float, stop: float) -> Indices:
    """The same rows in every round, and never none: a very small node uses a row at several levels."""
    first = min(round(start * rows), rows - 1)
    return np.sort(stream(seed, "level rows", node).permutation(rows)[first : max(round(stop * rows), first + 1)])
