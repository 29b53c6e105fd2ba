"""Rows that pass through the user's own code each time they are used: a Dataset, a transform, a collate function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from fedsim.common.randomness import forward_pass
from fedsim.data.batch import Batch, inputs_of, map_batch, target_of
from fedsim.data.federated import Rows
from fedsim.data.indices import Indices


@dataclass(frozen=True)
class Examples:
    """How held rows become a batch."""

    dtype: torch.dtype
    datasets: Sequence[Any] = ()
    """The user's Datasets. If there are any, a held row's `x` is a Dataset's number and an index in it."""
    transform: Callable[[Any, bool], Any] | None = None
    """It takes an example, and whether that is for training."""
    collate: Callable[[list[Any]], Any] | None = None
    label: str | None = None
    """The key of a dict's target."""
    scalar_target: torch.dtype | None = None
    """The type that the task needs, if it has one number for each example."""
    fallback_reason: str | None = None
    """Why the batches of several clients cannot be read as one."""

    @property
    def has_own_code(self) -> bool:
        return bool(self.datasets or self.transform or self.collate)

    def example(self, x: Tensor, y: Tensor, is_training: bool) -> Any:
        with forward_pass():  # so that a real site draws what its simulation does
            example = self.datasets[int(x[0])][int(x[1])] if self.datasets else (x.clone(), y.clone())
            return self._transformed(example, is_training)

    def collated(self, examples: list[Any]) -> Any:
        with forward_pass():
            return map_batch(self.in_precision, (self.collate or default_collate)(examples))

    def read(self, held: Rows, is_training: bool) -> Any:
        """The collated examples."""
        if not (self.transform or self.collate) and (columns := self._columns(held)):
            return [self.in_precision(column) for column in columns]
        if self.datasets:
            examples = (self.datasets[dataset][index] for dataset, index in held.x[:].tolist())
        else:
            examples = ((x.clone(), y.clone()) for x, y in zip(held.x[:], held.y, strict=True))
        with forward_pass():
            return self.collated([self._transformed(example, is_training) for example in examples])

    def _columns(self, held: Rows) -> list[Tensor] | None:
        """The fields of a TensorDataset's examples, each in one call. A subclass may have code to run for each."""
        pairs = held.x[:].tolist() if self.datasets else []
        if len(numbers := {number for number, _ in pairs}) != 1:
            return None
        dataset, indices = self.datasets[numbers.pop()], [index for _, index in pairs]
        while type(dataset) is Subset:
            indices = [int(dataset.indices[index]) for index in indices]
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or min(indices) < 0:
            return None
        if not all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in dataset.tensors):
            return None
        index = torch.from_numpy(np.array(indices))
        return [tensor.index_select(0, index.to(tensor.device)).contiguous() for tensor in dataset.tensors]

    def _transformed(self, example: Any, is_training: bool) -> Any:
        return self.transform(example, is_training) if self.transform else example

    def in_precision(self, leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor) and leaf.dtype in (torch.float32, torch.float64)
        return leaf.to(self.dtype) if is_float and leaf.dtype != self.dtype else leaf


class LazyRows(Rows):
    """It reads its examples when `batch`, `x` or `y` is first used. Whatever is taken from it reads them afresh."""

    def __init__(
        self, held: Rows, examples: Examples, is_training: bool, convert: Callable[[Any], Any] | None = None
    ) -> None:
        self._held, self.examples, self.is_training, self._convert = held, examples, is_training, convert

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return f"<{len(self)} unread rows>"

    @property
    def held(self) -> Rows:
        return self._held

    @cached_property
    def batch(self) -> Any:
        batch = self.examples.read(self._held, self.is_training)
        # A task reads `batch.x` and `batch.y` of fedsim's own rows, whether or not a transform has changed them.
        if not (self.examples.datasets or self.examples.collate) and isinstance(batch, list) and len(batch) == 2:
            batch = Batch(*batch)
        return self._convert(batch) if self._convert else batch

    @cached_property
    def x(self) -> Any:
        return inputs_of(self.batch, self.examples.label)

    @cached_property
    def y(self) -> Tensor:
        y, dtype = torch.as_tensor(target_of(self.batch, self.examples.label)), self.examples.scalar_target
        return y.reshape(len(self)).to(dtype) if dtype else y

    def select(self, indices: Indices) -> "LazyRows":
        return LazyRows(self._held.select(indices), self.examples, self.is_training, self._convert)

    def take(self, indices: Indices | Tensor, memory: Tensor | None = None) -> Rows:
        rows = self.select((index := np.asarray(indices)).reshape(-1))
        return rows if index.ndim == 1 else Rows(rows.x.unflatten(0, index.shape), rows.y.unflatten(0, index.shape))

    def converted(self, convert: Callable[[Any], Any]) -> "LazyRows":
        return LazyRows(self._held, self.examples, self.is_training, partial(map_batch, convert))

    def passes(self, size: int) -> list[slice]:
        """No pass mixes two Datasets, whose images may differ in size."""
        sources = self._held.x[:, 0].numpy() if self.examples.datasets else np.zeros(len(self))
        edges = [0, *(np.flatnonzero(np.diff(sources)) + 1).tolist(), len(self)]
        return [
            slice(start, min(start + size, end)) for first, end in pairwise(edges) for start in range(first, end, size)
        ]
