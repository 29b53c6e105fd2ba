"""A site's events and censorings, for survival curves."""

from collections.abc import Mapping

import numpy as np

from fedsim import ClientData, Floor, Parts
from fedsim.clients.statistics.base import Floats, Objection, SummingClient, in_groups

TIME = "time"


def times_of(group: int, had_event: bool) -> str:
    return f"{'events' if had_event else 'censorings'} of group {group}"


class EventCountsClient(SummingClient):
    """Counts the events and censorings between the edges that the server sends."""

    default_model = "none"
    reply_description = "for each group, its counts of events and censorings on a grid of times"
    by: int | None = None
    """The index of the column whose categories are the groups."""

    def objection(self, instruction: Parts, data: ClientData, floor: Floor) -> Objection | None:
        """Times can be coarsened, but not if a group has only a few events or censorings in all."""
        sizes = np.array([len(times) for times in self._times(data).values()])
        return Objection.RARE_CELL if floor.are_rare(sizes).any() else None

    def columns_to_bin(self, data: ClientData) -> Mapping[str, Floats]:
        floor = self.floor_of_sums(data)
        times = {name: in_groups(own, floor, "its times") for name, own in self._times(data).items()}
        return times | {TIME: np.concatenate(list(times.values()))}

    def _times(self, data: ClientData) -> dict[str, Floats]:
        time, event = data.train.y.double().numpy().T
        groups = np.zeros(len(time)) if self.by is None else data.train.x[:, self.by].numpy()
        count = 1 if self.by is None else len(self.model.preparation.features[self.by].categories)
        return {
            times_of(group, had_event): time[(groups == group) & (event == had_event)]
            for group in range(count)
            for had_event in (True, False)
        }
