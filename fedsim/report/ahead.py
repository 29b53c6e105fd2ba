"""Starting a process for a run's figures before the run, so that it loads matplotlib while this one loads torch."""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from fedsim.common.cores import cores

_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from fedsim.report.worker import serve; serve()"
_SECONDS_TO_STOP = 5

_waiting: ContextVar["subprocess.Popen[bytes] | None"] = ContextVar("waiting", default=None)


@contextmanager
def drawing_ahead() -> Iterator[None]:
    """The first report inside this block is drawn by that process, if there is a second core for it."""
    process = _start()
    token = _waiting.set(process)
    try:
        yield
    finally:
        _waiting.reset(token)
        if process:
            _stop(process)


def render_all(draws: Sequence[Callable[[Any], None]]) -> list[tuple[str, bytes]]:
    """Each figure as SVG and as PDF. The bytes are the same wherever it is drawn."""
    if process := _waiting.get():
        _waiting.set(None)
        assert process.stdin and process.stdout
        # Whatever goes wrong there, drawing here either works or shows the error.
        with suppress(Exception):
            process.stdin.write(pickle.dumps(draws))
            process.stdin.flush()
            return list(pickle.load(process.stdout))
    from fedsim.report.drawing import render

    return [render(draw) for draw in draws]


def _start() -> "subprocess.Popen[bytes] | None":
    if sys.platform != "linux" or cores() < 2:  # the process forks, which is not safe elsewhere
        return None
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # so that it has no threads when it forks
            process_group=0,
        )
    except OSError:
        return None


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # An interrupt lets matplotlib remove the lock on its font cache, which a kill would leave behind.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
    try:
        process.communicate(timeout=_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
