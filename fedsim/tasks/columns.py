"""Columns of predictions that are no plain numbers. `fedsim export` traces `predictions`, and then gets tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SEPARATOR = "; "


@dataclass(frozen=True)
class Traced:
    values: Tensor
    labels: Sequence[Any] | None = None
    """What the values index or, if they are flags, what each of their columns stands for."""


def chosen_labels(labels: Sequence[Any], indices: Tensor) -> Any:
    """The label at each row's index."""
    return Traced(indices, labels) if _is_traced(indices) else [labels[index] for index in indices.tolist()]


def joined_labels(labels: Sequence[str], flags: Tensor) -> Any:
    """For each row, one text with the labels whose flags are set."""
    if _is_traced(flags):
        return Traced(flags, labels)
    return [SEPARATOR.join(label for label, is_so in zip(labels, row, strict=True) if is_so) for row in flags.tolist()]


def as_lists(values: Any) -> Any:
    """Python's own values, such as a whole mask for each row."""
    if isinstance(values, Tensor) and _is_traced(values):
        return Traced(values)
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _is_traced(values: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in values.shape)
