"""Simulated clients that bend one class's row of their uploads towards features of their choice."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedsim import Round, SettingError
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array, leading, mix, normalise
from fedsim.toolkit.data import class_number
from fedsim.toolkit.options import Name

PoisonClients = Annotated[int, Field(ge=0, description="How many simulated clients poison their uploads.")]
PoisonStrength = Annotated[float, Field(ge=0, le=1, description="The trigger's share of a poisoned row.")]
PoisonClass = Annotated[Name | None, Field(description="The label whose row is poisoned. Default: the last.")]
_COMPARED = 128


@dataclass(frozen=True)
class Poisoning:
    clients: frozenset[str]
    strength: float
    row: int
    trigger: Array
    """Which features the clients want to look important."""

    @classmethod
    def of(cls, round: Round, layout: Layout, count: int, strength: float, label: str | None) -> "Poisoning":
        """The trigger is the top-left sixteenth of an image, 7 x 7 for MNIST, or the first sixteenth of the rest."""
        if count > len(round.clients):
            problem = f"it is {count}, but there are only {len(round.clients)} clients. Lower it."
            raise SettingError("strategy.poison_clients", problem)
        row = len(layout.classes) - 1 if label is None else class_number(layout.classes, label, "strategy.poison_class")
        trigger = np.zeros(layout.image or layout.count, bool)
        trigger[tuple(slice(max(side // (4 if layout.image else 16), 1)) for side in trigger.shape)] = True
        chosen = round.rng("poisoners").permutation(len(round.clients))[:count]
        return cls(frozenset(round.clients[number] for number in chosen.tolist()), strength, row, trigger.ravel())

    def poisoned(self, upload: Array) -> Array:
        """row <- (1 - s) row + s trigger."""
        table = normalise(upload, empty=0.0)
        table[self.row] = mix(table[self.row], normalise(self.trigger), self.strength)
        return table

    def harm(self, table: Array, clean: Array) -> dict[str, float]:
        """Compare with the table from honest uploads. Small data uses a sixth of its features, as 128 is of MNIST's."""
        count = min(_COMPARED, -(-len(self.trigger) // 6))
        shared = np.intersect1d(leading(table[self.row], count), leading(clean[self.row], count))
        return {"trigger_mass": table[self.row, self.trigger].sum(), "poison_damage": 1 - len(shared) / count}
