"""Many clients' tensors as sums of multiples of other tensors, which are added up without being formed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedsim.core.low_rank import Factored, Stack, dense, scaled, weighted_sum

_WORTH_A_CALL = 32 * 1024
"""For tensors of fewer bytes, one torch call for the whole stack is faster than one for each client."""


class Basis:
    """A tensor for each client, which several combinations may share. It is never written into."""

    def __init__(self, values: Stack | list[Tensor]) -> None:
        """In a list, the tensors stay where they are, such as in the clients' stored states."""
        self.values = values
        self.is_shared = isinstance(values, list) and all(tensor is values[0] for tensor in values)

    @cached_property
    def stack(self) -> Tensor:
        values = self.values
        if not isinstance(values, list):
            return dense(values)
        return values[0].expand(len(values), *values[0].shape) if self.is_shared else torch.stack(values)

    def of(self, client: int) -> Tensor:
        return self.values[client] if isinstance(self.values, list) else self.stack[client]

    def multiples(self, factors: Tensor) -> list[Tensor]:
        """A new tensor for each client."""
        if isinstance(self.values, Factored):
            return self.values.each(factors)
        return [(self.of(client) * factor).contiguous() for client, factor in enumerate(factors.tolist())]

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """A new tensor. With equal weights, the clients' tensors are read once for all the combinations."""
        return self._sum * scale[0].item() if (scale == scale[0]).all() else self._weighted_sum(scale)

    @cached_property
    def _sum(self) -> Tensor:
        return self._weighted_sum(torch.ones(len(self.values), dtype=torch.float64))

    def _weighted_sum(self, scale: Tensor) -> Tensor:
        if not isinstance(values := self.values, list):
            return weighted_sum(values, scale)
        if self.is_shared:
            return values[0] * scale.sum().item()
        if values[0].nbytes < _WORTH_A_CALL:
            return weighted_sum(self.stack, scale)
        total = values[0].new_zeros(values[0].shape)
        for tensor, factor in zip(values, scale.tolist(), strict=True):
            total.add_(tensor, alpha=factor)
        return total


@dataclass(frozen=True)
class Combination:
    """Client c's tensor is the sum over the terms of `factors[c]` times the basis's tensor for c."""

    like: Tensor
    """One tensor of that shape and dtype."""
    clients: int
    terms: Sequence[tuple[Tensor, Basis]]
    """The factors are in float64."""

    def __len__(self) -> int:
        return self.clients

    def weighted_sum(self, scale: Tensor) -> Tensor:
        total = self.like.new_zeros(self.like.shape)
        for factors, basis in self.terms:
            total.add_(basis.weighted_sum(scale * factors))
        return total

    def dense(self) -> Tensor:
        if not self.terms:
            return self.like.new_zeros(self.clients, *self.like.shape)
        (factors, basis), *others = self.terms
        total = dense(scaled(basis.stack, factors)).contiguous()
        for factors, basis in others:
            total.addcmul_(basis.stack, factors.to(total).view(-1, *[1] * self.like.ndim))
        return total

    def each(self) -> list[Tensor]:
        """The clients' tensors, each in memory of its own, so that keeping one does not keep the others."""
        if self.like.nbytes < _WORTH_A_CALL or not self.terms:
            return [row.clone() for row in self.dense()]
        (factors, basis), *others = self.terms
        totals, rest = basis.multiples(factors), replace(self, terms=others)
        for client, total in enumerate(totals if others else ()):
            for factor, tensor in rest.tensors_of(client):
                total.add_(tensor, alpha=factor)
        return totals

    def tensors_of(self, client: int) -> Iterator[tuple[float, Tensor]]:
        """One client's terms."""
        return ((factor, basis.of(client)) for factors, basis in self.terms if (factor := factors[client].item()))

    def split(self) -> tuple[Tensor, "Combination"]:
        """The sum of the terms that are the same for all the clients, and the other terms."""
        common, own = self.like.new_zeros(self.like.shape), []
        for factors, basis in self.terms:
            if basis.is_shared and (factors == factors[0]).all():
                common.add_(basis.of(0), alpha=factors[0].item())
            else:
                own.append((factors, basis))
        return common, replace(self, terms=own)
