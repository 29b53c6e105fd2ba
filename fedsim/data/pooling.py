"""Partitions in which each client has every client's rows."""

import copy

import numpy as np

from fedsim.data.partition import Partition, Shares
from fedsim.data.rows import Indices


class _Everything(Shares):
    def __init__(self, shares: Shares) -> None:
        self.owners, self.rows = shares.owners, np.sort(shares.rows)
        self.sizes = np.full_like(shares.sizes, len(self.rows))

    def of(self, number: int) -> Indices:
        return self.rows


def pooled(partition: Partition) -> Partition:
    """Each client keeps its own test and validation rows, and none of those are trained on."""
    view = copy.copy(partition)
    view.train = _Everything(partition.train)
    return view


def shared(partition: Partition) -> Partition:
    """For clients that differ by what they see of a row. Each has all the rows of each side, in one order."""
    view = pooled(partition)
    view.validation, view.test = _Everything(partition.validation), _Everything(partition.test)
    return view
