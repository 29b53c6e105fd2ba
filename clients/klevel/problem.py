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
    """One level of a K-level problem: a variable, and the function that determines it.

    Give either `loss` or `value`. Both are called as `function(v, batch)`. `v` has the variables as attributes, by
    level name. `batch` has `x`, `y` and `node`, the node's number.

    Args:
        name: The variable's name, under which functions find it in `v`.
        start: The starting value, as a tensor or a `torch.nn.Module`.
        loss: What the variable minimises. The top level's loss may use every variable. A lower level's loss may use its
            own variable and those above it.
        value: For a composition, instead of `loss`: the variable is the mean of this function of the levels above. For
            a module, return a dict of its parameters.
        rows: Where the level's batches come from: `train`, `validation`, None for no rows, or a pair such as (0, 0.8)
            for a fixed random share of the training rows.

    Examples:
        >>> import torch
        >>> from fedsim.clients.klevel import Level
        >>> level = Level("x", torch.zeros(3), lambda v, batch: (v.x - 1).square().sum(), rows=None)
    """

    name: str
    start: Tensor | nn.Module
    loss: Callable[[Any, Any], Tensor] | None = None
    _: KW_ONLY
    value: Callable[[Any, Any], Any] | None = None
    rows: Literal["train", "validation"] | tuple[float, float] | None = "train"


class Problem(ABC):
    """A problem of K nested levels, for the strategy `klevel`. Subclass it and write `levels`.

    Constructor arguments become YAML options. One object serves every node, so keep only settings on it. fedsim sets
    `nodes`, `model`, `seed` and `dtype` before it calls `levels`.

    Examples:
        >>> import torch
        >>> from fedsim.clients.klevel import Level, Problem
        >>> class Chain(Problem):
        ...     def levels(self):
        ...         top = Level("x", torch.zeros(1), lambda v, batch: (v.y - 1).square().sum(), rows=None)
        ...         return [top, Level("y", torch.zeros(1), lambda v, batch: (v.y - v.x).square().sum(), rows=None)]
    """

    nodes: Roster
    """The nodes' names, in the order of their numbers."""
    model: Model
    """The scenario's model. The run evaluates and saves the last level that starts from `model.module`."""
    seed: int
    """The scenario's seed."""
    dtype: torch.dtype
    """The floating-point type of the variables."""
    scope: Scope = "global"
    """`global` if a lower level minimises the nodes' mean loss, or `local` if each node has its own lower levels."""

    @abstractmethod
    def levels(self) -> Sequence[Level]:
        """List the levels, from the top down. It is called once.

        Returns:
            The levels.

        Raises:
            ValueError: To refuse the scenario.
        """

    def defaults(self) -> dict[str, Any]:
        """Return values, by dotted key, for settings that the scenario leaves out, such as `{"train.lr": 3}`."""
        return {}

    # At a node.

    def check(self, data: ClientData) -> None:
        """At a node: check its rows before its first step.

        Args:
            data: The node's data.

        Raises:
            ValueError: To stop the run because the rows are unsuitable.
        """
        return

    def sample(self, level: Level, data: ClientData, size: int | None, rng: np.random.Generator) -> Batch:
        """At a node: draw one batch for a level. By default, rows are drawn with replacement.

        Args:
            level: The level that needs the batch.
            data: The node's data.
            size: The batch size, or None for all of the level's rows.
            rng: The generator to draw with.

        Returns:
            The tensors that become the attributes of `batch`, by name.
        """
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
        """At a node: compute its metrics, in the rounds that are evaluated.

        Args:
            v: The node's variables.
            data: The node's data.

        Returns:
            Metrics by name. The server passes their means over the nodes to `figures`.
        """
        return {}

    def survey(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, float]:
        """At a node, every 20 rounds: compute numbers that are too costly for every round. They are not sent.

        Args:
            v: The node's variables.
            z: Each lower level's adjoint, by level name. A module's is a dict of its parameters, and a tensor's is a
                dict with the empty string as its key.
            data: The node's data.

        Returns:
            Numbers that the top level's batches then have as attributes, by name.
        """
        return {}

    def summarize(self, v: Any, z: Mapping[str, Weights], data: ClientData) -> dict[str, Any]:
        """At a node, after the last round: summarise its rows for `conclude`. It is called only in global scope.

        Args:
            v: The means of the nodes' variables.
            z: The means of their adjoints, as in `survey`.
            data: The node's data. Ask `data.floor` before returning a number about few rows.

        Returns:
            JSON for the server.
        """
        return {}

    # At the relay, where `v` holds the nodes' means: of every variable in global scope, and else of the first.

    def optimum(self) -> Tensor | None:
        """At the server: return the top variable's known solution for `self.scope`, to record `relative_error`."""
        return None

    def figures(self, v: Any, measured: dict[str, float]) -> dict[str, float]:
        """At the server: choose the metrics that an evaluated round records.

        Args:
            v: The means of the nodes' variables. In local scope it has only the top variable.
            measured: The means of what `measure` returned, and `objective`, the top level's loss on all its rows.

        Returns:
            Metrics by name. By default, `measured`.
        """
        return measured

    def conclude(self, summaries: Mapping[str, dict[str, Any]]) -> None:
        """At the server: keep what `describe` and `report` need from the nodes' summaries.

        Args:
            summaries: What `summarize` returned, by node. Some nodes may be missing.
        """
        return

    def describe(self, v: Any, node: str) -> dict[str, Cell]:
        """At the server: add columns to a node's row of clients.csv.

        Args:
            v: The means of the nodes' variables, as in `figures`.
            node: The node's name.

        Returns:
            The cells, by column name.
        """
        return {}

    def report(self, v: Any) -> Sequence[Exhibit]:
        """At the server: add the problem's own tables and charts to the report.

        Args:
            v: The means of the nodes' variables, as in `figures`.

        Returns:
            The exhibits to add.
        """
        return ()


@lru_cache(maxsize=8192)
def _share(seed: int, node: str, rows: int, start: float, stop: float) -> Indices:
    """A level's share of the rows. It is fixed and never empty, so a tiny node uses a row at several levels."""
    first = min(round(start * rows), rows - 1)
    return np.sort(stream(seed, "level rows", node).permutation(rows)[first : max(round(stop * rows), first + 1)])
