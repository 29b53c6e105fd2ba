"""The table that a network is to match."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Quantity = Literal["input", "value", "gradient", "upstream"]
SMALLEST, LARGEST = 2.0**-30, 2.0**30


class RowError(ValueError):
    """A row that no network of our constructions can match."""

    def __init__(self, row: int, quantity: Quantity, problem: str, axis: int = 0) -> None:
        super().__init__(f"row {row}: its {quantity} {problem}")
        self.row, self.quantity, self.problem, self.axis = row, quantity, problem, axis


@dataclass(frozen=True)
class Targets:
    """`inputs` and `gradients` are (rows, d). `upstream` is the loss's derivative at the value."""

    inputs: Floats
    values: Floats
    gradients: Floats
    upstream: Floats

    @classmethod
    def of(cls, inputs: Any, values: Any, gradients: Any, upstream: Any = 1.0) -> "Targets":
        """Check arrays, tensors or lists, and round them to float32."""
        x, y, g, h = (
            np.asarray(each.detach().cpu() if isinstance(each, torch.Tensor) else each, np.float64)
            for each in (inputs, values, gradients, upstream)
        )
        rows = y.size
        if not rows or x.ndim not in (1, 2) or len(x) != rows or g.size != x.size or h.size not in (1, rows):
            raise ValueError(
                f"the inputs have shape {x.shape}, the values {y.shape}, the gradients {g.shape} and upstream "
                f"{h.shape}. Give N rows of inputs and gradients, N values, and one or N upstream gradients"
            )
        columns: dict[Quantity, NDArray[np.float64]] = {"input": x, "value": y, "gradient": g}
        columns["upstream"] = np.broadcast_to(h.reshape(-1), rows)
        for quantity, numbers in columns.items():
            size = np.abs(numbers.reshape(rows, -1))
            for row, axis in np.argwhere((size != 0) & ~((size >= SMALLEST) & (size <= LARGEST))).tolist():
                problem = "is neither 0 nor between 2^-30 and 2^30 in size. Fill it in, or rescale the column."
                raise RowError(row, quantity, problem, axis)
        points, outputs, slopes, seeds = (numbers.astype(np.float32).reshape(rows, -1) for numbers in columns.values())
        return cls(points + np.float32(0), outputs[:, 0], slopes, seeds[:, 0])  # -0.0 + 0 is the point 0.0

    def __len__(self) -> int:
        return len(self.values)

    def by_point(self) -> list[list[int]]:
        """The rows of each distinct input."""
        groups: dict[bytes, list[int]] = {}
        for row, point in enumerate(self.inputs):
            groups.setdefault(point.tobytes(), []).append(row)
        return list(groups.values())
