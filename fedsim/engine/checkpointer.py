"""Keeping a run resumable: what the last whole round left, and when that reaches the disk."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from fedsim.common.parts import Weights
from fedsim.core.round import Round
from fedsim.runtimes.federation import Federation
from fedsim.store.checkpoint import ClientStates, ServerState
from fedsim.store.codec import Snapshot
from fedsim.store.folder import ROUNDS, RunFolder

logger = logging.getLogger("fedsim")

_WORK_PER_CHECKPOINT = 100
"""Rounds run for this many times the cost of the last checkpoint before the next one is written."""

# Settings, not state: the constructor makes them again.
_REBUILT = (FunctionType, BuiltinFunctionType, MethodType, type, PurePath, logging.Logger)


class Checkpointer:
    """`state`, the clients' accepted states and the history always describe the same whole round."""

    def __init__(self, federation: Federation, folder: RunFolder, state: ServerState | None, is_eager: bool) -> None:
        """Without a `state`, the run is new. With `is_eager`, it saves every round."""
        self._federation, self._saves_every_round = federation, is_eager
        self._warned: set[str] = set()
        self.state = state = state or self._first_state()
        folder.begin(federation.identity, state)
        self.states = ClientStates(folder.checkpoint, federation.settings.runtime.state_memory_mb * 1e6)
        self.scratch_folder = folder.checkpoint.path.parent
        """For files that pass memory. The system's own temporary folder may itself be in memory."""
        self._folder = folder
        self._saved_round = state.round
        self._due = 0.0
        self._is_whole = True

    def after(self, round: Round, weights: Weights, clock: dict[str, Any]) -> ServerState:
        """The state that a round has led to."""
        state = replace(self.state, round=round.number, weights=weights, stopped=round.stopped, clock=clock)
        awaits_update = state.awaits_update and weights is round.weights
        return self._with_attributes(replace(state, metrics=state.metrics | round.metrics, awaits_update=awaits_update))

    def commit(self, state: ServerState, record: dict[str, Any]) -> None:
        with uninterrupted():
            self._is_whole = False
            self.states.accept()
            line = json.dumps(record, allow_nan=False) + "\n"
            self._folder.checkpoint.append_history(record["round"], line)
            with (self._folder.path / ROUNDS).open("ab") as file:
                file.write(line.encode())
            self.state = state
            self._is_whole = True
        if self._saves_every_round or time.monotonic() >= self._due:
            self.save()

    def revise(self, state: ServerState) -> None:
        """Replace the state of the round that has been closed, also on the disk."""
        if state is not self.state:
            self.state, self._saved_round = state, -1
            self.save()

    def save(self) -> None:
        if self._saved_round == self.state.round:
            return
        started = time.monotonic()
        with uninterrupted():
            self._is_whole = False
            self.states.save()
            self.state.write(self._folder.checkpoint)
            self._folder.checkpoint.commit()
            self._saved_round = self.state.round
            self._is_whole = True
        self._due = time.monotonic() + _WORK_PER_CHECKPOINT * (time.monotonic() - started)

    def salvage(self) -> None:
        """After a failure, save the last whole round. Where writing is what failed, go back to the checkpoint."""
        self._is_whole &= self.states.is_intact
        try:
            if self._is_whole:
                self.save()
        finally:
            if not self._is_whole:
                self._folder.checkpoint.rollback()
                self.state = ServerState.read(self._folder.checkpoint)

    def _first_state(self) -> ServerState:
        """A client with its own `work` may only use the model, and a rate of 0 asks for no more than an evaluation."""
        federation, spec = self._federation, self._federation.spec
        is_trained = spec.is_one_model and bool(federation.client.model.parameters) and "work" not in spec.client_hooks
        awaits_update = is_trained and federation.settings.train.lr > 0
        return self._with_attributes(ServerState(0, federation.initial_weights(), awaits_update=awaits_update))

    def _with_attributes(self, state: ServerState) -> ServerState:
        """Copies, which the next round cannot spoil if it ends half-way."""
        of_transforms = {
            f"{transform.name}/{name}": value
            for transform in self._federation.transforms
            for name, value in transform.state_dict().items()
        }
        strategy = self._snapshots("strategy", self._federation.strategy.state_dict())
        return replace(state, strategy=strategy, transforms=self._snapshots("transform", of_transforms))

    def _snapshots(self, owner: str, attributes: dict[str, Any]) -> dict[str, Snapshot]:
        snapshots = {}
        for name, value in attributes.items():
            try:
                snapshots[name] = Snapshot.of(value)
            except TypeError as error:
                if name not in self._warned and not isinstance(value, _REBUILT):
                    self._warned.add(name)
                    message = "The %s's %r is not checkpointed, so --resume would start it afresh: %s. %s"
                    logger.warning(message, owner, name, error, "Or override state_dict and load_state_dict.")
        return snapshots


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # signals reach only the main thread
        yield
        return
    held: list[int] = []
    stops = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    handlers = {}
    try:
        for number in stops:
            handlers[number] = signal.signal(number, lambda received, frame: held.append(received))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
