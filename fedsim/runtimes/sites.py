"""What every runtime needs: the clients' side of the federation, and one client's work on its own."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise

from fedsim.base.client import Client
from fedsim.base.scoring import score_sides, statistics_part
from fedsim.data.partition import Partition
from fedsim.data.rows import ClientData
from fedsim.errors import CODE_FAILURES, describe
from fedsim.exchange.messages import (
    FIGURES,
    MEASURE,
    SCORE_ONLY,
    STATISTICS,
    Exchange,
    Failure,
    Reply,
    Task,
    fault_in_form,
)
from fedsim.exchange.round import as_figure
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, Parts, copy_parts
from fedsim.runtimes.conduct import RESERVED, conduct_of, outside_training
from fedsim.runtimes.plan import Plan
from fedsim.scenario.schema import Settings
from fedsim.store.client_states import EMPTY, ClientStates
from fedsim.store.codec import Snapshot
from fedsim.training.optimizing import working_with

Dispatch = Callable[[Exchange], Iterable[Tally]]
"""Sends out an exchange, and gives the tally of each chunk in the order of `Sites.chunks`."""

Seeding = Callable[[int, str, str, int], AbstractContextManager[None]]
"""`keyed_globals`, or a stand-in where threads share the global generators."""

Screen = Callable[[Task, Parts, Reply], Reply | Failure]
"""What a real site lets out of a reply, given the task and the instruction."""

TRAINING_HOOKS = "begin", "predict", "loss", "penalty", "reply"
"""Those that a batched training calls."""


@dataclass(frozen=True)
class Sites:
    client: Client
    partition: Partition
    states: ClientStates
    plan: Plan
    settings: Settings

    def chunks(self, exchange: Exchange) -> Iterator[list[str]]:
        """The cohort in groups of like size. They fix the order of every sum, so no runtime makes its own."""
        partition, size = self.partition, self.plan.chunk
        cohort = sorted(
            exchange.instructions, key=lambda name: (-partition.train_rows(name), partition.clients.numbers[name])
        )
        count = math.ceil(len(cohort) / size)
        ends = [len(cohort) * number // count for number in range(1, count + 1)]  # even, so that no worker waits
        return (cohort[start:end] for start, end in pairwise([0, *ends]))


def snapshot_state(state: Parts) -> Snapshot:
    return Snapshot.of(state) if state else EMPTY


def perform(
    client: Client,
    task: Task,
    instruction: Parts,
    stored: Snapshot,
    data: ClientData,
    seeding: Seeding,
    seed: int,
    screen: Screen | None = None,
) -> tuple[Reply | Failure, Snapshot | None]:
    """One client's reply, and its new state if the task leaves one. The user's code works on copies."""
    try:
        conduct = conduct_of(client)
        if RESERVED in instruction and conduct is None:
            return Failure("the server's scenario has privacy settings that this site's lacks"), None
        if conduct and task == "query" and RESERVED in instruction:
            return Reply(conduct.answer(instruction, data), examples=1), None
        only_reads = task == "train" and not client.overrides(*TRAINING_HOOKS, "work", "parameter_groups")
        given, state = dict(instruction) if only_reads else copy_parts(instruction), stored.restore()
        given.pop(RESERVED, None)
        kept = state.pop(RESERVED, None) if conduct else None
        reply: Reply | Failure
        if task == "train":
            with (
                seeding((conduct and conduct.secret) or seed, task, data.client, data.round),
                working_with(client.model),
            ):
                reply = client.work(given, state, conduct.view(instruction, data) if conduct else data)
        else:
            with seeding(seed, task, data.client, data.round), client.model.evaluating():
                reply = _respond(client, task, given, state, outside_training(client, data))
        if screen and not fault_in_form(reply):
            reply = screen(task, instruction, reply)
        if task != "train" or isinstance(reply, Failure):
            return reply, None
        reply = conduct.seal(reply, instruction, state, kept, data) if conduct else reply
        return reply, None if isinstance(reply, Failure) else snapshot_state(state)
    except CODE_FAILURES as error:
        return Failure(describe(error)), None


def _respond(client: Client, task: Task, instruction: Parts, state: Parts, data: ClientData) -> Reply:
    """To a query or an evaluation."""
    if task == "query":
        return Reply(client.answer(instruction, state, data), examples=1)
    if SCORE_ONLY in instruction:
        figures = score_sides(client.score, instruction[WEIGHTS], data.test, data.validation)
    elif instruction.pop(MEASURE, False):
        figures = client.measure(instruction, state, data)
    else:
        figures = client.evaluate(instruction, state, data)
    numbers = {name: as_figure(value) for name, value in figures.items()}
    return Reply({FIGURES: numbers, STATISTICS: statistics_part(client.model.task, figures)}, examples=1)
