"""One run on Ray. Workers hold the rows and nothing else that lasts, so any of them can do any chunk again."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch

from fedsim.base.client import Client
from fedsim.data.partition import Partition
from fedsim.errors import RunError
from fedsim.exchange.messages import Exchange
from fedsim.exchange.tally import Tally
from fedsim.parts import Parts
from fedsim.randomness import borrowed_globals, keyed_globals
from fedsim.runtimes.chunk import ChunkRunner, Intake
from fedsim.runtimes.conduct import conduct_of
from fedsim.runtimes.plan import Plan
from fedsim.runtimes.ray.cluster import Cluster, Demand
from fedsim.runtimes.ray.connection import connected
from fedsim.runtimes.ray.crew import Crew, Task, Undone, count_workers
from fedsim.runtimes.ray.orders import Common, Division
from fedsim.runtimes.ray.parcel import Parcel, put_rows, wrap
from fedsim.runtimes.sites import Dispatch, Sites
from fedsim.store.client_states import EMPTY
from fedsim.store.codec import Snapshot

States = dict[str, Snapshot | None]
"""None is `EMPTY`, which the store knows by its identity."""
Memory = dict[str, Any]
"""What a `Conduct` keeps of each client between exchanges."""


def host(sites: Sites, loop: Callable[[Dispatch], None]) -> None:
    runtime, partition = sites.settings.runtime, sites.partition
    demand = Demand.of(runtime)
    with connected(runtime, runtime.workers) as cluster:
        chunks = math.ceil(int(sites.settings.clients_per_round) / sites.plan.chunk)
        count = count_workers(cluster, demand, runtime.workers, useful=chunks)
        rows = put_rows(cluster, partition.dataset)
        parcel = wrap(cluster, (sites.client, partition, sites.plan), partition.dataset, rows)
        with closing(Crew(cluster, demand, count, (ChunkWorker, parcel), runtime.timeout, has_cells=False)) as crew:
            loop(_RayRuntime(sites, cluster, crew).dispatch)


class _RayRuntime:
    def __init__(self, sites: Sites, cluster: Cluster, crew: Crew) -> None:
        self._sites, self._cluster, self._crew = sites, cluster, crew
        self._intake = Intake(sites)

    def dispatch(self, exchange: Exchange) -> Iterator[Tally]:
        chunks, conduct = list(self._sites.chunks(exchange)), conduct_of(self._sites.client)
        division = Division(exchange, chunks)
        common = self._cluster.put(division.common)

        def prepare(number: int) -> Task:
            chunk = chunks[number]
            stored = _sendable({name: self._sites.states.get(name) for name in chunk})
            return common, division.instructions_of(chunk), stored, conduct.release(chunk) if conduct else {}

        for number, result in self._crew.results(len(chunks), prepare):
            if isinstance(result, Undone):
                raise RunError(
                    f"round {exchange.round.number}: the chunk with client {chunks[number][0]} cannot be done: "
                    f"{result.reason}. If memory ran out, lower runtime.workers or runtime.chunk; "
                    "runtime=local shows whether the client's own code crashes."
                )
            tally, states, obstacle, memory = result
            if conduct:
                conduct.adopt(memory)
            yield self._intake.take((tally, _received(states), obstacle))


class ChunkWorker:
    def __init__(self, parcel: Parcel[tuple[Client, Partition, Plan]]) -> None:
        self._client, partition, plan = parcel.open(shares_rows=True)
        torch.set_num_threads(plan.threads)
        self._client.model.load()
        self._runner = ChunkRunner(self._client, partition, plan)

    def work(
        self, common: Common, instructions: dict[str, Parts], stored: States, memory: Memory
    ) -> tuple[Tally, States, str | None, Memory]:
        exchange, conduct = common.exchange_with(instructions), conduct_of(self._client)
        if conduct:
            conduct.adopt(memory)
        with borrowed_globals():
            tally, states, obstacle = self._runner.run(exchange, _received(stored), self._client, keyed_globals)
        return tally, _sendable(states), obstacle, conduct.release(stored) if conduct else {}


def _sendable(states: dict[str, Snapshot]) -> States:
    return {name: None if state is EMPTY else state for name, state in states.items()}


def _received(states: States) -> dict[str, Snapshot]:
    return {name: EMPTY if state is None else state for name, state in states.items()}
