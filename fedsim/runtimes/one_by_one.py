"""A chunk whose clients answer one after another, with their states and replies on the device where that works."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from fedsim.common.parts import Parts
from fedsim.core.replies import Failure, PartialAggregate, Reply, aggregate_in_turn
from fedsim.core.round import Request
from fedsim.models.accelerator import CPU, Accelerator, Held, moved
from fedsim.runtimes.tracing import given_tensors
from fedsim.store.codec import Snapshot

Outcome = tuple[Reply | Failure, Snapshot | None]
"""A client's reply, and its new state if the operation leaves one."""
Answer = Callable[[str, Parts, str], Outcome]
"""Takes a client's name, its instruction, and the device on which it gets its state."""


class OneByOne:
    def __init__(self, request: Request, answer: Answer, accelerator: Accelerator) -> None:
        self._request, self._answer, self._accelerator = request, answer, accelerator
        self.states: dict[str, Snapshot] = {}
        self.has_failures = False
        self._bytes_on_device = 0
        self._shared: dict[int, Tensor] = {}

    def aggregate(self, clients: list[str]) -> PartialAggregate:
        """Ask the clients, and add up their replies."""
        # What the others have in common with the first client goes to the device once.
        first = given_tensors(self._request.instructions[clients[0]]) if self._accelerator.holds_states else []
        self._shared = self._sent({id(tensor): tensor for tensor in first})
        return aggregate_in_turn(
            self._replies(clients), self._request.expected, lambda name: self._sent(self._request.received_by(name))
        )

    def _replies(self, clients: Iterable[str]) -> Iterator[tuple[str, Reply | Failure]]:
        for name in clients:
            reply, state = self._outcome(name)
            self.has_failures |= isinstance(reply, Failure)
            if state is not None:
                self.states[name] = self._where_it_fits(state)
            yield name, reply

    def _outcome(self, name: str) -> Outcome:
        """A client's `begin` and `reply` need not work on a device. If they work only on the CPU, states stay there."""
        accelerator, instruction = self._accelerator, self._request.instructions[name]
        if not accelerator.holds_states:
            return self._answer(name, instruction, CPU)
        reply, state = self._answer(name, self._sent(instruction), accelerator.device)
        if isinstance(reply, Failure):
            reply, state = self._answer(name, instruction, CPU)
            accelerator.holds_states = isinstance(reply, Failure)
        return reply, state

    def _sent(self, value: Held) -> Held:
        return moved(value, self._accelerator.device, self._shared) if self._accelerator.holds_states else value

    def _where_it_fits(self, state: Snapshot) -> Snapshot:
        if not (self._accelerator.holds_states and state.tensors):
            return state
        self._bytes_on_device += state.nbytes
        fits = self._accelerator.has_room_for(self._bytes_on_device)
        return state if fits else replace(state, tensors=moved(state.tensors, CPU))
