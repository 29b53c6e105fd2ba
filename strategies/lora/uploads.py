"""What the personalised LoRA methods share: each client's last upload, and means over groups of clients."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from fedsim import WEIGHTS, Part, Parts, Round, Strategy, Updates, Weights
from fedsim.clients.adapters import FROZEN, TASK, adapters_of
from fedsim.toolkit.pretrained import A, B


def mean_of(uploads: Sequence[Weights], names: Iterable[str]) -> Weights:
    """Each factor's own unweighted mean, which is not the mean of the products BA."""
    return {name: torch.stack([upload[name] for upload in uploads]).mean(dim=0) for name in names}


def instruction(weights: Weights, frozen: Weights, **task: Any) -> Parts:
    return {name: part for name, part in {WEIGHTS: weights, FROZEN: frozen}.items() if part} | {TASK: task}


class UploadStrategy(Strategy):
    """Keeps each client's last upload, which stands in for it while it is absent. A shared head is averaged."""

    client = "adapter"
    not_checkpointed = ("_*",)
    personalised = True
    has_global_model = False
    factors: tuple[str, ...] = (A, B)
    """Which of an adapter's tensors are sent."""

    def setup(self, round: Round) -> None:
        adapters = adapters_of(round.model)
        assert round.model is not None
        start = round.model.initial_weights()
        self._head = [name for name in adapters.head_names if name in start and name not in adapters.private]
        self._start = {name: t for name, t in start.items() if name.endswith(self.factors) or name in self._head}
        self._factors = [name for name in self._start if name not in self._head]
        self._made: dict[Hashable, Weights] = {}
        self.uploads: dict[str, Weights] = {}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        """A client that has trained has its model already."""
        sent = {TASK: {}} if client in self.uploads else self.instruct(round, client)
        return sent | {TASK: sent[TASK] | {"evaluate": True}}

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(self._start)}

    def aggregate(self, updates: Updates) -> Weights | None:
        self.keep_uploads(updates, partial(self.instruct, updates.round))
        return None

    def keep_uploads(self, updates: Updates, instruct: Callable[[str], Parts]) -> None:
        """An update is measured from what the client was sent, so a tensor that it was not sent arrives whole."""
        sent = {client: instruct(client).get(WEIGHTS, {}) for client in updates.clients}
        for client, update in updates.part(WEIGHTS).each().items():
            self.uploads[client] = {name: change + sent[client].get(name, 0) for name, change in update.items()}
        self._made.clear()

    def send(self) -> list[str]:
        return [*self.factors, *self._head]

    def mean(self, clients: Iterable[str], names: Iterable[str]) -> Weights:
        """Average the uploads of these clients, in a fixed order. Before any upload, return the starting weights."""
        return mean_of([self.uploads[name] for name in sorted(clients) if name in self.uploads] or [self._start], names)

    def shared_head(self) -> Weights:
        return self.once("head", lambda: self.mean(self.uploads, self._head))

    def once(self, key: Hashable, make: Callable[[], Weights]) -> Weights:
        """Tensors that several clients are sent are made, and held, once a round."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
