"""The rows that no training client holds: the server's share, and all those of the unseen clients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedsim.common.csv_text import Columns
from fedsim.common.errors import SettingError
from fedsim.common.randomness import stream
from fedsim.data.assignment import SERVER, TEST, VALIDATION, Assignment
from fedsim.data.examples import LazyRows
from fedsim.data.federated import SPLITS, Partition, Rows
from fedsim.data.indices import Indices
from fedsim.data.table import ABSENT
from fedsim.scenario.schema import Settings

_THE_SERVER = -2
"""The owner of the server's rows. Like any negative number, it is not a client."""


@dataclass(frozen=True)
class Unseen:
    """The clients that never train. They are no part of the federation, so no strategy can choose one."""

    partition: Partition
    indices: Indices
    """Their indices among all the clients of the partition."""

    def columns(self) -> Columns:
        """Give the columns of unseen.csv."""
        sizes = self.partition.sizes
        return {"client": self.partition.clients, "train_rows": sizes["train"], "test_rows": sizes["test"]}


class SetAside:
    """These rows are prepared as validation rows, to which nothing is fitted, and are then taken out again."""

    def __init__(self, assignment: Assignment, settings: Settings) -> None:
        self._is_unseen = _choose(len(assignment.clients), settings.evaluate.unseen, settings.seed)
        self.assignment = assignment
        """The one to prepare."""
        if self._is_unseen.any() or (assignment.splits == SERVER).any():
            splits, owners = assignment.splits.copy(), assignment.owners.copy()
            # An unseen site gives the server no share, or its rows would reach the model that way.
            splits[np.append(self._is_unseen, False)[owners] & (splits != TEST)] = VALIDATION
            owners[splits == SERVER], splits[splits == SERVER] = _THE_SERVER, VALIDATION
            self.assignment = replace(assignment, splits=splits, owners=owners)

    def take_from(self, prepared: Partition) -> tuple[Partition, Unseen | None, Rows | None]:
        """The federation, the unseen clients and the server's rows."""
        dataset, is_unseen = prepared.dataset, self._is_unseen
        at_server = np.flatnonzero(prepared.validation.owners == _THE_SERVER)
        server = dataset.validation.select(at_server) if len(at_server) else None
        if not (server or is_unseen.any()):
            return prepared, None, None
        seen = part_of(prepared, ~is_unseen, SPLITS, with_strangers=True)
        if not is_unseen.any():
            return seen, None, server
        # An unseen client has no use for validation rows, so all that it was prepared with become its training rows.
        unseen = part_of(prepared, is_unseen, ("validation", "train", "test"), with_strangers=False)
        if not unseen.dataset.test:
            raise SettingError("evaluate.unseen", "those clients have no test rows to evaluate on. Raise data.test.")
        return seen, Unseen(unseen, np.flatnonzero(is_unseen)), server


def part_of(whole: Partition, is_member: NDArray[np.bool_], splits: Sequence[str], with_strangers: bool) -> Partition:
    """Some clients, with their rows of these splits. A stranger is a held-out row that is no client's."""
    numbers, rows, owners = np.append(np.cumsum(is_member) - 1, ABSENT), {}, []
    for new, old in zip(SPLITS, splits, strict=True):
        pool, holders = getattr(whole.dataset, old), getattr(whole, old).owners
        kept = np.flatnonzero(np.isin(holders, np.flatnonzero(is_member)) | ((holders == ABSENT) & with_strangers))
        rows[new] = pool if len(kept) == len(pool) else pool.select(kept)
        owners.append(numbers[holders[kept]])
    texts = whole.dataset.texts if rows["train"] is whole.dataset.train else {}
    if isinstance(lazy := rows["train"], LazyRows):
        rows["train"] = LazyRows(lazy.held, lazy.examples, is_training=True)
    dataset = replace(whole.dataset, texts=texts, subgroups=whole.dataset.subgroups_of(kept), **rows)
    return Partition(dataset, list(compress(whole.clients, is_member)), owners, whole.seed)


def _choose(clients: int, share: float, seed: int) -> NDArray[np.bool_]:
    """A larger share adds to the same clients."""
    is_unseen, count = np.zeros(clients, bool), int(share * clients + 0.5)
    if not share:
        return is_unseen
    if not 0 < count < clients:
        problem = "all of them. Lower it" if count else "none of them. Raise it"
        raise SettingError("evaluate.unseen", f"{share:g} of {clients} clients is {problem}, or have more clients.")
    is_unseen[stream(seed, "unseen clients").permutation(clients)[:count]] = True
    return is_unseen
