"""The `local` runtime: every client in this process, with no message encoded."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from fedsim.base.client import Client
from fedsim.errors import CODE_FAILURES, describe
from fedsim.exchange.messages import Exchange, Failure
from fedsim.exchange.tally import Tally, tally_replies
from fedsim.runtimes.batching import train_chunk
from fedsim.runtimes.sites import Dispatch, Seeding, Sites, perform
from fedsim.runtimes.together import work_chunk
from fedsim.runtimes.workers import Job, Workers
from fedsim.store.codec import Snapshot
from fedsim.training.chain import Chain
from fedsim.training.mapped import CannotBatch

logger = logging.getLogger("fedsim")

Outcome = tuple[Tally, dict[str, Snapshot], str | None]
"""A chunk's tally, its clients' new states, and why it was not batched."""


def host(sites: Sites, loop: Callable[[Dispatch], None]) -> None:
    with closing(Workers(sites.client, sites.plan.workers, sites.plan.threads)) as workers:
        loop(_LocalRuntime(sites, workers).dispatch)


class _LocalRuntime:
    def __init__(self, sites: Sites, workers: Workers) -> None:
        self._sites = sites
        self._workers = workers
        self._chain = Chain.of(sites.client.model, sites.partition.dataset.shape)
        self._has_explained = False
        self._explain(sites.plan.obstacle if sites.client.model.parameters else None)

    def dispatch(self, exchange: Exchange) -> Iterator[Tally]:
        def prepare(chunk: list[str]) -> Job[Outcome]:
            return partial(self._run_chunk, exchange, {name: self._sites.states.get(name) for name in chunk})

        for tally, states, obstacle in self._workers.map(prepare, list(self._sites.chunks(exchange))):
            self._explain(obstacle)
            for name, state in states.items():
                self._sites.states.propose(name, state)
            yield tally

    def _run_chunk(self, exchange: Exchange, stored: dict[str, Snapshot], client: Client, seeding: Seeding) -> Outcome:
        """Each chunk tries the batched path afresh, so that a resumed run takes the paths that an unbroken one does."""
        round = exchange.round
        views = [self._sites.partition.data_of(name, round.number) for name in stored]
        obstacle = None
        if self._sites.plan.is_batched and exchange.task == "train":
            try:
                with seeding(round.seed, "train cohort", views[0].client, round.number):
                    if client.works_together:
                        return *work_chunk(client, exchange, views, stored), None
                    return *train_chunk(client, self._chain, exchange, views, stored), None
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

    def _explain(self, obstacle: str | None) -> None:
        if obstacle and not self._has_explained:
            self._has_explained = True
            logger.warning("Training one client at a time, because %s.", obstacle.rstrip("."))
