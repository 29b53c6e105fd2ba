"""Power-of-choice: Cho, Wang and Joshi 2022 (arXiv:2010.01243), section 4."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field

from fedsim import Answer, Part, Round, Strategy
from fedsim.clients.losses import LOSS, answer_loss
from fedsim.strategies.selection.by_size import BySize, draw_by_size
from fedsim.toolkit.options import Count

_TOPIC = "current loss"


class PowerOfChoice(BySize):
    """Draws candidates by size, asks each for the current model's loss on its rows, and keeps the highest."""

    queries: Mapping[str, Answer] = {_TOPIC: answer_loss}
    reads_each_later = True

    def __init__(
        self,
        base: Strategy,
        candidates: Annotated[
            Count | None,
            Field(description="How many clients are asked for their loss. Default: twice `clients_per_round`."),
        ] = None,
    ) -> None:
        super().__init__(base)
        self.candidates = candidates

    def setup(self, round: Round) -> None:
        super().setup(round)
        if not round.weights or self.uses_topology:
            raise ValueError(
                "power-of-choice asks for the loss of a global model, and there is none. Remove `selection`"
            )
        if self.candidates and self.candidates < round.clients_per_round:
            raise ValueError(f"selection.candidates is under the {round.clients_per_round} clients a round. Raise it")
        self.ratio = self.candidates / round.clients_per_round if self.candidates else 2.0

    def select(self, round: Round) -> Sequence[str]:
        wanted = round.clients_per_round  # devices can make it more or less than the scenario's
        drawn = draw_by_size(round, int(self.ratio * wanted + 0.5))
        if len(drawn) <= wanted:
            return round.named(drawn)
        instructions = {client: self.instruct(round, client) for client in round.named(drawn)}
        answers = round.ask(_TOPIC, instructions, {LOSS: Part(torch.zeros((), dtype=torch.float64))})
        losses = answers.part(LOSS).each()
        usual = torch.stack([*losses.values()]).mean() if losses else 0.0
        losses |= dict.fromkeys(answers.too_small, usual)  # or a small site would never train
        ranked = sorted(drawn, key=lambda index: -float(losses.get(round.clients[index], -torch.inf)))
        return round.named(ranked[:wanted])
