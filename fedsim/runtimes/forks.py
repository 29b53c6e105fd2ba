"""Local workers as forked processes, which unlike threads do not wait for each other at every torch call."""

import ctypes
import gc
import io
import logging
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import torch

from fedsim.common.randomness import borrowed_globals, keyed_globals
from fedsim.core.round import Request
from fedsim.runtimes import arrays
from fedsim.runtimes.division import Division, received, sendable
from fedsim.runtimes.worker import ChunkResult, ClientWorker
from fedsim.store.codec import Snapshot

_PR_SET_PDEATHSIG = 1


class Forks:
    """Copies of this process that train chunks. They share its rows, and keep nothing between chunks."""

    def __init__(self, worker: ClientWorker, count: int) -> None:
        self._worker, self._count = worker, count
        self._forks: list[_Fork] = []

    def results(
        self, request: Request, chunks: Sequence[list[str]], states_of: Callable[[list[str]], dict[str, Snapshot]]
    ) -> Iterator[ChunkResult]:
        """The chunks' results in order. They end early if a process cannot start, or dies."""
        division, done, busy = Division(request, chunks), dict[int, Any](), dict[Any, tuple[_Fork, int]]()
        try:
            while len(self._forks) < min(self._count, len(chunks)):
                self._forks.append(_Fork(self._worker))
            idle, unsent, are_told = deque(self._forks), deque(range(len(chunks))), set[_Fork]()
            for number in range(len(chunks)):
                while number not in done:
                    while idle and unsent and unsent[0] < number + 2 * self._count:  # a bound on the results held
                        fork, chunk = idle.popleft(), chunks[unsent[0]]
                        common = None if fork in are_told else division.common
                        fork.channel.send((common, division.instructions_of(chunk), sendable(states_of(chunk))))
                        are_told.add(fork)
                        busy[fork.channel.pipe] = fork, unsent.popleft()
                    for fork, finished in map(busy.pop, wait(list(busy))):
                        done[finished] = fork.channel.receive()
                        idle.append(fork)
                replies, states, fallback_reason, printed, errors = done.pop(number)
                if not replies.dropped:  # or the caller does the chunk again, which prints again
                    print(printed, end="")
                    print(errors, end="", file=sys.stderr)
                yield ChunkResult(replies, received(states), fallback_reason)
        except (OSError, EOFError):
            return
        finally:
            if busy:  # their results would pass for those of the next request
                self.close()

    def close(self) -> None:
        while self._forks:
            self._forks.pop().stop()


class _Fork:
    def __init__(self, worker: ClientWorker) -> None:
        memory, (ours, theirs), parent = os.memfd_create("fedsim"), Pipe(), os.getpid()
        self.channel = _Channel(ours, memory)
        # Python warns of other threads. The copy takes none of their locks, since it writes to no stream of theirs.
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning), ExitStack() as undo:
            undo.callback(self.channel.close)
            self._process = os.fork()
            if not self._process:
                _live(worker, _Channel(theirs, memory), parent)
            undo.pop_all()

    def stop(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored, the system has done this
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)
        self.channel.close()


def _live(worker: ClientWorker, channel: "_Channel", parent: int) -> NoReturn:
    """The copy never returns or cleans up, because its files, locks and objects are the parent's."""
    try:
        gc.freeze()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # or it would keep the run's folder locked
        with suppress(OSError):  # or it would take the parent's core before the next worker has its chunk
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        sys.stdin, logger = io.StringIO(), logging.getLogger("fedsim")
        logger.handlers, logger.propagate = [], False  # which leaves its warnings to the captured stderr
        if os.getppid() == parent:
            # OpenMP would wait for the old thread's helpers, which a fork does not copy.
            (thread := threading.Thread(target=_serve, args=(worker, channel))).start()
            thread.join()
    finally:
        os._exit(0)


def _serve(worker: ClientWorker, channel: "_Channel") -> None:
    torch.set_num_threads(worker.plan.threads)
    common: Any = None
    with suppress(BaseException), borrowed_globals():  # the parent meets the error itself, when it does the chunk again
        while True:
            told, instructions, stored = channel.receive()
            common = told or common
            with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
                result = worker.run_chunk(common.request_with(instructions), received(stored), keyed_globals)
            texts = printed.getvalue(), errors.getvalue()
            channel.send((result.replies, sendable(result.states), result.fallback_reason, *texts))


class _Channel:
    """The two ends take turns. A value goes through a file in memory, so that the sender never waits for the reader."""

    def __init__(self, pipe: Connection, memory: int) -> None:
        self.pipe, self._memory = pipe, memory

    def send(self, value: object) -> None:
        with open(self._memory, "wb", closefd=False) as file:
            file.seek(0)
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        self.pipe.send_bytes(b"")

    def receive(self) -> Any:
        self.pipe.recv_bytes()
        with open(self._memory, "rb", closefd=False) as file:
            file.seek(0)
            return pickle.load(file)

    def close(self) -> None:
        self.pipe.close()
        os.close(self._memory)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return arrays.take_apart(value) if isinstance(value, torch.Tensor) else NotImplemented
