"""The `local` runtime: every client in this process, with no message encoded."""

import copy
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

import torch

from fedsim.common.errors import describe
from fedsim.common.randomness import globals_position, keyed_globals
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import Request
from fedsim.runtimes.plan import tune_allocator
from fedsim.runtimes.simulation import Simulation
from fedsim.runtimes.worker import ChunkResult, ClientWorker, Seeding

logger = logging.getLogger("fedsim")

Job = Callable[[ClientWorker, Seeding], ChunkResult]


class LocalRuntime(Simulation):
    def workers_started(self) -> AbstractContextManager[object]:
        tune_allocator(self.worker.plan)
        self._threads = Threads(self.worker)
        return closing(self._threads)

    def send(self, request: Request) -> Iterator[PartialAggregate]:
        def prepare(chunk: list[str]) -> Job:
            stored = {name: self.states.get(name) for name in chunk}
            return lambda worker, seeding: worker.run_chunk(request, stored, seeding)

        for result in self._threads.map(prepare, self.worker.data.chunks(request.instructions, self.worker.plan.chunk)):
            if result.fallback_reason:
                self.explain(result.fallback_reason)
            self.states.propose(result.states)
            yield result.replies


def _unseeded(*key: object) -> AbstractContextManager[None]:
    return nullcontext()


class Threads:
    """They work on chunks side by side, and give the results of working on them in turn.

    Threads share the global random generators, so these cannot be keyed for each chunk.

    Most work never draws from them. The first sign of a draw discards the chunks in flight, and from then on
    the calling thread works alone, under keyed generators. Either way the results are the same.
    """

    def __init__(self, worker: ClientWorker) -> None:
        self._worker, count, threads = worker, worker.plan.workers, worker.plan.threads
        self._count = count
        self._own = threading.local()
        self._spare: list[ClientWorker] = []
        self._pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(threads,))
        try:
            # Running a module with other weights swaps them in, so each thread needs its own module.
            self._spare = [
                replace(worker, client=copy.deepcopy(worker.client)) for _ in range(count if count > 1 else 0)
            ]
        except (TypeError, RuntimeError, copy.Error) as error:
            self._work_alone(f"the client cannot be copied ({describe(error)})")

    def map(self, prepare: Callable[[list[str]], Job], chunks: Sequence[list[str]]) -> Iterator[ChunkResult]:
        """Each chunk's result, in order. `prepare` runs on the calling thread, shortly before its job."""
        done = 0
        if self._count > 1 and len(chunks) > 1:
            for result in self._side_by_side(prepare, chunks):
                done += 1
                yield result
        for chunk in chunks[done:]:
            yield prepare(chunk)(self._worker, keyed_globals)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _side_by_side(self, prepare: Callable[[list[str]], Job], chunks: Sequence[list[str]]) -> Iterator[ChunkResult]:
        waiting, running = deque(chunks), deque[Future[ChunkResult]]()
        with keyed_globals(0, "workers"):  # only to give the caller's generators back as they were
            position = globals_position()
            while waiting or running:
                while waiting and len(running) < 2 * self._count:  # a bound on the results held
                    running.append(self._pool.submit(self._run, prepare(waiting.popleft())))
                result = running.popleft().result()
                if globals_position() != position:
                    wait(running)
                    self._work_alone("the clients draw from a global random generator, as dropout does")
                    return
                yield result

    def _run(self, job: Job) -> ChunkResult:
        if not hasattr(self._own, "worker"):
            self._own.worker = self._spare.pop()
        return job(self._own.worker, _unseeded)

    def _work_alone(self, reason: str) -> None:
        logger.warning("Using one worker, because %s.", reason)
        self._count = 1
