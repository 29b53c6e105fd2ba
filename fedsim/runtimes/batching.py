"""One chunk's round on the batched path, from instructions to a tally."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedsim.base.client import Client
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Exchange, Failure, Reply, fault_in
from fedsim.exchange.tally import Tally, tally_replies, tally_stacks
from fedsim.parts import WEIGHTS, Parts, as_part, copy_parts, own, tensors_of
from fedsim.runtimes.conduct import RESERVED, conduct_of
from fedsim.runtimes.sites import TRAINING_HOOKS, snapshot_state
from fedsim.store.codec import Snapshot
from fedsim.training.batched import Cohort, Member
from fedsim.training.mapped import CannotBatch, form
from fedsim.training.plain import Trained
from fedsim.training.sampling import count_rows
from fedsim.training.shared_pass import train_sharing


def train_chunk(
    client: Client, exchange: Exchange, views: Sequence[ClientData], stored: Mapping[str, Snapshot]
) -> tuple[Tally, dict[str, Snapshot]]:
    """The chunk's tally and new states. It raises if any client does, and has then changed nothing."""
    conduct = conduct_of(client)
    is_custom = conduct is not None or client.overrides(*TRAINING_HOOKS)
    loan, kept = _Loan(), {}
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    forms: dict[int, Hashable] = {}
    for data in views:
        instruction = exchange.instructions[data.client]
        instruction, state = (loan.of(instruction), stored[data.client].restore()) if is_custom else (instruction, {})
        if conduct:
            instruction.pop(RESERVED, None)
            kept[data.client] = state.pop(RESERVED, None)
        start = client.begin(instruction, state)
        if id(start) not in forms:
            forms[id(start)] = form(start)
        context = form((instruction, state)) if is_custom else None
        groups[forms[id(start)], context].append(Member(data, instruction, state, start))
    tally = Tally()
    for members in groups.values():
        tally.add(_tally_group(client, members, exchange, kept))
    if not loan.is_intact():
        raise CannotBatch("the client writes into the tensors of its instruction")
    states = {}
    for member in itertools.chain(*groups.values()) if is_custom else ():
        states[member.data.client] = snapshot_state(member.state)
        member.state.clear()  # so that the chunk's states are not all held twice
    return tally, states


def _tally_group(client: Client, members: list[Member], exchange: Exchange, kept: Mapping[str, Any]) -> Tally:
    if client.model.packaged:
        return _tally_replies(client, members, train_sharing(client, members), exchange, kept)
    cohort, usual_reply = Cohort(client, members), Reply({WEIGHTS: members[0].start}, examples=1)
    if conduct_of(client) or client.overrides("begin", "reply") or fault_in(usual_reply, exchange.expected):
        return _tally_replies(client, cohort.members, cohort.outcomes(), exchange, kept)
    names = [member.data.client for member in cohort.members]
    examples, losses = dict(zip(names, cohort.examples, strict=True)), dict(zip(names, cohort.losses, strict=True))
    return tally_stacks(examples, losses, {WEIGHTS: cohort.changes()}, exchange.expected)


def _tally_replies(
    client: Client, members: Sequence[Member], outcomes: Iterable[Trained], exchange: Exchange, kept: Mapping[str, Any]
) -> Tally:
    replies: dict[str, Reply | Failure] = {}
    for member, trained in zip(members, outcomes, strict=True):
        name, parts = member.data.client, client.reply(trained, member.instruction, member.state)
        replies[name] = reply = Reply(parts, count_rows(member.data), trained.loss)
        if conduct := conduct_of(client):
            replies[name] = conduct.seal(reply, exchange.instructions[name], member.state, kept[name], member.data)
    return tally_replies(replies, exchange)


class _Loan:
    """Copies of instructions for the user's code. A tensor that clients share is copied once and stays shared."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, instruction: Parts) -> Parts:
        return {name: self._part(name, part) for name, part in instruction.items()}

    def is_intact(self) -> bool:
        return all(torch.equal(original, lent) for original, lent in self._copies.values())

    def _part(self, name: str, part: Any) -> Any:
        tensors = tensors_of(part)
        if tensors is None:
            return copy_parts({name: part})[name]
        for tensor in tensors.values():
            if id(tensor) not in self._copies:
                self._copies[id(tensor)] = tensor, own(tensor)
        return as_part({key: self._copies[id(tensor)][1] for key, tensor in tensors.items()})
