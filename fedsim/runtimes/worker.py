"""A client's side of every request. Threads, Ray's actors and real sites all answer here, and so alike."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.common.errors import CODE_FAILURES, describe
from fedsim.common.exhibits import Exhibit
from fedsim.common.parts import WEIGHTS, Parts, Weights, are_equal, as_part, copy_parts, form, own, tensors_of
from fedsim.core.client import OWN_BUG, USERS_CODE, CannotBatch, Client, Trainer, TrainJob, falling_back
from fedsim.core.replies import Failure, PartialAggregate, Reply, aggregate_replies, error_in, error_in_form
from fedsim.core.round import Header, Op, Request, as_metric
from fedsim.core.scores import METRICS, STATISTICS, score_splits, statistics_part
from fedsim.core.spec import OBJECTIVE_HOOKS, STEP_HOOKS, MethodSpec
from fedsim.core.validation import Validator
from fedsim.data.federated import ClientData, FederatedData, Rows
from fedsim.models.accelerator import CPU, Accelerator, moved
from fedsim.runtimes.linear_round import LinearRounds, may_be_traced
from fedsim.runtimes.one_by_one import OneByOne, Outcome
from fedsim.runtimes.plan import Plan
from fedsim.store.checkpoint import EMPTY
from fedsim.store.codec import Snapshot
from fedsim.training.batched import Cohort
from fedsim.training.optimizers import KEPT_OPTIMIZER, working_with
from fedsim.training.sequential import SequentialTrainer
from fedsim.transforms.transform import OTHER_SCENARIO, ClientContext, Refusal, Transform

logger = logging.getLogger("fedsim")

Seeding = Callable[[int, str, str, int], AbstractContextManager[None]]
"""`keyed_globals`, or a stand-in where threads share the global generators."""

_READING_HOOKS = OBJECTIVE_HOOKS | STEP_HOOKS | {"begin", "reply", "local_steps", "work"}
"""A client that replaces none of these reads no state, and cannot write into its instruction."""


class ChunkResult(NamedTuple):
    replies: PartialAggregate
    states: dict[str, Snapshot]
    fallback_reason: str | None = None
    """Why the chunk was not batched."""


@dataclass(frozen=True)
class ClientWorker:
    """The only caller of the hooks that a client runs on its own rows. The user's code works on copies."""

    client: Client
    spec: MethodSpec
    transforms: Sequence[Transform]
    data: FederatedData
    plan: Plan

    def run_chunk(self, request: Request, stored: dict[str, Snapshot], seeding: Seeding) -> ChunkResult:
        """Each chunk tries the batched path afresh, so that a resumed run takes the paths that an unbroken one does."""
        round, reason = request.round, None
        views = [self.data.data_of(name, round.number) for name in stored]
        for data in views:
            data.step_limit = request.step_limits.get(data.client)
        if self.plan.is_batched and request.op in (Op.TRAIN, Op.PERSONALISE):
            try:
                with seeding(round.seed, "train cohort", views[0].client, round.number):
                    return self._as_batch(request, views, stored)
            except CannotBatch as error:
                reason = str(error)
        by_name = {data.client: data for data in views}

        def answer(name: str, instruction: Parts, home: str) -> Outcome:
            return self.answer(request.header(name), instruction, stored[name], by_name[name], seeding, home)

        may_stay = request.op.kind == "train" and self._trains_on_device
        clients = OneByOne(request, answer, self.client.model.accelerator if may_stay else Accelerator())
        replies = clients.aggregate(list(by_name))
        # Where the error was a client's own, its warning says so.
        return ChunkResult(replies, clients.states, None if clients.has_failures else reason)

    @cached_property
    def _trains_on_device(self) -> bool:
        """Whether a client's round is fedsim's own loop, which takes the weights wherever they are."""
        trainer = self.client._trainer
        is_usual = isinstance(trainer, SequentialTrainer) and not trainer.cpu_reason
        return is_usual and "work" not in self.spec.client_hooks

    def answer(
        self, header: Header, instruction: Parts, stored: Snapshot, data: ClientData, seeding: Seeding, home: str = CPU
    ) -> Outcome:
        """One client's reply, and its new state if the operation leaves one. It gets its state on the device `home`."""
        op, by_name = header.op, {transform.name: transform for transform in self.transforms}
        if not by_name.keys() >= (instruction if op is Op.TRANSFORM else header.orders).keys():
            return Failure(OTHER_SCENARIO), None
        try:
            if op is Op.TRANSFORM:
                parts = {
                    name: by_name[name].answer(header.topic, sent, data.client) for name, sent in instruction.items()
                }
                return Reply(parts, examples=1), None
            state, is_training = stored.restore(home), op.kind == "train"
            aside, context = self._set_aside(op, state), self._context(header, instruction, data)
            given = dict(instruction) if is_training and self._only_reads else copy_parts(instruction)
            mode = working_with(self.client.model) if is_training else self.client.model.evaluating()
            with seeding(context.seed, op.kind, data.client, data.round), mode:
                reply = self._transformed(self._perform(header, given, state, context.data), header, context, aside)
            return reply, _snapshot(state, aside) if is_training and not isinstance(reply, Failure) else None
        except CODE_FAILURES as error:
            return Failure(describe(error)), None

    @cached_property
    def _only_reads(self) -> bool:
        """Whether training leaves its instruction alone."""
        trainer = self.spec.local_trainer
        is_known = trainer is None or (isinstance(trainer, Trainer) and trainer._leaves_instructions(self.client))
        return is_known and self.spec.client_hooks.isdisjoint(_READING_HOOKS)

    def _perform(self, header: Header, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        client = self.client
        match header.op:
            case Op.TRAIN | Op.PERSONALISE:
                return client.work(instruction, state, data)
            case Op.QUERY:
                return Reply(self.spec.queries[header.topic](client, instruction, state, data), examples=1)
            case Op.VALIDATE:
                validator = Validator(client.model.task, client.model.preparation.subgroups)
                # The model is the one that the run's headline is about.
                score = partial(self.evaluate_on, instruction, state, data)
                score = score if self.spec.personalised else partial(client.score, instruction[WEIGHTS])
                sums = validator.sums(score, data.test, data.subgroups)
                return Reply({METRICS: {}, STATISTICS: validator.packed(sums)}, examples=1)
            case Op.SCORE:
                metrics = score_splits(client.score, instruction[WEIGHTS], data.test, data.validation)
            case Op.MEASURE:
                metrics = client.measure(instruction, state, data)
            case _:
                metrics = client.evaluate(instruction, state, data)
        numbers = {name: as_metric(value) for name, value in metrics.items()}
        return Reply({METRICS: numbers, STATISTICS: statistics_part(client.model.task, metrics)}, examples=1)

    def evaluate_on(self, instruction: Parts, state: Parts, data: ClientData, rows: Rows) -> dict[str, float]:
        """The client's evaluation, as if these were its only held-out rows."""
        view = data.without_splits(["validation"])
        view.test = rows
        return self.client.evaluate(instruction, state, view)

    # After the last round. The instruction is that of an evaluation.

    def final_view(self, name: str, round: int) -> ClientData:
        return self._context(Header(Op.FINISH), {}, self.data.data_of(name, round)).data

    def report(self, stored: Snapshot) -> Any:
        return copy_parts({"report": self.client.report(stored.restore())})["report"]

    def exhibits(self, instruction: Parts, stored: Snapshot, data: ClientData) -> Sequence[Exhibit]:
        return self.client.exhibits(copy_parts(instruction), stored.restore(), data)

    def own_weights(self, instruction: Parts, stored: Snapshot) -> Weights:
        """Those that the client is evaluated with."""
        return self.client.begin(copy_parts(instruction), stored.restore()) if self.client.model.names else {}

    def export(
        self, instruction: Parts, stored: Snapshot, data: ClientData, folder: Path, model_name: str | None
    ) -> None:
        """With `model_name`, it also saves the client's model under that, if the model has a format of its own."""
        self.client.export(copy_parts(instruction), stored.restore(), data, folder)
        if model_name and (output := self.client.model.output) and not self.spec.unsavable:
            self.client.model.save(self.own_weights(instruction, stored), folder / output / model_name)

    # The transforms' halves.

    def _context(self, header: Header, instruction: Parts, data: ClientData) -> ClientContext:
        context = ClientContext(header.op, instruction, data, data.seed)
        for transform in self.transforms:
            if header.op in transform.ops:
                context.orders = header.orders.get(transform.name)
                transform.before_client(context)
        return context

    def _set_aside(self, op: Op, state: Parts) -> Parts:
        """Take out of a state what the client must neither see nor change."""
        keys = [transform.state_key for transform in self.transforms] + (
            [KEPT_OPTIMIZER] if op is Op.PERSONALISE else []
        )
        return {key: state.pop(key, {}) for key in keys}

    def _transformed(self, reply: Reply, header: Header, context: ClientContext, aside: Parts) -> Reply | Failure:
        for transform in self.transforms:
            if header.op not in transform.ops:
                continue
            # The loss is checked last, because DP-SGD has none, and its transform takes the NaN out.
            if error := error_in_form(replace(reply, loss=None) if isinstance(reply, Reply) else reply):
                return Failure(error)
            context.orders = header.orders.get(transform.name)
            try:
                reply = transform.on_client(reply, context, aside[transform.state_key])
            except Refusal as refusal:
                return Failure(str(refusal))
        return reply

    # A chunk as one batch. It raises if any client does, and has then changed nothing.

    def _as_batch(self, request: Request, views: list[ClientData], stored: dict[str, Snapshot]) -> ChunkResult:
        """A client's `begin` and `reply` need not work on a device. If they fail there, its states stay on the CPU."""
        accelerator = self.client.model.accelerator
        if accelerator.holds_states:
            try:
                return self._within_memory(request, views, stored)
            except CannotBatch as error:
                if str(error).startswith(OWN_BUG):
                    raise
            accelerator.holds_states = False
        return self._within_memory(request, views, stored)

    def _within_memory(self, request: Request, views: list[ClientData], stored: dict[str, Snapshot]) -> ChunkResult:
        """Once memory has run out, the chunk goes in halves of the size that did not fit."""
        accelerator = self.client.model.accelerator
        train = self._work_together if self.spec.works_together else self._train_together
        while True:
            size, result = min(accelerator.most_clients or len(views), len(views)), ChunkResult(PartialAggregate(), {})
            try:
                for start in range(0, len(views), size):
                    with falling_back(OWN_BUG), self.client.model.evaluating():  # a hook may leave another mode on
                        train(request, views[start : start + size], stored, result)
                return result
            except (RuntimeError, MemoryError):  # only a lack of memory gets this far
                if size == 1:
                    raise CannotBatch("even a batch of one client ran out of memory") from None
            accelerator.most_clients = fewer = math.ceil(size / 2)
            logger.warning(
                "%d clients at once ran out of memory; trying %d. Set runtime.chunk to avoid this.", size, fewer
            )

    @property
    def _home(self) -> str:
        """Where clients that train on the device get their instructions and states."""
        accelerator = self.client.model.accelerator
        return accelerator.device if accelerator.holds_states else CPU

    @cached_property
    def _linear_rounds(self) -> LinearRounds | None:
        return LinearRounds(self.client, self.spec) if may_be_traced(self.client, self.spec) else None

    def _work_together(
        self, request: Request, views: list[ClientData], stored: dict[str, Snapshot], into: ChunkResult
    ) -> None:
        names = [data.client for data in views]
        sent = [request.instructions[name] for name in names]
        is_shared = len(sent) > 1 and self._home == CPU and all(one is sent[0] for one in sent)  # as a step's mostly is
        if is_shared:
            instructions = [shared := copy_parts(sent[0])] * len(sent)
        else:
            instructions = list(map(copy_parts, sent if self._home == CPU else moved(sent, self._home)))
        states = [stored[name].restore(self._home) for name in names]
        with working_with(self.client.model), falling_back(USERS_CODE):
            replies = list(self.client.work_together(instructions, states, views))
            if is_shared and not are_equal(shared, sent[0]):
                raise CannotBatch("the client writes into its instruction")
        if len(replies) != len(names):
            raise CannotBatch(f"`work_together` gave {len(replies)} replies for {len(names)} clients")
        by_name = dict(zip(names, replies, strict=True))
        into.replies.add(aggregate_replies(by_name, request.expected, request.received_by))
        into.states.update({name: _snapshot(state, {}) for name, state in zip(names, states, strict=True)})

    def _train_together(
        self, request: Request, views: list[ClientData], stored: dict[str, Snapshot], into: ChunkResult
    ) -> None:
        if self._linear_rounds and (found := self._linear_rounds.train(request, views, stored)):
            into.replies.add(found[0])
            into.states.update(found[1])
            return
        loan, aside, contexts = _Loan(self._home), {}, {}
        has_state = bool(self.transforms or self.spec.client_hooks & _READING_HOOKS)
        jobs = []
        for data in views:
            instruction, state = request.instructions[data.client], {}
            if self.transforms:
                contexts[data.client] = self._context(request.header(data.client), instruction, data)
                data = contexts[data.client].data
            if has_state:
                instruction, state = loan.of(instruction), stored[data.client].restore(self._home)
                aside[data.client] = self._set_aside(request.op, state)
            jobs.append((data, instruction, state))
        with falling_back(USERS_CODE):
            groups = _by_form([self._job(*each) for each in jobs], has_state)
        together = PartialAggregate()
        for group in groups:
            together.add(self._train_group(request, group, contexts, aside))
        if not loan.is_intact():
            raise CannotBatch("the client writes into the tensors of its instruction")
        into.replies.add(together)
        if has_state:
            for job in chain(*groups):
                into.states[job.data.client] = _snapshot(job.state, aside[job.data.client])
                job.state.clear()  # so that the chunk's states are not all held twice

    def _job(self, data: ClientData, instruction: Parts, state: Parts) -> TrainJob:
        start = self.client.begin(instruction, state)
        return TrainJob(data, instruction, state, start, data.step_limit or self.client.local_steps(instruction, data))

    def _train_group(
        self, request: Request, jobs: list[TrainJob], contexts: dict[str, ClientContext], aside: dict[str, Parts]
    ) -> PartialAggregate:
        assert self.plan.trainer
        outcomes, usual_reply = self.plan.trainer.train(self.client, jobs), Reply({WEIGHTS: jobs[0].start}, examples=1)
        is_sent_as_trained = not self.transforms and self.spec.client_hooks.isdisjoint({"begin", "reply"})
        if isinstance(outcomes, Cohort) and is_sent_as_trained and not error_in(usual_reply, request.expected):
            return outcomes.aggregate({WEIGHTS: outcomes.updates()}, request.expected)
        by_name, replies = {job.data.client: job for job in jobs}, dict[str, Reply | Failure]()
        for trained in outcomes:
            job = by_name[name := trained.data.client]
            with falling_back(USERS_CODE):
                parts = self.client.reply(trained, job.instruction, job.state)
            replies[name] = reply = Reply(parts, job.data.train_rows, trained.loss)
            if self.transforms:
                replies[name] = self._transformed(reply, request.header(name), contexts[name], aside[name])
        return aggregate_replies(replies, request.expected, request.received_by)


def _by_form(jobs: list[TrainJob], has_state: bool) -> list[list[TrainJob]]:
    """In groups that can be stacked."""
    groups: dict[Hashable, list[TrainJob]] = defaultdict(list)
    forms: dict[int, Hashable] = {}

    for job in jobs:
        if id(job.start) not in forms:
            forms[id(job.start)] = form(job.start)
        groups[forms[id(job.start)], form((job.instruction, job.state)) if has_state else None].append(job)
    return list(groups.values())


def _snapshot(state: Parts, aside: Parts) -> Snapshot:
    whole = {key: value for key, value in state.items() if key not in aside}
    whole |= {key: value for key, value in aside.items() if value}
    return Snapshot.of(whole) if whole else EMPTY


class _Loan:
    """Copies of instructions for the user's code. A tensor that clients share is copied once and stays shared."""

    def __init__(self, device: str) -> None:
        self._device = device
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
                self._copies[id(tensor)] = (original := tensor.to(self._device)), own(original)
        return as_part({key: self._copies[id(tensor)][1] for key, tensor in tensors.items()})
