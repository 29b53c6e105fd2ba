"""A chunk's round where `begin`, `penalty` and `reply` only add and scale tensors, as with control variates.

A trace gives each reply and each new state as a sum of multiples of the instruction, the stored state and the trained
change. The replies are then added up without being formed, and a state is written once. Running the hooks for each
client would pass over its weights some thirty times.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.parts import Parts, Weights, form, json_text, tensors_of
from fedsim.core.client import Client, TrainJob
from fedsim.core.combinations import Basis, Combination
from fedsim.core.introspection import own_hooks
from fedsim.core.low_rank import Stack
from fedsim.core.replies import Part, PartialAggregate, Stacks
from fedsim.core.round import Op, Request
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import ClientData
from fedsim.runtimes.tracing import Trace, blank_like, can_be_summed, given_tensors, trace
from fedsim.store.checkpoint import EMPTY
from fedsim.store.codec import Snapshot
from fedsim.training.linear_cohort import LinearCohort
from fedsim.training.minibatches import count_steps
from fedsim.training.symbols import Factors, OtherKind, added, refuse

_MOST_TRACES = 1024


@dataclass(frozen=True)
class _Member:
    job: TrainJob
    trace: Trace
    given: list[Tensor]
    """The instruction's tensors, and then the stored state's."""


def may_be_traced(client: Client, spec: MethodSpec) -> bool:
    """Whether the hooks are worth trying on symbols. An accelerator has the bandwidth to run them as they are."""
    model = client.model
    is_plain = model.accelerator.is_cpu and not model.accelerator.autocast and not spec.transform_hooks
    has_usual_steps = own_hooks(client, Client).isdisjoint({"loss", "predict", "adjust_gradients"})
    is_linear = bool(model.operations) and client.train.optimizer == "sgd"
    return spec.has_pure_hooks and "reply" in spec.client_hooks and is_plain and has_usual_steps and is_linear


class LinearRounds:
    """Trains chunks from traces, which it keeps for later rounds."""

    def __init__(self, client: Client, spec: MethodSpec) -> None:
        self._client, self._spec = client, spec
        self._traces: dict[Hashable, Trace] = {}

    def train(
        self, request: Request, views: list[ClientData], stored: Mapping[str, Snapshot]
    ) -> tuple[PartialAggregate, dict[str, Snapshot]] | None:
        """Give the chunk's replies and new states, or None, before any training, if it must take the usual path."""
        if request.op is not Op.TRAIN:
            return None
        try:
            members = self._members(request, views, stored)
        except (OtherKind, *CODE_FAILURES):  # an error shows again when the hooks run on values
            return None

        def slopes(name: str, jobs: Sequence[TrainJob]) -> Combination:
            ordered = [members[job.data.client] for job in jobs]
            return _Bases(ordered).combine([one.trace.slopes[name] for one in ordered], jobs[0].start[name])

        jobs, pulls = [one.job for one in members.values()], members[views[0].client].trace.pulls
        cohort = LinearCohort(self._client, self._spec, jobs, pulls, slopes)
        names = [job.data.client for job in cohort.jobs]
        outcome = _Outcome(cohort, [members[name] for name in names])
        replies = cohort.aggregate(outcome.replies(request.expected), request.expected)
        return replies, dict(zip(names, outcome.states(), strict=True))

    def _members(self, request: Request, views: list[ClientData], stored: Mapping[str, Snapshot]) -> dict[str, _Member]:
        """Clients share a trace if their hooks could tell them apart only by the values in their tensors."""
        client, members = self._client, {}
        declared = [(name, form(part.like), part.opaque) for name, part in request.expected.items()]
        of_round = repr((declared, client.train.lr_in(views[0].round)))
        read: dict[Hashable, tuple[list[Tensor], str]] = {}
        if len(self._traces) > _MOST_TRACES:
            self._traces.clear()
        for data in views:
            instruction, state = request.instructions[data.client], stored[data.client]
            if (parts := tuple((name, id(part)) for name, part in instruction.items())) not in read:
                read[parts] = [tensor.detach() for tensor in given_tensors(instruction)], _without_values(instruction)
            limit = data.step_limit or client.local_steps(instruction, data)
            steps = limit or count_steps(data.train_rows, client.train)
            tensors, told = read[parts]
            kind = of_round, told, repr(state.outline), form(state.tensors), steps
            if kind not in self._traces:
                self._traces[kind] = trace(client, request.expected, instruction, state, steps, data)
            found, given = self._traces[kind], tensors + state.tensors
            start = {name: given[index] for name, index in found.start.items()}
            members[data.client] = _Member(TrainJob(data, {}, {}, start, limit), found, given)
        first, *others = (one.trace.pulls for one in members.values())
        return members if all(other == first for other in others) else refuse()


def _without_values(instruction: Parts) -> str:
    return repr({name: form(part) if tensors_of(part) else json_text(name, part) for name, part in instruction.items()})


class _Bases:
    """Turns each client's factors into one `Combination` for the chunk."""

    def __init__(self, members: list[_Member], changes: Mapping[str, Stack] = {}) -> None:
        self._members = members
        self._bases: dict[Hashable, Basis] = {name: Basis(stack) for name, stack in changes.items()}

    def combine(self, each: Sequence[Factors], like: Tensor) -> Combination:
        # A change comes first, because its product is a new tensor that the other terms can be added to.
        keys = sorted({key for factors in each for key in factors}, key=lambda key: (isinstance(key, int), key))
        terms = []
        for key in keys:
            column = [factors.get(key, 0.0) for factors in each]
            basis = self._bases[key] if isinstance(key, str) else self._given(key, tuple(map(bool, column)), like)
            terms.append((torch.tensor(column, dtype=torch.float64), basis))
        return Combination(like, len(each), terms)

    def _given(self, index: int, are_used: tuple[bool, ...], like: Tensor) -> Basis:
        """A client whose state has another form, as in its first round, may have nothing at this index."""
        if (index, are_used) not in self._bases:
            blank = blank_like(like)
            tensors = [one.given[index] if used else blank for one, used in zip(self._members, are_used, strict=True)]
            self._bases[index, are_used] = Basis(tensors)
        return self._bases[index, are_used]


class _Outcome:
    """The traces' results, once the cohort has trained. The members are in the cohort's order."""

    def __init__(self, cohort: LinearCohort, members: list[_Member]) -> None:
        self._members, self._changes = members, cohort.updates()
        self._bases = _Bases(members, self._changes)
        self._on_slopes = {name: cohort.slope_factors(name) for name in self._changes}

    def replies(self, expected: dict[str, Part]) -> Stacks:
        stacks: Stacks = {}
        for part, declared in expected.items():
            stacks[part] = {}
            for name, like in cast(Weights, tensors_of(declared.like)).items():
                each = [one.trace.sent[part][name] for one in self._members]
                stacks[part][name] = self._formed(each, like) if can_be_summed(like) else self._changes[name]
        return stacks

    def states(self) -> list[Snapshot]:
        tensors: list[list[Tensor]] = [[] for _ in self._members]
        # By index in the state and by form, since the states of a chunk need not be alike.
        groups: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
        for position, one in enumerate(self._members):
            for index, symbol in enumerate(one.trace.kept):
                groups[index, form(symbol.like)].append(position)
        for (index, _), positions in sorted(groups.items(), key=lambda group: group[0][0]):
            symbols = {position: self._members[position].trace.kept[index] for position in positions}
            each = [symbols[position].factors if position in symbols else {} for position in range(len(tensors))]
            formed = self._formed(each, symbols[positions[0]].like).each()
            for position in positions:
                tensors[position].append(formed[position])
        return [
            EMPTY if one.trace.outline == EMPTY.outline else Snapshot(one.trace.outline, own)
            for one, own in zip(self._members, tensors, strict=True)
        ]

    def _formed(self, each: Sequence[Factors], like: Tensor) -> Combination:
        """The change of a low-rank matrix lacks its slope, which here joins the other terms and may cancel them."""
        whole: dict[int, Factors] = {}
        for position, (factors, one) in enumerate(zip(each, self._members, strict=True)):
            if id(factors) not in whole:  # clients with one trace have taken equal steps
                total = factors
                for name in one.trace.slopes.keys() & factors.keys():
                    total = added(total, one.trace.slopes[name], factors[name] * self._on_slopes[name][position])
                whole[id(factors)] = total
        return self._bases.combine([whole[id(factors)] for factors in each], like)
