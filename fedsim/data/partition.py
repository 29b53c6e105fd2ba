"""Which client holds which prepared rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from fedsim.data.preparation import Preparation, TrainingDefaults
from fedsim.data.rows import ClientData, Dataset, Indices, Rows, stable_order
from fedsim.roster import Roster


class Shares:
    """Row numbers grouped by owner, in flat arrays however many clients there are. A negative owner is nobody."""

    def __init__(self, owners: Indices, clients: int) -> None:
        self.owners = owners
        strangers = np.count_nonzero(owners < 0)
        self.sizes = np.bincount(owners[owners >= 0] if strangers else owners, minlength=clients)
        self.rows = stable_order(owners)[strangers:]
        self._edges = np.concatenate([[0], np.cumsum(self.sizes)])

    def of(self, number: int) -> Indices:
        return self.rows[self._edges.item(number) : self._edges.item(number + 1)]

    def of_several(self, first: int, end: int) -> Indices:
        return self.rows[self._edges.item(first) : self._edges.item(end)]

    def runs(self, most_rows: int) -> Iterator[tuple[int, int]]:
        """Ranges of clients that have at most so many rows together, unless a range is one client."""
        ends, first = np.cumsum(self.sizes.clip(min=1)), 0
        while first < len(ends):
            end = max(int(np.searchsorted(ends, (ends[first - 1] if first else 0) + most_rows, "right")), first + 1)
            yield first, end
            first = end


class Partition:
    is_remote = False
    """Whether the rows are at real sites, so that only their counts are known here."""

    def __init__(self, dataset: Dataset, clients: Sequence[str], owners: Sequence[Indices], seed: int) -> None:
        """`owners` gives the client number of each training, validation and test row."""
        self.dataset = dataset
        self.seed = seed
        self.clients = Roster(clients)
        self.train, self.validation, self.test = (Shares(part, len(clients)) for part in owners)

    def train_rows(self, client: str) -> int:
        return int(self.train.sizes.item(self.clients.numbers[client]))

    def validation_rows(self, client: str) -> int:
        return int(self.validation.sizes[self.clients.numbers[client]])

    def test_rows(self, client: str) -> int:
        return int(self.test.sizes[self.clients.numbers[client]])

    def row_counts(self, client: str) -> tuple[int, int, int]:
        return self.train_rows(client), self.validation_rows(client), self.test_rows(client)

    def data_of(self, client: str, round: int) -> ClientData:
        return ClientData(client, round, self)


class Census(Partition):
    """What a deployment's server knows of the data. Its dataset has two blank rows, which show a model their form."""

    is_remote = True

    def __init__(
        self,
        preparation: Preparation,
        dtype: torch.dtype,
        rows: Mapping[str, Sequence[int]],
        seed: int,
        defaults: TrainingDefaults | None = None,
    ) -> None:
        """`rows` has each client's numbers of training, validation and test rows."""
        blank = Rows(torch.zeros(2, *preparation.shape, dtype=dtype), torch.zeros(2, dtype=torch.int64))
        none = blank.take(nobody := np.empty(0, np.int64))
        super().__init__(Dataset(blank, none, none, preparation, defaults=defaults), list(rows), [nobody] * 3, seed)
        self.train.sizes, self.validation.sizes, self.test.sizes = np.array(list(rows.values()), np.int64).T
