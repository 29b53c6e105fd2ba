"""A partition in which whoever trains has every client's training rows."""

import copy

import numpy as np

from fedsim.data.partition import Partition, Shares
from fedsim.data.rows import Indices


class _Everything(Shares):
    def __init__(self, shares: Shares) -> None:
        self.rows = np.sort(shares.rows)
        self.sizes = np.full_like(shares.sizes, len(self.rows))

    def of(self, number: int) -> Indices:
        return self.rows


def pooled(partition: Partition) -> Partition:
    """Each client keeps its own test and validation rows, and none of those are trained on."""
    view = copy.copy(partition)
    view.train = _Everything(partition.train)
    return view
