"""Checking a chunk's replies and adding them up. Every runtime does it here, so all round alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fedsim.exchange.factored import Stack, dense, weighted_sum
from fedsim.exchange.messages import Exchange, Part, Reply, fault_in
from fedsim.exchange.spilling import Spill
from fedsim.parts import WEIGHTS, Weights, as_part, change_dtype, copy_parts, part_bytes, tensors_of

Stacks = dict[str, dict[str, Stack]]
"""By part, then by tensor. The part `weights` holds changes."""


@dataclass
class Tally:
    examples: dict[str, int] = field(default_factory=dict)
    """Of the clients that count."""
    losses: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """The reason for each client that does not count."""
    sums: dict[str, Weights] = field(default_factory=dict)
    each: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By part, then by client, for the parts that are read that way."""
    bytes_up: int = 0
    bytes_down: int = 0
    """What was sent besides the exchange's instructions."""
    summed_loss: float | None = None
    """The mean loss, where a secure sum has hidden the clients' own."""
    spill: Spill | None = None
    """Where the tensors in `each` lie, if they have passed their budget."""

    def add(self, other: "Tally") -> None:
        """Take over another tally. A float sum depends on the order, so callers keep theirs fixed."""
        self.examples |= other.examples
        self.losses |= other.losses
        self.dropped |= other.dropped
        self.bytes_up += other.bytes_up
        self.bytes_down += other.bytes_down
        if other.summed_loss is not None:
            self.summed_loss = other.summed_loss
        for part, tensors in other.sums.items():
            if part in self.sums:
                for name, tensor in tensors.items():
                    self.sums[part][name] += tensor
            else:
                self.sums[part] = tensors
        for part, values in other.each.items():
            self.each.setdefault(part, {}).update(values)

    def mean_loss(self) -> float | None:
        examples = sum(self.examples[client] for client in self.losses)
        total = math.fsum(loss * self.examples[client] for client, loss in self.losses.items())
        return total / examples if examples else self.summed_loss


def tally_replies(replies: Mapping[str, Any], exchange: Exchange) -> Tally:
    """Tally one chunk from its clients' separate replies, in the order given."""
    faults = {client: fault for client, reply in replies.items() if (fault := fault_in(reply, exchange.expected))}
    sound: dict[str, Reply] = {client: reply for client, reply in replies.items() if client not in faults}
    if not sound:
        return Tally(dropped=faults)
    stacks = {
        name: _stack_part(name, like, sound, exchange)
        for name, declared in exchange.expected.items()
        if not declared.opaque and (like := tensors_of(declared.like))
    }
    tally = tally_stacks(
        {client: int(reply.examples) for client, reply in sound.items()},
        {client: float(reply.loss) for client, reply in sound.items() if reply.loss is not None},
        stacks,
        exchange.expected,
    )
    for name in exchange.expected.keys() - stacks.keys():
        tally.each[name] = copy_parts({client: sound[client].parts[name] for client in tally.examples})
        tally.bytes_up += sum(part_bytes(name, value) for value in tally.each[name].values())
    tally.dropped |= faults
    return tally


def _stack_part(part: str, like: Weights, replies: dict[str, Reply], exchange: Exchange) -> dict[str, Stack]:
    stacks = {
        name: torch.empty(len(replies), *tensor.shape, dtype=change_dtype(tensor.dtype))
        for name, tensor in like.items()
    }
    for place, (client, reply) in enumerate(replies.items()):
        received = exchange.received_by(client) if part == WEIGHTS else {}
        for name, tensor in (tensors_of(reply.parts[part]) or {}).items():
            stacks[name][place] = tensor.detach()
            if name in received:
                stacks[name][place] -= received[name].to(stacks[name].dtype)
    return dict(stacks)


def tally_stacks(
    examples: dict[str, int], losses: dict[str, float], stacks: Stacks, expected: dict[str, Part]
) -> Tally:
    """Tally one chunk whose tensors are stacked in the order of `examples`. Clients that are not finite drop out."""
    tally = _add_up(examples, losses, stacks, expected)
    # One bad value spoils its sum, so the clients need looking at only when a sum is spoilt.
    checks = [*losses.values(), *(float(total.sum()) for sums in tally.sums.values() for total in sums.values())]
    if all(map(math.isfinite, checks)):
        return tally
    dropped = _not_finite(list(examples), losses, stacks)
    kept = torch.tensor([client not in dropped for client in examples])
    if not kept.any():
        return Tally(dropped=dropped)
    tally = _add_up(
        {client: count for client, count in examples.items() if client not in dropped},
        {client: loss for client, loss in losses.items() if client not in dropped},
        {part: {name: dense(stack)[kept] for name, stack in tensors.items()} for part, tensors in stacks.items()},
        expected,
    )
    tally.dropped = dropped
    return tally


def retally(tally: Tally, changes: dict[str, Weights], expected: dict[str, Part]) -> Tally:
    """A chunk whose parts were all read as `each`, with other updates. Only the clients in `changes` count."""
    again = Tally()
    if changes:
        by_client = tally.each | {WEIGHTS: changes}
        stacks: Stacks = {}
        for part, declared in expected.items():
            if like := tensors_of(declared.like):
                values = [tensors_of(by_client[part][client]) or {} for client in changes]
                stacks[part] = {name: torch.stack([tensors[name] for tensors in values]) for name in like}
        losses = {client: loss for client, loss in tally.losses.items() if client in changes}
        again = tally_stacks({client: tally.examples[client] for client in changes}, losses, stacks, expected)
        for part in expected.keys() - stacks.keys():
            again.each[part] = {client: by_client[part][client] for client in again.examples}
    again.dropped |= tally.dropped
    again.bytes_up, again.bytes_down = tally.bytes_up, tally.bytes_down
    return again


def _add_up(examples: dict[str, int], losses: dict[str, float], stacks: Stacks, expected: dict[str, Part]) -> Tally:
    tally = Tally(examples, losses)
    counts = torch.tensor(list(examples.values()), dtype=torch.float64)
    for part, tensors in stacks.items():
        declared = expected[part]
        scale = counts if declared.weighted else torch.ones_like(counts)
        tally.sums[part] = {name: weighted_sum(stack, scale).cpu() for name, stack in tensors.items()}
        tally.bytes_up += len(examples) * part_bytes(part, declared.like)
        if declared.read == "each":
            whole = {name: dense(stack).cpu() for name, stack in tensors.items()}
            tally.each[part] = {
                client: as_part({name: stack[place] for name, stack in whole.items()})
                for place, client in enumerate(examples)
            }
    return tally


def _not_finite(clients: list[str], losses: dict[str, float], stacks: Stacks) -> dict[str, str]:
    faults = {}
    for client, loss in losses.items():
        if not math.isfinite(loss):
            faults[client] = f"its loss is {loss}, not a finite number"
    for part, tensors in stacks.items():
        for name, stack in tensors.items():
            for client, values in zip(clients, dense(stack), strict=True):
                if client not in faults and not values.isfinite().all():
                    faults[client] = f"its tensor {name or part!r} holds NaN or infinity"
    return faults
