"""The few things that fedsim asks of a connected Ray."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fedsim.common.errors import InputError, RunError, describe
from fedsim.common.version import __version__
from fedsim.runtimes.ray import arrays, user_modules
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
