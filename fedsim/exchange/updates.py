"""The replies of one round, as a strategy reads them."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fedsim.errors import RunError, suggest
from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, Weights, as_part, map_tensors, tensors_of


class Updates:
    """The replies that count. A client's update is its trained weights minus those that it received."""

    def __init__(self, exchange: Exchange, tally: Tally) -> None:
        self.round = exchange.round
        self.clients = [client for client in exchange.instructions if client in tally.examples]
        self.examples = [tally.examples[client] for client in self.clients]
        self.losses = [tally.losses.get(client) for client in self.clients]
        self._expected = exchange.expected
        self._tally = tally

    def __len__(self) -> int:
        return len(self.clients)

    def mean(self) -> Weights:
        """The mean update, weighted by examples unless the strategy declared otherwise."""
        mean: Weights = self.part(WEIGHTS).mean()
        return mean

    def stacked(self) -> Weights:
        """Each tensor's updates along a leading axis, in the order of `clients`."""
        stacked: Weights = self.part(WEIGHTS).stacked()
        return stacked

    def part(self, name: str) -> "ReceivedPart":
        if name not in self._expected:
            raise LookupError(f"`expects` declares no part {name!r}. {suggest(name, self._expected)}")
        return ReceivedPart(name, self._expected[name], self._count(name), self._tally, self._order())

    def _count(self, name: str) -> float:
        return sum(self.examples) if self._expected[name].weighted else len(self.clients)

    def _order(self) -> list[str]:
        return self.clients


class Substitute(Updates):
    """What a wrapper hands its base: the same round, with another mean update and no single client's."""

    def __init__(self, updates: Updates, mean: Weights, count: float | None = None) -> None:
        """`count` replaces the examples or the clients that `sum` stands for."""
        vars(self).update(vars(updates))
        self._total = updates._count(WEIGHTS) if count is None else count
        self._expected = {WEIGHTS: replace(updates._expected[WEIGHTS], read="sum")}
        self._tally = Tally(sums={WEIGHTS: {name: step * self._total for name, step in mean.items()}})

    def _count(self, name: str) -> float:
        return self._total

    def _order(self) -> list[str]:
        return []


class Anonymous(Substitute):
    """A private mean. Whatever else the replies would tell is gone, so that no strategy can put it in the model."""

    def __init__(self, updates: Updates, mean: Weights, count: float) -> None:
        super().__init__(updates, mean, count)
        for name in vars(self).keys() - {"round", "_total", "_expected", "_tally"}:
            delattr(self, name)
        self._hidden = {name for name in vars(updates) if not name.startswith("_")}

    def __getattr__(self, name: str) -> NoReturn:
        if name not in vars(self).get("_hidden", ()):
            raise AttributeError(name)
        raise RunError(
            f"the strategy reads updates.{name}, which carry no noise, so client-level privacy hides them. "
            "Use only updates.mean(), or remove privacy.level."
        )


class ReceivedPart:
    """One part over all the clients. A result is a tensor or a dict of tensors, as the part was declared."""

    def __init__(self, name: str, declared: Part, count: float, tally: Tally, clients: list[str]) -> None:
        self._name = name
        self._declared = declared
        self._count = count
        self._clients = clients
        self._tally = tally

    def sum(self) -> Any:
        """The sum over clients, each multiplied by its examples if the part is `weighted`."""
        return as_part(map_tensors(Tensor.clone, self._sums()))

    def mean(self) -> Any:
        return as_part(map_tensors(lambda total: total / self._count, self._sums()))

    def each(self) -> dict[str, Any]:
        """Each client's own value."""
        if self._declared.read != "each":
            raise ValueError(f"part {self._name!r} is read as a sum; declare it as 'each' to see single clients")
        return {client: self._tally.each[self._name][client] for client in self._clients}

    def stacked(self) -> Any:
        names = self._sums().keys()
        values = [tensors_of(value) or {} for value in self.each().values()]
        return as_part({name: torch.stack([tensors[name] for tensors in values]) for name in names})

    def _sums(self) -> Weights:
        if self._declared.like is None:
            raise TypeError(f"part {self._name!r} is JSON; read it with each()")
        return self._tally.sums[self._name]
