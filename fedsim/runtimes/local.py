"""The `local` runtime: every client in this process, with no message encoded."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from fedsim.exchange.messages import Exchange
from fedsim.exchange.tally import Tally
from fedsim.runtimes.chunk import ChunkRunner, Intake, Outcome
from fedsim.runtimes.sites import Dispatch, Sites
from fedsim.runtimes.workers import Job, Workers


def host(sites: Sites, loop: Callable[[Dispatch], None]) -> None:
    with closing(Workers(sites.client, sites.plan.workers, sites.plan.threads)) as workers:
        loop(_LocalRuntime(sites, workers).dispatch)


class _LocalRuntime:
    def __init__(self, sites: Sites, workers: Workers) -> None:
        self._sites = sites
        self._workers = workers
        self._runner = ChunkRunner(sites.client, sites.partition, sites.plan)
        self._intake = Intake(sites)

    def dispatch(self, exchange: Exchange) -> Iterator[Tally]:
        def prepare(chunk: list[str]) -> Job[Outcome]:
            return partial(self._runner.run, exchange, {name: self._sites.states.get(name) for name in chunk})

        for outcome in self._workers.map(prepare, list(self._sites.chunks(exchange))):
            yield self._intake.take(outcome)
