"""What travels to the workers: a value that holds a dataset, and a request cut up by chunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from fedsim.common.errors import RunError, describe
from fedsim.common.parts import Parts
from fedsim.core.round import Request, Round
from fedsim.data.federated import Dataset
from fedsim.data.inputs import values_behind
from fedsim.runtimes.ray import arrays
from fedsim.runtimes.ray.cluster import Cluster, Ref

Value = TypeVar("Value")


@dataclass(frozen=True)
class Parcel(Generic[Value]):
    """The rows travel apart from the rest, so that a node's workers and a comparison's cells can share them."""

    fetch: Callable[[Ref], Any]
    rows: Ref
    rest: Ref

    def open(self, shares_rows: bool) -> Value:
        """Shared rows stay in the node's memory, and must never reach the user's code except as copies."""
        rows = [arrays.opened(layout, shares_rows) for layout in self.fetch(self.rows)]
        with arrays.travelling_apart(rows):
            value: Value = self.fetch(self.rest)
        return value


def put_rows(cluster: Cluster, dataset: Dataset) -> Ref:
    return cluster.put(list(map(arrays.layout_of, _values_of(dataset))))


def wrap(cluster: Cluster, value: Value, dataset: Dataset, rows: Ref) -> Parcel[Value]:
    """`rows` is what `put_rows` gave for this dataset, or for an equal one."""
    try:
        with arrays.travelling_apart(_values_of(dataset)):
            return Parcel(cluster.fetch, rows, cluster.put(value))
    except Exception as error:
        raise RunError(
            f"the method or the model cannot be sent to Ray's workers: {describe(error.__cause__ or error)}. "
            "Keep no open file, lock or connection on it, or set runtime to local."
        ) from error


def _values_of(dataset: Dataset) -> list[arrays.Values]:
    """Each once, although the splits of a mapped dataset read from the same arrays."""
    held = [rows.held for rows in dataset.splits]
    found = (values for rows in held for tensor in (rows.x, rows.y) for values in values_behind(tensor))
    return list({id(values): values for values in found}.values())


_EVERY_CHUNK = -1


class _Index(NamedTuple):
    """Stands in for one of the common values."""

    number: int


@dataclass(frozen=True)
class Common:
    blank: Request
    """With no instructions, and only what a site may know of the round."""
    values: list[Any]

    def request_with(self, instructions: dict[str, Parts]) -> Request:
        """What was one object in the whole request is one again, because training chooses its path by that."""
        seen: dict[int, Any] = {}

        def restored(value: Any) -> Any:
            if isinstance(value, _Index):
                return self.values[value.number]
            if isinstance(value, dict) and id(value) not in seen:
                seen[id(value)] = {key: restored(item) for key, item in value.items()}
            return seen.get(id(value), value)

        return replace(self.blank, instructions=restored(instructions))


class Division:
    """What several chunks need travels once, and each chunk's own goes with it."""

    def __init__(self, request: Request, chunks: Sequence[Sequence[str]]) -> None:
        self._request = request
        self._homes: dict[int, int] = {}
        self._indices: dict[int, _Index] = {}
        round = Round(
            request.round.number, request.round.weights, (), request.round.clients_per_round, request.round.seed
        )
        blank = replace(request, round=round, instructions={})
        self.common = Common(blank, [])
        self._visit(request.round.weights, _EVERY_CHUNK)
        for number, chunk in enumerate(chunks):
            for client in chunk:
                self._visit(request.instructions[client], number)

    def instructions_of(self, chunk: Sequence[str]) -> dict[str, Parts]:
        seen: dict[int, Any] = {}

        def lightened(value: Any) -> Any:
            if id(value) in self._indices:
                return self._indices[id(value)]
            if isinstance(value, dict) and id(value) not in seen:
                seen[id(value)] = {key: lightened(item) for key, item in value.items()}
            return seen.get(id(value), value)

        return {client: lightened(self._request.instructions[client]) for client in chunk}

    def _visit(self, value: Any, home: int) -> None:
        if not isinstance(value, dict | list | Tensor) or self._homes.get(id(value)) in (home, _EVERY_CHUNK):
            return
        home = self._homes[id(value)] = _EVERY_CHUNK if id(value) in self._homes else home
        if home == _EVERY_CHUNK:
            self._indices[id(value)] = _Index(len(self.common.values))
            self.common.values.append(value)
        for item in value.values() if isinstance(value, dict) else ():
            self._visit(item, home)
