"""Prepared rows, and one client's view of them."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.files import safe_name
from fedsim.floor import Floor
from fedsim.randomness import stream

if TYPE_CHECKING:
    from fedsim.data.partition import Partition
    from fedsim.data.preparation import Preparation, TrainingDefaults
    from fedsim.data.written import Written

Indices = NDArray[np.int64]


def stable_order(keys: NDArray[Any]) -> Indices:
    """A stable argsort. numpy sorts 16-bit keys by radix, several times as fast, and most keys here are that small."""
    is_small = keys.dtype.kind in "iu" and len(keys) and keys.min() >= -(2**15) and keys.max() < 2**15
    return np.argsort(keys.astype(np.int16) if is_small else keys, kind="stable")


@dataclass(frozen=True)
class Rows:
    """Inputs `x` and targets `y`, with the rows on the first axis. A class is a number; a regression's is scaled."""

    x: Tensor
    y: Tensor
    written: "Written | None" = None
    """The same rows as the user wrote them, for a client that has `as_written`."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: Indices | Tensor, memory: Tensor | None = None) -> "Rows":
        """A copy of some rows, whose inputs may overwrite `memory`. The axes of `indices` become the leading axes."""
        index = torch.as_tensor(indices)
        places = index.flatten()
        inputs = torch.index_select(self.x, 0, places, out=None if memory is None else memory.resize_(0))
        x, y = (values.unflatten(0, index.shape) for values in (inputs, self.y.index_select(0, places)))
        return Rows(x, y, None if self.written is None else self.written.take(index.numpy()))

    @property
    def cells(self) -> "Written":
        """`written`, for a client that has asked for it."""
        if self.written is None:
            raise LookupError("the rows are not kept as written; set the client's `as_written` to a fedsim.AsWritten")
        return self.written


@dataclass(frozen=True)
class Dataset:
    train: Rows
    validation: Rows
    test: Rows
    preparation: "Preparation"
    augment: tuple[str, ...] = ()
    texts: dict[str, list[str]] = field(default_factory=dict)
    """Each text column of the training rows, as written."""
    fingerprint: str = ""
    """Of the rows' `written`."""
    decisions: dict[str, list[str]] = field(default_factory=dict)
    """By a column's header, what was decided about it as the rows were read."""
    group: str | None = None
    """The column whose rows stay in one split, whether the scenario names it or it was found to repeat people."""
    defaults: "TrainingDefaults | None" = None
    """For a table whose scenario states no learning rate."""

    @property
    def sides(self) -> tuple[Rows, Rows, Rows]:
        return self.train, self.validation, self.test

    @property
    def classes(self) -> list[Any]:
        """The user's label for each class number; empty unless the task is classification."""
        return self.preparation.classes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's inputs."""
        return tuple(self.train.x.shape[1:])


class ClientData:
    """One client's view of one round: its name, its rows and its random streams."""

    floor = Floor()
    """At a real site, the disclosure floor. Ask it before sending a number about only some of the rows."""

    def __init__(self, client: str, round: int, partition: "Partition") -> None:
        self.client = client
        self.round = round
        self.augment = partition.dataset.augment
        self._partition = partition
        self._number = partition.clients.numbers[client]
        self._train_rows = partition.train.of(self._number)

    @cached_property
    def train(self) -> Rows:
        pool, rows = self._located()
        return pool.take(rows)

    @cached_property
    def validation(self) -> Rows:
        return self._partition.dataset.validation.take(self._partition.validation.of(self._number))

    @cached_property
    def test(self) -> Rows:
        return self._partition.dataset.test.take(self._partition.test.of(self._number))

    @property
    def place(self) -> int:
        """This client's place among all the clients, from 0."""
        return self._number

    @property
    def seed(self) -> int:
        """The scenario's, for draws that must not depend on which client holds a row."""
        return self._partition.seed

    @property
    def judged(self) -> Rows:
        """`test`, or `train` where no client has test rows. So no total over clients mixes the two."""
        return self.test if len(self._partition.dataset.test) else self.train

    def texts(self, column: str) -> list[str]:
        """A text column of `train`, as written."""
        texts = self._partition.dataset.texts[column]
        return [texts[row] for row in self._train_rows]

    def own_folder(self, folder: Path) -> Path:
        """Where `export` writes this client's files: `folder` if it is the only client, or else a folder inside it."""
        own = folder if len(self._partition.clients) == 1 else folder / safe_name(self.client)
        own.mkdir(parents=True, exist_ok=True)
        return own

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose, this client and this round."""
        return stream(self._partition.seed, purpose, self.client, self.round)

    def under_floor(self, floor: Floor) -> Self:
        """The same view at a site with this floor."""
        view = copy.copy(self)
        view.floor = floor
        return view

    def without_splits(self, splits: Iterable[str]) -> Self:
        """A view in which `test`, `validation` or both have no rows."""
        view = copy.copy(self)
        vars(view).update({split: getattr(self, split).take(np.empty(0, np.int64)) for split in splits})
        return view

    def _located(self) -> tuple[Rows, Indices]:
        """Where the training rows lie, so that a cohort can gather its batches without a copy for each client."""
        return self._partition.dataset.train, self._train_rows
