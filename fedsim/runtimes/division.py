"""A request cut up by chunk, for workers in other processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from fedsim.common.parts import Parts
from fedsim.core.round import Request, Round
from fedsim.store.checkpoint import EMPTY
from fedsim.store.codec import Snapshot

States = dict[str, Snapshot | None]
"""None is `EMPTY`, which the store knows by its identity."""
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


def sendable(states: dict[str, Snapshot]) -> States:
    return {name: None if state is EMPTY else state for name, state in states.items()}


def received(states: States) -> dict[str, Snapshot]:
    return {name: EMPTY if state is None else state for name, state in states.items()}
