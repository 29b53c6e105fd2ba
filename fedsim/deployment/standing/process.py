"""A process for one piece of a study's work.

A study's modules, memory and crashes end with it, and so never reach the next study or the process that stays up.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn
from unittest import mock

_SECONDS_TO_STOP = 30
# Forking spares each process the import of torch. It is safe only on Linux, and from a process with no threads.
_context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def load_ahead(draws_reports: bool = False) -> None:
    """Start importing what the processes will need."""
    if sys.platform == "linux":
        from multiprocessing import forkserver

        reports = ["fedsim.report.drawing", "fedsim.report.run_page"] if draws_reports else []
        _context.set_forkserver_preload([*reports, f"{__package__}.preloaded"])
        # It would otherwise import from the working folder first, and might find another fedsim.
        with mock.patch.dict(os.environ, PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(filter(None, sys.path))):
            forkserver.ensure_running()


class StudyProcess:
    """It calls `work` with its end of `pipe` and with the arguments. Not even a kill of this one leaves it behind."""

    def __init__(self, work: Callable[..., None], *arguments: Any, first: Callable[[], None] | None = None) -> None:
        """`first` is called there while the process has only one thread."""
        self.pipe, other_end = _context.Pipe()
        level = logging.getLogger("fedsim").getEffectiveLevel()
        self._process = _context.Process(target=_main, args=(level, first, work, other_end, *arguments))
        with other_end:
            self._process.start()

    @property
    def exit_code(self) -> int | None:
        code: int | None = self._process.exitcode
        return code

    def received(self, meanwhile: Callable[[], None] = lambda: None) -> bytes | None:
        """Its next message, or None if it has died. A process that it has started may still hold the pipe open."""
        with suppress(EOFError, OSError):
            while not (has_message := self.pipe.poll(0.25)) and self._process.is_alive():
                meanwhile()
            if has_message or self.pipe.poll():
                content: bytes = self.pipe.recv_bytes()
                return content
        self._process.join(1)
        _kill_group(self._process.pid)
        return None

    def stop(self, seconds: float = _SECONDS_TO_STOP) -> None:
        """It has so long to leave its files in order."""
        if not self._process.is_alive():
            return
        if seconds:
            self._process.terminate()
            self._process.join(seconds)
        _kill_group(self._process.pid)
        self._process.kill()
        self._process.join()


def _kill_group(leader: int) -> None:
    """A study's own processes, such as a loader's workers, would keep their memory and the rows."""
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _main(
    level: int, first: Callable[[], None] | None, work: Callable[..., None], pipe: Connection, *arguments: Any
) -> None:
    if os.name == "posix":
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process
    signal.signal(signal.SIGTERM, _interrupt)
    logger = logging.getLogger("fedsim")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(level)
    # `python -m` puts it first, where a module would be found in place of the study's own of that name.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.getcwd()]
    if first:
        first()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        work(pipe, *arguments)
    except (KeyboardInterrupt, EOFError, ConnectionError):  # the parent has ended it, or has gone
        os._exit(1)


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    _kill_group(os.getpid())
    os._exit(1)
