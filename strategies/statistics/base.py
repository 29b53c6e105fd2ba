"""What the statistics share: every site takes part in every step, and the server reads only totals."""

from collections.abc import Generator, Mapping
from typing import Any

import torch

from fedsim import Client, Part, Parts, Round, SettingError, Step, SteppedStrategy, Updates
from fedsim.clients.statistics.base import STEP, SUMS, Floats, SummingClient

Totals = dict[str, Floats]
Shapes = Mapping[str, tuple[int, ...]]


class PooledStatistic(SteppedStrategy):
    """A method on a table's own columns, whose sites are `SummingClient`s."""

    pools_sums = True

    def defaults(self) -> dict[str, Any]:
        return {"data.normalize": False, "runtime.precision": "float64"}

    def setup(self, round: Round) -> None:
        if round.model is None or not all(feature.is_raw for feature in round.model.preparation.features):
            raise SettingError("data.normalize", "this method reads a table's columns as they are written. Remove it.")
        preparation = round.model.preparation
        if preparation.shape != [len(preparation.features)]:
            raise SettingError("data.source", "this method needs a table with named columns. Name one, such as a CSV.")

    def equip(self, client: Client, round: Round) -> None:
        assert isinstance(client, SummingClient)
        client.min_count, client.sends_in_the_clear = round.floor.min_count, round.sees_each_site

    def total(self, step: str, instruction: Parts, shapes: Shapes) -> Generator[Step, Updates, Totals]:
        """One step, as `totals = yield from self.total(...)`. `shapes` names the sums that each site sends."""
        like = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        updates = yield Step({STEP: step} | instruction, {SUMS: Part(like, "sum", weighted=False)})
        return {name: total.numpy() for name, total in updates.part(SUMS).sum().items()}
