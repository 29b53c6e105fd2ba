"""The time and the memory of an update."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Cost:
    seconds: float = 0.0
    bytes: int = 0
    """Of the tensors that were held for the backward pass, weights aside."""


def now() -> float:
    """The process's CPU time, which other programs do not disturb. With a GPU at work it is the wall clock."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def costing(weights: Iterable[Tensor]) -> Iterator[Cost]:
    """For one forward pass and its backward pass."""
    cost, counted = Cost(), {tensor.untyped_storage().data_ptr() for tensor in weights}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in counted:
            counted.add(storage.data_ptr())
            cost.bytes += storage.nbytes()
        return tensor.detach()

    started = now()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield cost
    cost.seconds = now() - started
