"""One run on Ray. Actors hold the rows and nothing else that lasts, so any of them can do any chunk again."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from fedsim.common.errors import RunError
from fedsim.common.parts import Parts
from fedsim.common.randomness import borrowed_globals, keyed_globals
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import Request
from fedsim.runtimes.division import Common, Division, States, received, sendable
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.plan import tune_allocator
from fedsim.runtimes.ray.actor_pool import ActorPool, ActorTask, Undone, count_workers
from fedsim.runtimes.ray.cluster import Demand, connected, require_answer
from fedsim.runtimes.ray.parcel import Parcel, put_rows, wrap
from fedsim.runtimes.runtime import Build
from fedsim.runtimes.simulation import Simulation
from fedsim.runtimes.worker import ClientWorker
from fedsim.scenario.document import Document
from fedsim.store.identity import Identity

Memory = list[dict[str, Any]]
"""What each transform keeps of some clients between requests."""


class RayRuntime(Simulation):
    def prepare(self, document: Document, stored: Identity | None, build: Build) -> Federation:
        federation = super().prepare(document, stored, build)
        with document.locating():
            require_answer(federation.settings.runtime.address)
        return federation

    @contextmanager
    def workers_started(self) -> Iterator[None]:
        settings, dataset = self.federation.settings, self.federation.partition.dataset
        runtime, demand = settings.runtime, Demand.of(settings.runtime)
        with connected(runtime, runtime.workers) as cluster:
            chunks = math.ceil(int(settings.clients_per_round) / self.worker.plan.chunk)
            count = count_workers(cluster, demand, runtime.workers, useful=chunks)
            actor = ChunkActor, wrap(cluster, self.worker, dataset, put_rows(cluster, dataset))
            self._cluster, self._pool = (
                cluster,
                ActorPool(cluster, demand, count, actor, runtime.timeout, has_cells=False),
            )
            with closing(self._pool):
                yield

    def send(self, request: Request) -> Iterator[PartialAggregate]:
        chunks = self.worker.data.chunks(request.instructions, self.worker.plan.chunk)
        division = Division(request, chunks)
        common = self._cluster.put(division.common)

        def prepare(number: int) -> ActorTask:
            chunk = chunks[number]
            stored = sendable({name: self.states.get(name) for name in chunk})
            return common, division.instructions_of(chunk), stored, _release(self.worker, chunk)

        for number, result in self._pool.results(len(chunks), prepare):
            if isinstance(result, Undone):
                raise RunError(
                    f"round {request.round.number}: the chunk with client {chunks[number][0]} cannot be done: "
                    f"{result.reason}. If memory ran out, lower runtime.workers or runtime.chunk; "
                    "runtime=local shows whether the client's own code crashes."
                )
            replies, states, fallback_reason, memory = result
            _adopt(self.worker, memory)
            self.explain(fallback_reason)
            self.states.propose(received(states))
            yield replies


class ChunkActor:
    def __init__(self, parcel: Parcel[ClientWorker]) -> None:
        self._worker = worker = parcel.open(shares_rows=True)
        torch.set_num_threads(worker.plan.threads)
        tune_allocator(worker.plan)
        worker.client.model.load()

    def work(
        self, common: Common, instructions: dict[str, Parts], stored: States, memory: Memory
    ) -> tuple[PartialAggregate, States, str | None, Memory]:
        _adopt(self._worker, memory)
        with borrowed_globals():
            result = self._worker.run_chunk(common.request_with(instructions), received(stored), keyed_globals)
        return result.replies.on_cpu(), sendable(result.states), result.fallback_reason, _release(self._worker, stored)


def _release(worker: ClientWorker, clients: Iterable[str]) -> Memory:
    return [transform.release(clients) for transform in worker.transforms]


def _adopt(worker: ClientWorker, memory: Memory) -> None:
    for transform, own in zip(worker.transforms, memory, strict=True):
        transform.adopt(own)
