"""The replies of one round, as a strategy reads them."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fedsim.errors import RunError, suggest
from fedsim.exchange.messages import WITHHELD, Exchange, Part
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, Weights, as_part, map_tensors, tensors_of


class Updates:
    """The replies that count. A client's update is its trained weights minus those that it received."""

    def __init__(self, exchange: Exchange, tally: Tally) -> None:
        self.round = exchange.round
        self.clients = self._clients = [client for client in exchange.instructions if client in tally.examples]
        self.examples = [tally.examples[client] for client in self.clients]
        self.losses = [tally.losses.get(client) for client in self.clients]
        self.too_small = [client for client, reason in tally.dropped.items() if reason == WITHHELD]
        """The real sites that withheld their reply."""
        self._expected = exchange.expected
        self._tally = tally
        self._count: float | None = None
        self._withheld: dict[str, str] = {}

    def __len__(self) -> int:
        """Where privacy hides who replied, the number of clients that the mean stands for."""
        return int(self._count) if self._count and "clients" in self._withheld else len(self.clients)

    def mean(self) -> Weights:
        """The mean update, weighted by examples unless the strategy declared otherwise."""
        mean: Weights = self.part(WEIGHTS).mean()
        return mean

    def stacked(self) -> Weights:
        """Each tensor's updates along a leading axis, in the order of `clients`. Large ones are mapped from disk."""
        stacked: Weights = self.part(WEIGHTS).stacked()
        return stacked

    def part(self, name: str) -> "ReceivedPart":
        if name not in self._expected:
            raise LookupError(f"`expects` declares no part {name!r}. {suggest(name, self._expected)}")
        return ReceivedPart(name, self._expected[name], self._count_in(name), self._tally, self._clients)

    def with_mean(self, mean: Weights, count: float | None = None) -> Self:
        """For a wrapper to hand its base: another mean update, and no other part and no single client's update.

        `count` replaces the examples or the clients that the sum stands for.
        """
        other, count = copy.copy(self), self._count_in(WEIGHTS) if count is None else count
        other._count, other._expected = count, {WEIGHTS: replace(self._expected[WEIGHTS], read="sum")}
        other._tally = Tally(sums={WEIGHTS: {name: step * count for name, step in mean.items()}})
        return other

    def withholding(self, key: str, *names: str) -> Self:
        """A view in which to read these attributes ends the run, because the scenario's `key` hides them."""
        other = copy.copy(self)
        other._withheld = self._withheld | dict.fromkeys(names, key)
        for name in names:
            vars(other).pop(name, None)
        return other

    def _count_in(self, part: str) -> float:
        if self._count is not None:
            return self._count
        return sum(self._tally.examples.values()) if self._expected[part].weighted else len(self._clients)

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name):
            if key := vars(self).get("_withheld", {}).get(name):
                raise RunError(
                    f"the strategy reads updates.{name}, which {key} hides. Choose another, or remove {key}."
                )
            return object.__getattribute__(self, name)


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
        if spill := self._tally.spill:
            return as_part({name: spill.stack(self._name, name, self._clients) for name in names})
        return as_part({name: torch.stack([tensors[name] for tensors in values]) for name in names})

    def _sums(self) -> Weights:
        if self._declared.like is None:
            raise TypeError(f"part {self._name!r} is JSON; read it with each()")
        return self._tally.sums[self._name]
