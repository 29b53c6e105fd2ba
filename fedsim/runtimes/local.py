"""The `local` runtime: every client on this machine, with no message encoded."""

import copy
import logging
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle

import torch

from fedsim.common.errors import describe
from fedsim.common.randomness import globals_position, keyed_device, keyed_globals, keyed_thread
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import Op, Request
from fedsim.models.accelerator import devices_of
from fedsim.runtimes.forks import Forks
from fedsim.runtimes.plan import tune_allocator
from fedsim.runtimes.simulation import Simulation
from fedsim.runtimes.worker import ChunkResult, ClientWorker
from fedsim.store.codec import Snapshot
from fedsim.training.thread_dropout import dropping_by_thread

logger = logging.getLogger("fedsim")


class LocalRuntime(Simulation):
    """Workers take chunks side by side, and give the results of working on them in turn.

    They train in forked processes where the plan allows it, until one fails. Otherwise they are threads.

    Threads share the global random generators, so these cannot be keyed for each chunk. Most work never draws from
    them, and dropout layers are given their thread's own. The first sign of a draw discards the chunks in flight, and
    from then on the calling thread works alone, under keyed generators. Either way the results are the same. A thread
    with a GPU to itself may draw from that one's.
    """

    @contextmanager
    def workers_started(self) -> Iterator[None]:
        tune_allocator(plan := self.worker.plan)
        self._count, self._own = plan.workers if plan.may_use_threads else 1, threading.local()
        accelerator = (model := self.worker.client.model).accelerator
        devices = [accelerator.device] if model.pretrained else devices_of(accelerator.device)
        # The transforms' halves compute on the CPU.
        accelerator.holds_states = not (accelerator.is_cpu or self.worker.transforms or model.pretrained)
        self._have_own_gpus = 1 < self._count <= len(devices)
        try:
            # Running a module with other weights swaps them in, so each thread needs its own module.
            self._spare = [copy.deepcopy(self.worker.client) for _ in range(self._count if self._count > 1 else 0)]
            for client, device in zip(self._spare, cycle(devices)):
                client.model.move_to(device)
        except (TypeError, RuntimeError, copy.Error) as error:
            self._spare = []
            self._work_alone(f"the client cannot be copied ({describe(error)})")
        self._pool = ThreadPoolExecutor(plan.workers, initializer=torch.set_num_threads, initargs=(plan.threads,))
        forks = Forks(self.worker, plan.workers)
        self._forks = forks if plan.may_fork and plan.workers > 1 else None
        with ExitStack() as stack:
            for client in self._spare:
                stack.enter_context(dropping_by_thread(client.model.module))
            stack.callback(self._pool.shutdown, cancel_futures=True)
            stack.callback(forks.close)
            yield

    def send(self, request: Request) -> Iterator[PartialAggregate]:
        waiting = deque(self.worker.data.chunks(request.instructions, self.worker.plan.chunk))
        if self._forks and request.op is Op.TRAIN and len(waiting) > 1:
            yield from map(self._taken, self._in_forks(self._forks, request, waiting))
        if self._count > 1 and len(waiting) > 1:
            yield from map(self._taken, self._side_by_side(request, waiting))
        for chunk in waiting:
            yield self._taken(self.worker.run_chunk(request, self._states_of(chunk), keyed_globals))

    def _states_of(self, chunk: list[str]) -> dict[str, Snapshot]:
        return {name: self.states.get(name) for name in chunk}

    def _taken(self, result: ChunkResult) -> PartialAggregate:
        if result.fallback_reason:
            self.explain(result.fallback_reason)
        self.states.propose(result.states)
        # The transforms compute on the CPU. Without any, only the sum over all the chunks leaves the device.
        return result.replies.on_cpu() if self.federation.transforms else result.replies

    def _in_forks(self, forks: Forks, request: Request, waiting: deque[list[str]]) -> Iterator[ChunkResult]:
        """A chunk in which a client fails is done again here, so that no failure counts that only a fork would have."""
        are_sound = True
        for forked in forks.results(request, list(waiting), self._states_of):
            chunk, dropped = waiting.popleft(), forked.replies.dropped
            result = self.worker.run_chunk(request, self._states_of(chunk), keyed_globals) if dropped else forked
            are_sound &= result.replies.dropped.keys() == dropped.keys()
            yield result
        if waiting or not are_sound:
            logger.warning("Training goes on in this process, because a worker's process has failed.")
            forks.close()
            self._forks = None

    def _side_by_side(self, request: Request, waiting: deque[list[str]]) -> Iterator[ChunkResult]:
        """A chunk leaves `waiting` once its result is given."""
        running = deque[Future[ChunkResult]]()
        with keyed_globals(0, "workers"):  # only to give the caller's generators back as they were
            position = globals_position(with_devices=not self._have_own_gpus)
            while waiting:
                while len(running) < min(len(waiting), 2 * self._count):  # a bound on the results held
                    running.append(self._pool.submit(self._run, request, self._states_of(waiting[len(running)])))
                result = running.popleft().result()
                if globals_position(with_devices=not self._have_own_gpus) != position:
                    wait(running)
                    self._work_alone("the clients draw from a global random generator")
                    return
                waiting.popleft()
                yield result

    def _run(self, request: Request, stored: dict[str, Snapshot]) -> ChunkResult:
        if "worker" not in vars(self._own):
            self._own.worker = replace(self.worker, client=self._spare.pop())
        worker: ClientWorker = self._own.worker
        with worker.client.model.accelerator.current():
            return worker.run_chunk(request, stored, keyed_device if self._have_own_gpus else keyed_thread)

    def _work_alone(self, reason: str) -> None:
        logger.warning("Using one worker, because %s.", reason)
        self._count = 1
