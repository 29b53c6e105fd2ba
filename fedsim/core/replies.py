"""Replies: the form that they must have, their checks, and their sums. Every runtime adds them up here."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from fedsim.common.errors import brief
from fedsim.common.parts import (
    WEIGHTS,
    Parts,
    Weights,
    as_part,
    change_dtype,
    copy_parts,
    json_text,
    map_tensors,
    part_bytes,
    tensors_of,
)
from fedsim.core.low_rank import Stack, dense, weighted_sum
from fedsim.core.spill import Spill

Reading = Literal["sum", "each"]
"""How a strategy reads a part: as the `sum` over the clients, or as `each` client's own value."""

WITHHELD = "it has too few rows to send that"
"""The reason for a reply that a real site's disclosure floor kept back."""
MAX_JSON_DEPTH = 64
"""Copying or storing a much deeper part would pass Python's limit on recursion."""
_LARGEST_LOSS = 1e280
"""Times any count of examples, and added up over any cohort, it is still a float."""
_GROUP_BYTES = 8 * 1024**2
"""The replies that are added up at once. It is not read from the machine, because it decides the order of sums."""


@dataclass(frozen=True)
class Part:
    """Declares one part of the replies, in a strategy's `expects`.

    Attributes:
        like: A tensor or dict of tensors with the part's names and shapes. None declares JSON.
        read: With `sum`, replies are added up as they arrive, so memory stays flat and secure aggregation works. With
            `each`, the strategy sees every client's own value.
        weighted: Whether a client counts in the sum by its number of examples, or once.
        opaque: Whether the tensors are an encoding, which is kept as it was sent and never added up.

    Examples:
        >>> import fedsim, torch
        >>> expects = {"counts": fedsim.Part(torch.zeros(10), "sum", weighted=False), "note": fedsim.Part()}
    """

    like: Tensor | Weights | None = None
    read: Reading = "each"
    weighted: bool = True
    opaque: bool = False

    def __post_init__(self) -> None:
        if self.read not in ("sum", "each"):
            raise ValueError(f"a part is read as 'sum' or 'each', not {self.read!r}")
        if self.like is not None and tensors_of(self.like) is None:
            raise TypeError("`like` must be a tensor, a dict of tensors, or None for JSON")
        if (self.like is None or self.opaque) and self.read == "sum":
            raise ValueError(f"{'an opaque' if self.opaque else 'a JSON'} part cannot be read as a sum")


@dataclass
class Reply:
    """What a client's `work` returns.

    Attributes:
        parts: The parts to send, by name. The part `weights` holds the trained weights.
        examples: The number of training rows, by which the reply is weighted.
        loss: The mean training loss, if there is one.
    """

    parts: Parts
    examples: int
    loss: float | None = None


@dataclass(frozen=True)
class Failure:
    """Stands in for the reply of a client that gave none."""

    reason: str


def error_in_form(reply: object) -> str | None:
    """Why something is no reply, whatever the strategy expects."""
    if isinstance(reply, Failure):
        return reply.reason
    if not isinstance(reply, Reply) or not isinstance(reply.parts, dict):
        return f"it returned a {type(reply).__name__}, not a fedsim.Reply with a dict of parts"
    if not isinstance(reply.examples, Real) or not 1 <= reply.examples < 2**53 or reply.examples % 1:
        return f"its count of examples is {brief(reply.examples)}, not a whole number above 0"
    if reply.loss is not None and not (isinstance(reply.loss, Real) and abs(reply.loss) < math.inf):
        return f"its loss is {brief(reply.loss)}, not a finite number"
    if isinstance(reply.loss, int | float) and abs(reply.loss) > _LARGEST_LOSS:
        return f"its loss is {brief(reply.loss)}, which is too large to add up"
    return None


def error_in(reply: Any, expected: dict[str, Part]) -> str | None:
    """Why a reply cannot count, short of looking at the values in its tensors."""
    if error := error_in_form(reply):
        return error
    if reply.parts.keys() != expected.keys():
        sent = brief(list(reply.parts))
        return f"it sent the parts {sent}, but the strategy expects {list(expected)}. Its `expects` must list each part"
    errors = (_error_in_part(name, reply.parts[name], declared) for name, declared in expected.items())
    return next(filter(None, errors), None)


def _error_in_json(name: str, part: object) -> str | None:
    too_deep = f"its part {name!r} is nested more than {MAX_JSON_DEPTH} deep, which is the limit"
    try:
        text = json_text(name, part)
    except TypeError:
        return f"its part {name!r} is not finite JSON, as the strategy expects"
    except RecursionError:
        return too_deep
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:  # most parts, however long, need no walk
        return None
    level: list[Any] = [part]
    for _ in range(MAX_JSON_DEPTH):
        items = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
        level = [item for item in items if isinstance(item, (dict, list, tuple))]
    return too_deep if level else None


def _error_in_part(name: str, part: object, declared: Part) -> str | None:
    wanted, found = tensors_of(declared.like), tensors_of(part)
    if wanted is None:
        return _error_in_json(name, part)
    if found is None:
        return f"its part {name!r} is a {type(part).__name__}, but the strategy expects tensors"
    if found.keys() != wanted.keys():
        return f"its part {name!r} and the strategy's differ in {brief(sorted(map(str, found.keys() ^ wanted.keys())))}"
    for key, tensor in found.items():
        if tensor.shape != wanted[key].shape:
            return f"its tensor {key or name!r} has shape {tuple(tensor.shape)}, not {tuple(wanted[key].shape)}"
        is_other_type = tensor.is_floating_point() > wanted[key].is_floating_point() or (
            declared.opaque and tensor.dtype != wanted[key].dtype
        )
        if tensor.is_complex() or tensor.is_sparse or is_other_type:
            return f"its tensor {key or name!r} is not a dense one of {wanted[key].dtype}"
    return None


Received = Callable[[str], Weights]
"""Gives the weights that a client's update is measured from."""
Stacks = dict[str, dict[str, Stack]]
"""By part, then by tensor. The part `weights` holds changes."""


@dataclass
class PartialAggregate:
    """The replies of some or all of a cohort, checked and added up. A transform's `around` passes these on.

    Attributes:
        examples: The number of examples of each client whose reply was accepted.
        losses: The training loss of each client that sent one.
        dropped: The reason for each client whose reply was rejected.
        sums: By part, the sum over the accepted replies.
        each: By part and then by client, the values of the parts that are read as `each`.
        bytes_up: The size of the accepted replies.
        bytes_down: The size of anything that was sent besides the request's instructions.
        summed_loss: The mean loss, where secure aggregation has hidden the clients' own.
        spill: The file that holds the tensors of `each`, if they exceed their memory budget.
    """

    examples: dict[str, int] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    sums: dict[str, Weights] = field(default_factory=dict)
    each: dict[str, dict[str, Any]] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    summed_loss: float | None = None
    spill: Spill | None = None

    def add(self, other: "PartialAggregate") -> None:
        """Add another chunk's replies to these. A float sum depends on the order, so keep the order fixed."""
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
                    self.sums[part][name] += tensor.to(self.sums[part][name].device)
            else:
                self.sums[part] = tensors
        for part, values in other.each.items():
            self.each.setdefault(part, {}).update(values)

    def on_cpu(self) -> "PartialAggregate":
        """These replies with their sums on the CPU. A worker leaves them on the device where it has trained."""
        return replace(self, sums={part: map_tensors(Tensor.cpu, tensors) for part, tensors in self.sums.items()})

    def mean_loss(self) -> float | None:
        """The mean training loss, weighted by examples, or None if no client sent one."""
        examples = sum(self.examples[client] for client in self.losses)
        total = math.fsum(loss * self.examples[client] for client, loss in self.losses.items())
        return total / examples if examples else self.summed_loss


def aggregate_in_turn(
    replies: Iterable[tuple[str, Any]], expected: dict[str, Part], received_by: Received
) -> PartialAggregate:
    """Add up a chunk's replies a few at a time, so that those which are made on demand are never all in memory."""
    reply_bytes = sum(part_bytes(name, part.like) for name, part in expected.items() if part.like is not None)
    total, waiting, size = PartialAggregate(), iter(replies), max(_GROUP_BYTES // max(reply_bytes, 1), 1)
    while group := dict(islice(waiting, size)):
        total.add(aggregate_replies(group, expected, received_by))
        group.clear()
    return total


def aggregate_replies(replies: Mapping[str, Any], expected: dict[str, Part], received_by: Received) -> PartialAggregate:
    """Add up some clients' separate replies at once, in the order given."""
    errors = {client: error for client, reply in replies.items() if (error := error_in(reply, expected))}
    sound: dict[str, Reply] = {client: reply for client, reply in replies.items() if client not in errors}
    if not sound:
        return PartialAggregate(dropped=errors)
    stacks = {
        name: _stack_part(name, like, sound, received_by)
        for name, declared in expected.items()
        if not declared.opaque and (like := tensors_of(declared.like))
    }
    total = aggregate_stacks(
        {client: int(reply.examples) for client, reply in sound.items()},
        {client: float(reply.loss) for client, reply in sound.items() if reply.loss is not None},
        stacks,
        expected,
    )
    for name in expected.keys() - stacks.keys():
        total.each[name] = copy_parts({client: sound[client].parts[name] for client in total.examples})
        total.bytes_up += sum(part_bytes(name, value) for value in total.each[name].values())
    total.dropped |= errors
    return total


def _stack_part(part: str, like: Weights, replies: dict[str, Reply], received_by: Received) -> dict[str, Stack]:
    first = tensors_of(next(iter(replies.values())).parts[part]) or {}
    stacks = {
        name: torch.empty(len(replies), *tensor.shape, dtype=change_dtype(tensor.dtype), device=first[name].device)
        for name, tensor in like.items()
    }
    latest: Weights = {}
    received: Weights = {}
    for index, (client, reply) in enumerate(replies.items()):
        if part == WEIGHTS:
            earlier, latest = latest, received_by(client)
        for name, tensor in (tensors_of(reply.parts[part]) or {}).items():
            row = stacks[name][index]
            if name not in latest:
                row.copy_(tensor.detach())
                continue
            if latest[name] is not earlier.get(name):  # what the clients share goes to their device once
                received[name] = latest[name].detach().to(row)
            torch.sub(tensor.detach().to(row), received[name], out=row)
    return dict(stacks)


def aggregate_stacks(
    examples: dict[str, int], losses: dict[str, float], stacks: Stacks, expected: dict[str, Part]
) -> PartialAggregate:
    """Add up one chunk whose tensors are stacked in the order of `examples`. Clients that are not finite drop out."""
    total = _add_up(examples, losses, stacks, expected)
    # One bad value spoils its sum, so the clients need looking at only when a sum is spoilt.
    checks = [*losses.values(), *(float(tensor.sum()) for sums in total.sums.values() for tensor in sums.values())]
    if all(map(math.isfinite, checks)):
        return total
    dropped = _not_finite(list(examples), losses, stacks)
    kept = torch.tensor([client not in dropped for client in examples])
    if not kept.any():
        return PartialAggregate(dropped=dropped)
    total = _add_up(
        {client: count for client, count in examples.items() if client not in dropped},
        {client: loss for client, loss in losses.items() if client not in dropped},
        {part: {name: dense(stack)[kept] for name, stack in tensors.items()} for part, tensors in stacks.items()},
        expected,
    )
    total.dropped = dropped
    return total


def with_updates(total: PartialAggregate, changes: dict[str, Weights], expected: dict[str, Part]) -> PartialAggregate:
    """A chunk whose parts were all read as `each`, with other updates. Only the clients in `changes` count."""
    again = PartialAggregate()
    if changes:
        by_client = total.each | {WEIGHTS: changes}
        stacks: Stacks = {}
        for part, declared in expected.items():
            if like := tensors_of(declared.like):
                values = [tensors_of(by_client[part][client]) or {} for client in changes]
                stacks[part] = {name: torch.stack([tensors[name] for tensors in values]) for name in like}
        losses = {client: loss for client, loss in total.losses.items() if client in changes}
        again = aggregate_stacks({client: total.examples[client] for client in changes}, losses, stacks, expected)
        for part in expected.keys() - stacks.keys():
            again.each[part] = {client: by_client[part][client] for client in again.examples}
    again.dropped |= total.dropped
    again.bytes_up, again.bytes_down = total.bytes_up, total.bytes_down
    return again


def _add_up(
    examples: dict[str, int], losses: dict[str, float], stacks: Stacks, expected: dict[str, Part]
) -> PartialAggregate:
    total = PartialAggregate(examples, losses)
    counts = torch.tensor(list(examples.values()), dtype=torch.float64)
    for part, tensors in stacks.items():
        declared = expected[part]
        scale = counts if declared.weighted else torch.ones_like(counts)
        total.sums[part] = {name: weighted_sum(stack, scale) for name, stack in tensors.items()}
        total.bytes_up += len(examples) * part_bytes(part, declared.like)
        if declared.read == "each":
            whole = {name: dense(stack).cpu() for name, stack in tensors.items()}
            total.each[part] = {
                client: as_part({name: stack[index] for name, stack in whole.items()})
                for index, client in enumerate(examples)
            }
    return total


def _not_finite(clients: list[str], losses: dict[str, float], stacks: Stacks) -> dict[str, str]:
    errors = {}
    for client, loss in losses.items():
        if not math.isfinite(loss):
            errors[client] = f"its loss is {loss}, not a finite number"
    for part, tensors in stacks.items():
        for name, stack in tensors.items():
            for client, values in zip(clients, dense(stack), strict=True):
                if client not in errors and not values.isfinite().all():
                    errors[client] = f"its tensor {name or part!r} holds NaN or infinity"
    return errors
