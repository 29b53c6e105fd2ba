"""Starting a Ray that keeps to this machine or joining the user's, and the few things that fedsim asks of it."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from fedsim.common.cores import cores
from fedsim.common.errors import InputError, RunError, SettingError, brief, describe, lacking
from fedsim.common.randomness import borrowed_globals
from fedsim.common.registry import RAY
from fedsim.common.version import __version__
from fedsim.runtimes import arrays
from fedsim.runtimes.ray import user_modules
from fedsim.scenario.schema import RuntimeSettings

Ref = Any
"""Ray's name for a value that may be elsewhere, or not yet exist. As an argument of a call it becomes the value."""
_DIRECT = {"env_vars": {"RAY_max_direct_call_object_size": str(8 * 1024**2)}}
"""A result up to this size is the call's own reply, which costs the coordinator less than two object stores do."""


class WorkerLost(Exception):
    """The worker's process or its node has gone."""


@dataclass(frozen=True)
class Demand:
    """What one worker takes of a node."""

    threads: int
    needs_gpu: bool

    @classmethod
    def of(cls, resolved: RuntimeSettings) -> "Demand":
        return cls(int(resolved.threads), needs_gpu=resolved.device == "cuda")

    def __str__(self) -> str:
        return f"{self.threads} CPU{'s' * (self.threads > 1)}{' and a GPU' * self.needs_gpu}"


class Cluster:
    def __init__(self) -> None:
        import ray

        self._ray = ray
        self._actors = ray.remote(_RayActor)

    @property
    def address(self) -> str:
        return str(self._ray.get_runtime_context().gcs_address)

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each living node."""
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def put(self, value: Any) -> Ref:
        """Ray copies it once to each node that asks for it."""
        return self._ray.put(value)

    def start(self, demand: Demand, is_stoppable: bool) -> Any:
        """A new process that holds an `Actor`. A stoppable one hears a call while it is at work."""
        resources = {"num_cpus": demand.threads, "num_gpus": int(demand.needs_gpu)}
        return self._actors.options(**resources, max_concurrency=1 + is_stoppable, runtime_env=_DIRECT).remote()

    def dismiss(self, actor: Any) -> None:
        self._ray.kill(actor)

    def call(self, actor: Any, method: str, *arguments: Any) -> Ref:
        return getattr(actor, method).remote(*arguments)

    def first_of(self, refs: Sequence[Ref], seconds: float | None) -> Ref | None:
        ended, _ = self._ray.wait(list(refs), timeout=seconds)
        return ended[0] if ended else None

    @staticmethod
    def fetch(ref: Ref) -> Any:
        import ray

        try:
            return ray.get(ref)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            text = str(cause) if isinstance(cause, InputError | RunError) else describe(cause)
            raise RunError(f"a Ray worker failed: {text}") from error
        except ray.exceptions.RayError as error:
            raise WorkerLost(_cause_of_loss(error)) from error


def _cause_of_loss(error: Exception) -> str:
    """Ray's own text runs to a page of identifiers and guesses."""
    if getattr(error, "actor_init_failed", False):
        return str(error).strip().splitlines()[-1][:300]
    return "its node ran out of memory" if "OutOfMemory" in type(error).__name__ else "its process or its node ended"


@contextmanager
def sending_tensors() -> Iterator[None]:
    from ray.util import deregister_serializer

    _teach_ray()
    try:
        yield
    finally:
        for kind in arrays.KINDS:
            deregister_serializer(kind)


def _teach_ray() -> None:
    from ray.util import register_serializer

    for kind in arrays.KINDS:
        register_serializer(kind, serializer=arrays.take_apart, deserializer=arrays.put_together)


class Actor:
    """Holds one worker, which is built only once the user's code is in place."""

    def start(self, version: str, modules: user_modules.Modules, kind: type, *arguments: Any) -> None:
        if version != __version__:
            raise RunError(f"its node has fedsim {__version__}, not {version}. Install the same on every node.")
        user_modules.install(modules)
        self._worker = kind(*arguments)

    def work(self, *arguments: Any) -> Any:
        return self._worker.work(*arguments)

    def stop(self) -> None:
        self._worker.stop()

    def ping(self) -> None:
        """An answer shows that the process lives."""


class _RayActor(Actor):
    def __init__(self) -> None:
        _teach_ray()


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
