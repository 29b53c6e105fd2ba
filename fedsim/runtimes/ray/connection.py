"""Starting a Ray that keeps to this machine, or joining the user's cluster."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal

from fedsim.common.errors import RunError, SettingError, brief, describe, lacking
from fedsim.common.randomness import borrowed_globals
from fedsim.common.registry import RAY
from fedsim.runtimes.plan import cores
from fedsim.runtimes.ray.cluster import Cluster, sending_tensors
from fedsim.scenario.schema import RuntimeSettings

_SECONDS_TO_ANSWER = 10
NO_PROBED_RESOURCES = {"TPU": 0}
"""Ray asks Google's metadata server about any TPU that it is left to find."""


def check_ray(runtime: RuntimeSettings, inherited: set[str]) -> None:
    """Refuse what is wrong without asking any cluster. An address lapses where an override has replaced Ray."""
    if runtime.name != RAY and "runtime.address" in inherited:
        runtime.address = None
    if runtime.address is not None and runtime.name != RAY:
        raise SettingError(
            "runtime.address", f"{runtime.name} joins no cluster. Set runtime.name to ray, or remove it."
        )
    if runtime.address is not None and not _is_address(runtime.address):
        raise SettingError(
            "runtime.address",
            f"it is {brief(runtime.address)}. Write HOST:PORT as `ray start --head` printed it, or auto.",
        )
    if runtime.name == RAY and find_spec("ray") is None:
        raise SettingError("runtime.name", lacking("ray", extra="ray"))


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"(?:[\w.-]{1,253}|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text)
    return 0 < int(match[1]) < 2**16 if match else text == "auto"


def require_answer(address: str | None) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address is None or address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise SettingError(
            "runtime.address",
            f"nothing answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Give the address that `ray start --head` printed, or remove the key to start a Ray here.",
        ) from None


@contextmanager
def keeping_private() -> Iterator[None]:
    """A Ray that is started in this block listens on loopback, and has no process that reports or probes."""
    from unittest.mock import patch

    from ray._private import node, ray_constants

    with (
        patch.dict(os.environ, {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # the variable was read on import
        # With the dashboard and the statistics off, this process still asks three clouds' metadata servers
        # where it is, and no setting stops it. It serves only the dashboard and the jobs API.
        patch.object(node.Node, "start_api_server", lambda *arguments, **options: None),
    ):
        yield


@contextmanager
def connected(runtime: RuntimeSettings, workers: int | Literal["auto"]) -> Iterator[Cluster]:
    """A Ray that is started here has room for the workers. One that the caller has joined is used and left open."""
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown, wait_for_processes=True)
            _connect(runtime.address, max(cores(), int(runtime.threads) * (1 if workers == "auto" else workers)))
        stack.enter_context(sending_tensors())
        yield Cluster()


def _connect(address: str | None, own_cores: int) -> None:
    import ray

    options: dict[str, Any] = {"logging_level": logging.ERROR}
    if address is None:  # "local" is a new Ray, whatever RAY_ADDRESS says
        options |= {"include_dashboard": False, "num_cpus": own_cores, "resources": dict(NO_PROBED_RESOURCES)}
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        with nullcontext() if address else keeping_private(), borrowed_globals():
            ray.init(address or "local", **options)
    except Exception as error:
        action = f"join the Ray cluster at {address}" if address else "start Ray"
        hint = " Run fedsim on one of its nodes, with the same versions of Ray and Python." if address else ""
        raise RunError(f"cannot {action}: {describe(error).rstrip('.')}.{hint}") from error
    finally:
        # Ray's own handler exits without saving the run.
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)
