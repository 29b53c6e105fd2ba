"""Methods whose clients first train alone, so that their B matrices show who is like whom."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from fedsim import WEIGHTS, Part, Parts, Round, SettingError, Step, SteppedStrategy, Steps, Weights
from fedsim.clients.adapters import adapters_of
from fedsim.strategies.lora.uploads import UploadStrategy, instruction
from fedsim.toolkit.options import suggest
from fedsim.toolkit.pretrained import B

WarmUp = Annotated[
    NonNegativeInt, Field(description="Rounds in which each client trains alone. They count in `rounds`.")
]
EqualSteps = Annotated[bool, Field(description="Give all clients the same number of warm-up steps.")]
Joins = Annotated[
    dict[str, PositiveInt] | None, Field(description="For each late client, the round in which it joins.")
]


class WarmUpStrategy(SteppedStrategy, UploadStrategy):
    """Distances are fair only between clients that have warmed up for equally long.

    With every client in every round, the warm-up is one round of training a round. Otherwise a client does all of
    it at its first turn. Whoever has not done so when the groups are formed is placed on arrival.
    """

    def __init__(self, warmup: int, equal_steps: bool, joins: dict[str, int]) -> None:
        self.warmup, self.equal_steps, self.joins = warmup, equal_steps, joins

    @abstractmethod
    def form_groups(self, round: Round) -> None:
        """Group `members`."""

    @abstractmethod
    def place(self, round: Round) -> None:
        """Put the last of `members` into the groups."""

    @abstractmethod
    def instruct_member(self, round: Round, member: int) -> Parts: ...

    def setup(self, round: Round) -> None:
        super().setup(round)
        for name in self.joins.keys() - set(round.clients):
            raise SettingError("strategy.joins", f"there is no client {name!r}. {suggest(name, round.clients[:40])}")
        founders = [client for client in round.clients if self.joins.get(client, 1) == 1]
        if not founders:
            raise SettingError("strategy.joins", "every client joins late. Leave at least one out.")
        matrices = adapters_of(round.model).matrices
        self._blocks = sorted({matrix.block or 0 for matrix in matrices})
        self._matrices = [[matrix.name for matrix in matrices if matrix.block == block] for block in self._blocks]
        self._is_gradual = round.clients_per_round == len(round.clients)
        self.members: list[str] = []
        self.founders = 0
        """How many of them the groups were formed from."""
        self.warm: dict[str, Weights] = {}
        """Each client's B at the end of its warm-up."""
        if not self.warmup:
            self._admit(round, founders)

    def select(self, round: Round) -> Sequence[str]:
        present = [client for client in round.clients if self.joins.get(client, 1) <= round.number]
        if self.members and len(present) == len(round.clients):
            return super().select(round)
        drawn = [present[index] for index in round.rng("select").permutation(len(present))]
        if not self.members:
            drawn.sort(key=self.warm.__contains__)
        chosen = set(drawn[: round.clients_per_round])
        return [client for client in present if client in chosen]

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return UploadStrategy.instruct_evaluation(self, round, client)

    def echoed(self) -> Weights:
        """Tensors that members send back, and that a client which is still warming up does not have."""
        return {}

    def steps(self, round: Round) -> Steps:
        if self._is_gradual and round.number < self.warmup:
            yield Step(instruction({}, {}, send=[], warm_to=round.number, equal_steps=self.equal_steps), {})
            return None
        warm_up = instruction(self.echoed(), {}, send=self.send(), warm_to=self.warmup, equal_steps=self.equal_steps)

        def instruct(client: str) -> Parts:
            return self.instruct_member(round, self.members.index(client)) if client in self.members else warm_up

        updates = yield Step(instruct, {WEIGHTS: Part(self._start | self.echoed())})
        self.keep_uploads(updates, instruct)
        self._admit(round, [client for client in updates.clients if client not in self.warm])
        return None

    def features(self) -> list[NDArray[np.float64]]:
        """For each block, a row for each member: its flattened B matrices after the warm-up."""
        return [
            np.stack(
                [
                    torch.cat([self.warm[client][name + B].flatten() for name in names]).double()
                    for client in self.members
                ]
            )
            for names in self._matrices
        ]

    def _admit(self, round: Round, arrivals: list[str]) -> None:
        for client in arrivals:
            upload = self.uploads.get(client, self._start)
            self.warm[client] = {name: tensor for name, tensor in upload.items() if name.endswith(B)}
            if self.members:
                self.members.append(client)
                self.place(round)
        if not self.members and (round.number >= self.warmup or len(self.warm) == len(round.clients)):
            self.members = [client for client in round.clients if client in self.warm]
            self.founders = len(self.members)
            self.form_groups(round)
        if len(self.members) == len(round.clients):  # nobody is left to place
            self.warm = {client: {} for client in self.members}
