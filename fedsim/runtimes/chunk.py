"""The work on one chunk of a cohort. Threads and Ray's workers both do it here, so they give the same bits."""

import logging
import math

from fedsim.base.client import Client
from fedsim.data.partition import Partition
from fedsim.data.rows import ClientData
from fedsim.errors import CODE_FAILURES, describe
from fedsim.exchange.messages import Exchange, Failure
from fedsim.exchange.tally import Tally, tally_replies
from fedsim.models.accelerator import is_out_of_memory
from fedsim.runtimes.allocator import keep_freed_blocks, keep_thread_heaps
from fedsim.runtimes.batching import train_chunk
from fedsim.runtimes.plan import Plan
from fedsim.runtimes.sites import Seeding, Sites, perform
from fedsim.runtimes.together import work_chunk
from fedsim.store.codec import Snapshot
from fedsim.training.mapped import CannotBatch

logger = logging.getLogger("fedsim")

Outcome = tuple[Tally, dict[str, Snapshot], str | None]
"""A chunk's tally, its clients' new states, and why it was not batched."""


class ChunkRunner:
    def __init__(self, client: Client, partition: Partition, plan: Plan) -> None:
        self._partition = partition
        self._plan = plan
        keep_freed_blocks()
        if plan.workers > 1 and not plan.is_batched:
            keep_thread_heaps()

    def run(self, exchange: Exchange, stored: dict[str, Snapshot], client: Client, seeding: Seeding) -> Outcome:
        """Each chunk tries the batched path afresh, so that a resumed run takes the paths that an unbroken one does."""
        round = exchange.round
        views = [self._partition.data_of(name, round.number) for name in stored]
        obstacle = None
        if self._plan.is_batched and exchange.task == "train":
            try:
                with seeding(round.seed, "train cohort", views[0].client, round.number):
                    return *_within_memory(client, exchange, views, stored), None
            except CannotBatch as error:
                obstacle = str(error)
            except CODE_FAILURES as error:
                obstacle = f"batching raised {describe(error)}"
        replies, states = {}, {}
        for data in views:
            instruction = exchange.instructions[data.client]
            reply, state = perform(client, exchange.task, instruction, stored[data.client], data, seeding, round.seed)
            replies[data.client] = reply
            if state is not None:
                states[data.client] = state
        if any(isinstance(reply, Failure) for reply in replies.values()):
            obstacle = None  # the fault was a client's own, and its warning says so
        return tally_replies(replies, exchange), states, obstacle


def _within_memory(
    client: Client, exchange: Exchange, views: list[ClientData], stored: dict[str, Snapshot]
) -> tuple[Tally, dict[str, Snapshot]]:
    """The chunk as one batch or, once memory has run out, in halves of the size that did not fit."""
    accelerator, train = client.model.accelerator, work_chunk if client.works_together else train_chunk
    while True:
        size, tally = min(accelerator.most_clients or len(views), len(views)), Tally()
        states: dict[str, Snapshot] = {}
        try:
            for start in range(0, len(views), size):
                part, new_states = train(client, exchange, views[start : start + size], stored)
                tally.add(part)
                states |= new_states
            return tally, states
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
        accelerator.most_clients = fewer = math.ceil(size / 2)
        logger.warning("%d clients at once ran out of memory; trying %d. Set runtime.chunk to avoid this.", size, fewer)


class Intake:
    """The server's side of each outcome. It says once why clients were not batched."""

    def __init__(self, sites: Sites) -> None:
        self._states = sites.states
        self._has_explained = len(sites.partition.clients) == 1  # one client has nobody to be batched with
        self._explain(sites.plan.obstacle if sites.client.model.parameters else None)

    def take(self, outcome: Outcome) -> Tally:
        tally, states, obstacle = outcome
        self._explain(obstacle)
        for name, state in states.items():
            self._states.propose(name, state)
        return tally

    def _explain(self, obstacle: str | None) -> None:
        if obstacle and not self._has_explained:
            self._has_explained = True
            logger.warning("Training one client at a time, because %s.", obstacle.rstrip("."))
