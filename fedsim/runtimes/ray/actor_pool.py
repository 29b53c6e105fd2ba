"""Long-lived workers that share out tasks. One that dies is replaced, and its tasks are done again."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from fedsim.common.errors import RunError
from fedsim.common.version import __version__
from fedsim.runtimes.ray import user_modules
from fedsim.runtimes.ray.cluster import Cluster, Demand, Ref, WorkerLost

logger = logging.getLogger("fedsim")

ATTEMPTS = 3
"""At one task, and at starting one worker."""
_SECONDS_OF_SILENCE = 60.0


@dataclass(frozen=True)
class Undone:
    """Stands in for the result of a task that has none."""

    reason: str


ActorTask = tuple[Any, ...] | Undone
"""The arguments of a worker's `work`."""


@dataclass(eq=False)
class _Member:
    actor: Any
    proof: Ref | None
    """A call that must end before it is given a task."""
    failed_starts: int


def count_workers(cluster: Cluster, demand: Demand, wanted: int | Literal["auto"], useful: int) -> int:
    """A stated number stands even if there is no room for it, because a cluster may grow to meet it."""
    room = 0
    for node in cluster.nodes():
        by_cpus = int(node.get("CPU", 0) // demand.threads)
        room += min(by_cpus, int(node.get("GPU", 0))) if demand.needs_gpu else by_cpus
    if wanted == "auto" and not room:
        fix = "Set runtime.device to cpu" if demand.needs_gpu else "Lower runtime.threads"
        raise RunError(f"no node of the Ray cluster has {demand} for a worker. {fix}, or add such a node.")
    count = min(room, useful) if wanted == "auto" else wanted
    logger.info("Ray at %s: %d worker%s, each with %s", cluster.address, count, "s" * (count > 1), demand)
    if count > room:
        logger.warning("The cluster has room for %d. The others join if it grows.", room)
    return count


class ActorPool:
    def __init__(
        self, cluster: Cluster, demand: Demand, count: int, worker: tuple[Any, ...], patience: float, has_cells: bool
    ) -> None:
        """`worker` is a class and its arguments. `patience` is the seconds to wait while no worker is ready.

        Chunks are short, so a worker has the next one at hand, and their results come in order. Cells are long,
        so a worker has one, and can be stopped in the middle of it.
        """
        self._cluster, self._demand, self._patience, self._has_cells = cluster, demand, patience, has_cells
        self._start = __version__, cluster.put(user_modules.gather()), *worker
        self._members = [self._start_actor(failed_starts=0) for _ in range(count)]
        self._running: dict[Ref, tuple[_Member, int]] = {}

    def results(self, count: int, prepare: Callable[[int], ActorTask]) -> Iterator[tuple[int, Any]]:
        """The number and the result of each task. A task is prepared once, shortly before it is first sent."""
        waiting, losses = deque(range(count)), Counter[int]()
        tasks: dict[int, tuple[Any, ...]] = {}
        done: dict[int, Any] = {}
        running: dict[Ref, tuple[_Member, int]] = {}
        self._running = running
        for turn in range(count):
            while not (done if self._has_cells else turn in done):
                # A slow task must not let the results behind it pile up.
                is_held = waiting and waiting[0] not in tasks and len(tasks) + len(done) >= 3 * len(self._members)
                if waiting and not is_held and (member := self._freest(running)):
                    number = waiting.popleft()
                    if isinstance(task := tasks[number] if number in tasks else prepare(number), Undone):
                        done[number] = task
                    else:
                        tasks[number] = task
                        running[self._cluster.call(member.actor, "work", *task)] = member, number
                    continue
                member, ref = self._next_to_end(running)
                try:
                    result = self._cluster.fetch(ref)
                except WorkerLost as loss:
                    lost = [running.pop(call)[1] for call in list(running) if running[call][0] is member]
                    losses.update(lost[:1])  # the others were only waiting
                    if lost and losses[lost[0]] == ATTEMPTS:
                        del tasks[lost[0]]
                        done[lost.pop(0)] = Undone(
                            f"{ATTEMPTS} Ray workers in turn died on it, the last because {loss}"
                        )
                    waiting = deque(sorted([*lost, *waiting]))
                    self._replace(member, str(loss), has_started=bool(lost))
                    continue
                if ref in running:
                    _, number = running.pop(ref)
                    del tasks[number]
                    done[number] = result
                else:
                    member.proof, member.failed_starts = None, 0
            number = next(iter(done)) if self._has_cells else turn
            yield number, done.pop(number)

    def stop(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """Ask the workers to end their tasks early, and give the results that come in time."""
        running, deadline = self._running, time.monotonic() + seconds
        for member, _ in running.values():
            self._cluster.call(member.actor, "stop")
        while running and (ref := self._cluster.first_of(list(running), max(deadline - time.monotonic(), 0))):
            _, number = running.pop(ref)
            with suppress(WorkerLost, RunError):
                yield number, self._cluster.fetch(ref)

    def close(self) -> None:
        for member in self._members:
            self._cluster.dismiss(member.actor)

    def _start_actor(self, failed_starts: int) -> _Member:
        actor = self._cluster.start(self._demand, is_stoppable=self._has_cells)
        return _Member(actor, self._cluster.call(actor, "start", *self._start), failed_starts)

    def _freest(self, running: dict[Ref, tuple[_Member, int]]) -> _Member | None:
        loads = Counter(member for member, _ in running.values())
        member = min((member for member in self._members if member.proof is None), key=loads.__getitem__, default=None)
        return member if member and loads[member] < (1 if self._has_cells else 2) else None

    def _next_to_end(self, running: dict[Ref, tuple[_Member, int]]) -> tuple[_Member, Ref]:
        owners = {ref: member for ref, (member, _) in running.items()}
        owners |= {member.proof: member for member in self._members if member.proof is not None}
        ref = self._cluster.first_of(list(owners), None if running else min(self._patience, _SECONDS_OF_SILENCE))
        if ref is None and self._patience > _SECONDS_OF_SILENCE:
            logger.warning("Waiting for a Ray worker with %s. `ray status` shows what is free.", self._demand)
            ref = self._cluster.first_of(list(owners), self._patience - _SECONDS_OF_SILENCE)
        if ref is None:
            raise RunError(
                f"no Ray worker with {self._demand} was ready within runtime.timeout, {self._patience:g} s. "
                "See what is free with `ray status`."
            )
        return owners[ref], ref

    def _replace(self, member: _Member, cause: str, has_started: bool) -> None:
        failed_starts = 0 if has_started else member.failed_starts + 1
        if failed_starts == ATTEMPTS:
            raise RunError(
                f"a Ray worker could not start in {ATTEMPTS} attempts, because {cause.rstrip('.')}. "
                "Check that every node has fedsim installed, and the memory for the model."
            )
        logger.warning("A Ray worker is lost, because %s. Another takes its place.", cause.rstrip("."))
        self._cluster.dismiss(member.actor)
        self._members = [other for other in self._members if other is not member]
        for other in self._members:  # if a node has gone, its idle workers must not use up a task's attempts
            other.proof = other.proof or self._cluster.call(other.actor, "ping")
        self._members.append(self._start_actor(failed_starts))
