"""Prepared rows, which client holds them, and one client's view of its own."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from fedsim.common.files import safe_name
from fedsim.common.floor import Floor
from fedsim.common.parts import tensors_sha256
from fedsim.common.randomness import keyed_globals, stream
from fedsim.data.batch import Batch
from fedsim.data.indices import Indices, stable_order
from fedsim.data.inputs import selected, stand_in
from fedsim.data.preprocessor import Preprocessor, TrainingDefaults
from fedsim.data.written import Written

SPLITS = "train", "validation", "test"


@dataclass(frozen=True)
class Rows:
    """A set of preprocessed rows: the inputs `x` and the targets `y`.

    `len(rows)` gives their number. A client gets its rows as `data.train`, `data.validation` and `data.test`.

    Args:
        x: The inputs, with the rows on the first axis.
        y: The targets. A class is an index into `Preprocessor.classes`, and a regression's target is standardised.
        written: The same rows as the user wrote them, for a client that sets `as_written`.

    Examples:
        >>> import numpy as np
        >>> import torch
        >>> import fedsim
        >>> rows = fedsim.Rows(torch.zeros(3, 2), torch.tensor([0, 1, 2]))
        >>> rows.select(np.array([2, 0])).y.tolist()
        [2, 0]
    """

    x: Tensor
    y: Tensor
    written: Written | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: Indices | Tensor, memory: Tensor | None = None) -> "Rows":
        """Copy some rows.

        Args:
            indices: The rows to take. Its axes become the leading axes of the result.
            memory: A tensor that the copied inputs may overwrite, to save an allocation.
        """
        index = torch.as_tensor(indices)
        flat = index.flatten() if self.y.is_cpu else index.flatten().to(self.y.device)
        x = torch.index_select(self.x, 0, flat, out=None if memory is None else memory.resize_(0))
        y = self.y.index_select(0, flat)
        if index.ndim != 1:
            x, y = x.unflatten(0, index.shape), y.unflatten(0, index.shape)
        return Rows(x, y, None if self.written is None else self.written.take(index.numpy()))

    def select(self, indices: Indices) -> "Rows":
        """Give the rows at these indices. Unlike `take`, it leaves inputs that are read on demand unread."""
        if (x := selected(self.x, indices)) is None:
            return self.take(indices)
        return Rows(x, self.y[torch.as_tensor(indices)], None if self.written is None else self.written.take(indices))

    @property
    def batch(self) -> Any:
        """The rows as one batch, in the form that a `Task` receives."""
        return Batch(self.x, self.y)

    @property
    def held(self) -> "Rows":
        """The part of the rows that is in memory. For a Dataset, that is each example's index and small labels."""
        return self

    def converted(self, convert: Callable[[Any], Any]) -> "Rows":
        """Apply a function, such as a move to a device, to the rows' tensors."""
        return replace(self, x=convert(self.x), y=convert(self.y))

    @property
    def cells(self) -> Written:
        """The rows as the user wrote them.

        Raises:
            LookupError: If the client has not set `as_written`.
        """
        if self.written is None:
            raise LookupError("the rows are not kept as written; set the client's `as_written` to a fedsim.AsWritten")
        return self.written


@dataclass(frozen=True)
class Dataset:
    train: Rows
    validation: Rows
    test: Rows
    preparation: Preprocessor
    augment: tuple[str, ...] = ()
    texts: dict[str, list[str]] = field(default_factory=dict)
    """Each text column of the training rows, as written."""
    fingerprint: str = ""
    """A digest of what the tensors do not show: the rows as written, or a sample of a Dataset's examples."""
    decisions: dict[str, list[str]] = field(default_factory=dict)
    """By a column's header, what was decided about it as the rows were read."""
    group: str | None = None
    """The column whose rows stay in one split, whether the scenario names it or it was found to repeat people."""
    defaults: TrainingDefaults | None = None
    """The training defaults of a table whose scenario states no learning rate."""
    subgroups: Indices = field(default_factory=lambda: np.empty((0, 0), np.int64))
    """For each test row, its group's index in each column of `preparation.subgroups`."""

    def subgroups_of(self, rows: Indices) -> Indices:
        return self.subgroups[rows] if self.subgroups.shape[1] else self.subgroups

    @property
    def splits(self) -> tuple[Rows, Rows, Rows]:
        return self.train, self.validation, self.test

    @property
    def classes(self) -> list[Any]:
        """The user's label for each class number; empty unless the task is classification."""
        return self.preparation.classes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's inputs."""
        return tuple(self.train.x.shape[1:] if self.train.held is self.train else self.preparation.shape)


class Roster(tuple[str, ...]):
    """The clients' names in order, as a tuple with constant-time lookup.

    Args:
        names: The names.

    Attributes:
        numbers: Each name's index.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(self)}

    def __contains__(self, name: object) -> bool:
        return name in self.numbers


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


class _Everything(Shares):
    def __init__(self, shares: Shares) -> None:
        self.owners, self.rows = shares.owners, np.sort(shares.rows)
        self.sizes = np.full_like(shares.sizes, len(self.rows))

    def of(self, number: int) -> Indices:
        return self.rows


class ClientData:
    """One client's data in one round: its name, its rows and its random streams.

    fedsim passes it to a client's hooks as `data`.

    Attributes:
        client: The client's name.
        round: The number of the round.
        augment: The image augmentations that `data.augment` asks for.
        floor: The disclosure floor, at a real site. Check it before sending a number about only some of the rows.
        step_limit: How many steps fit before the deadline, for a device that does only part of its work. Otherwise
            None.
    """

    floor = Floor()
    step_limit: int | None = None

    def __init__(self, client: str, round: int, partition: "Partition") -> None:
        self.client = client
        self.round = round
        self.augment = partition.dataset.augment
        self._partition = partition
        self._number = partition.clients.numbers[client]
        self._train_rows = partition.train.of(self._number)

    @cached_property
    def train(self) -> Rows:
        """The client's training rows."""
        pool, rows = self._located()
        return pool.select(rows)

    @cached_property
    def validation(self) -> Rows:
        """The client's validation rows. There may be none."""
        return self._partition.dataset.validation.select(self._partition.validation.of(self._number))

    @cached_property
    def test(self) -> Rows:
        """The client's test rows. There may be none."""
        return self._partition.dataset.test.select(self._partition.test.of(self._number))

    @property
    def subgroups(self) -> Indices:
        """For each test row, the index of its group in each column of `evaluate.subgroups`."""
        return self._partition.dataset.subgroups_of(self._partition.test.of(self._number))[: len(self.test)]

    @property
    def train_rows(self) -> int:
        """The number of training rows. Unlike `len(train)`, it does not gather them."""
        return len(self._train_rows)

    @property
    def place(self) -> int:
        """This client's index among all the clients, from 0."""
        return self._number

    @property
    def population(self) -> int:
        """The number of clients in the federation."""
        return len(self._partition.clients)

    @property
    def seed(self) -> int:
        """The scenario's seed, for random draws that must not depend on which client holds a row."""
        return self._partition.seed

    @property
    def judged(self) -> Rows:
        """The rows to evaluate on: `test`, or `train` if no client has test rows. A total never mixes the two."""
        return self.test if len(self._partition.dataset.test) else self.train

    def texts(self, column: str) -> list[str]:
        """Give the training rows' cells in a text column, as written."""
        texts = self._partition.dataset.texts[column]
        return [texts[row] for row in self._train_rows]

    def own_folder(self, folder: Path) -> Path:
        """Make the folder in which `export` should write this client's files.

        Args:
            folder: The folder that `export` was given.

        Returns:
            That folder if this is the only client, or else a subfolder named after the client.
        """
        own = folder if len(self._partition.clients) == 1 else folder / safe_name(self.client)
        own.mkdir(parents=True, exist_ok=True)
        return own

    def rng(self, purpose: str) -> np.random.Generator:
        """Make a random generator that depends only on the seed, the purpose, this client and this round.

        Args:
            purpose: Any name. Different names give independent streams.
        """
        return stream(self._partition.seed, purpose, self.client, self.round)

    def under_floor(self, floor: Floor) -> Self:
        """Copy this view, with the given disclosure floor."""
        view = copy.copy(self)
        view.floor = floor
        return view

    def without_splits(self, splits: Iterable[str]) -> Self:
        """Copy this view, with no rows in the named splits: `test`, `validation` or both."""
        view = copy.copy(self)
        vars(view).update({split: getattr(self, split).select(np.empty(0, np.int64)) for split in splits})
        return view

    def gathering_from(self, pool: Callable[[Rows], Rows]) -> Self:
        """Copy this view, with `train` taken from another copy of all the rows, such as one on a GPU."""
        if "train" in vars(self):  # a transform may have replaced them
            return self
        view, (rows, own) = copy.copy(self), self._located()
        view.train = pool(rows).select(own)
        return view

    def _train_source(self) -> tuple[Rows, Indices]:
        """As `_located`, unless `train` has been gathered, and so may have been changed or replaced."""
        return (self.train, np.arange(len(self.train))) if "train" in vars(self) else self._located()

    def _located(self) -> tuple[Rows, Indices]:
        """Where the training rows lie, so that a cohort can gather its batches without a copy for each client."""
        return self._partition.dataset.train, self._train_rows


class FederatedData(ABC):
    """The clients' names and sizes, and each one's rows on demand."""

    clients: Roster
    preparation: Preprocessor
    seed: int
    sizes: dict[str, Indices]
    """By split, each client's number of rows."""
    sample: Tensor
    """Two rows of inputs, which show a model their form. They mean nothing where the rows are read on demand."""
    defaults: TrainingDefaults | None = None
    group: str | None = None
    splits: tuple[Rows, ...] = ()
    """All the training, validation and test rows, if they are in this process."""

    @abstractmethod
    def data_of(self, client: str, round: int) -> ClientData: ...

    def facts(self) -> dict[str, Any]:
        """Describe the data, so that a resumed run can tell whether it has changed."""
        preparation, shape = self.preparation, list(self.sample.shape[1:])
        shape = preparation.shape if preparation.form else shape
        return {"task": preparation.task, "shape": shape, "classes": preparation.classes, "sha256": None}

    def sample_rows(self) -> Rows | None:
        """A real batch, for a model that zeros would not suit. One example twice is sure to collate."""
        if not (self.splits and self.preparation.form and self.preparation.has_rows):
            return None
        rows = self.splits[0].take(np.zeros(2, np.int64))
        with keyed_globals(0, "sample of examples"):
            rows.batch  # noqa: B018
        return rows

    def train_rows(self, client: str) -> int:
        return int(self.sizes["train"].item(self.clients.numbers[client]))

    def row_counts(self, client: str) -> tuple[int, ...]:
        return tuple(int(self.sizes[split][self.clients.numbers[client]]) for split in SPLITS)

    def chunks(self, cohort: Iterable[str], size: int) -> list[list[str]]:
        """The cohort in groups of like size. They fix the order of every sum, so no runtime makes its own."""
        ordered = sorted(cohort, key=lambda name: (-self.train_rows(name), self.clients.numbers[name]))
        count = math.ceil(len(ordered) / size)
        ends = [len(ordered) * number // count for number in range(1, count + 1)]  # even, so that no worker waits
        return [ordered[start:end] for start, end in pairwise([0, *ends])]


class FederationInfo(FederatedData):
    """What a deployment's server knows of the data: names, counts and preprocessing."""

    def __init__(
        self, preparation: Preprocessor, dtype: torch.dtype, rows: Mapping[str, Sequence[int]], seed: int
    ) -> None:
        """`rows` has each client's numbers of training, validation and test rows."""
        self.clients, self.preparation, self.seed = Roster(rows), preparation, seed
        self.sizes = dict(zip(SPLITS, np.array(list(rows.values()), np.int64).T, strict=True))
        self.sample = torch.zeros(2, *preparation.shape, dtype=dtype)

    def data_of(self, client: str, round: int) -> NoReturn:
        raise LookupError(f"the rows of {client} are at its site")


class Partition(FederatedData):
    """One dataset in this process, with an owner for each row."""

    def __init__(self, dataset: Dataset, clients: Sequence[str], owners: Sequence[Indices], seed: int) -> None:
        """`owners` gives the client number of each training, validation and test row."""
        self.clients, self.seed = Roster(clients), seed
        self._hold(dataset, *(Shares(part, len(clients)) for part in owners))

    def data_of(self, client: str, round: int) -> ClientData:
        return ClientData(client, round, self)

    def facts(self) -> dict[str, Any]:
        tensors = {"clients": torch.frombuffer(bytearray(repr(tuple(self.clients)).encode()), dtype=torch.uint8)}
        for split, rows, shares in zip(SPLITS, self.splits, (self.train, self.validation, self.test), strict=True):
            owners = torch.from_numpy(shares.owners)
            tensors |= {f"{split} x": stand_in(rows.held.x), f"{split} y": rows.held.y, f"{split} owners": owners}
        written = {"written": self.dataset.fingerprint} if self.dataset.fingerprint else {}
        return super().facts() | {"sha256": tensors_sha256(tensors)} | written

    def with_dataset(self, **changes: Any) -> Self:
        """Copy the partition with some fields of its dataset changed, and the same owners."""
        return copy.copy(self)._hold(replace(self.dataset, **changes), self.train, self.validation, self.test)

    def pooled(self) -> Self:
        """Each client has every client's training rows, and keeps its own validation and test rows."""
        return copy.copy(self)._hold(self.dataset, _Everything(self.train), self.validation, self.test)

    def shared(self) -> Self:
        """For clients that differ by what they see of a row. Each has all the rows of each split, in one order."""
        return copy.copy(self)._hold(self.dataset, *map(_Everything, (self.train, self.validation, self.test)))

    def _hold(self, dataset: Dataset, *shares: Shares) -> Self:
        self.dataset, self.preparation, self.defaults = dataset, dataset.preparation, dataset.defaults
        self.splits, self.sample, self.group = dataset.splits, dataset.train.held.x[[0, -1]], dataset.group
        self.train, self.validation, self.test = shares
        self.sizes = {split: own.sizes for split, own in zip(SPLITS, shares, strict=True)}
        return self
