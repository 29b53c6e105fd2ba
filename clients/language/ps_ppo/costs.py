"""The time and the memory of an update."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Cost:
    seconds: float = 0.0
    bytes: int = 0
    """The size of the tensors kept for the backward pass, other than weights."""


@dataclass
class Totals:
    """Sums over a client's updates."""

    prompts: int = 0
    reward: float = 0.0
    groups: int = 0
    """The number of prompts that were trained on. The remaining sums are over these."""
    tokens: int = 0
    kept_tokens: int = 0
    bytes: int = 0
    writing_seconds: float = 0.0
    update_seconds: float = 0.0
    """The time of the updates, including the choice of cutoffs."""
    laws: Any = 0.0
    reached: Any = 0.0
    """For each position, as in `laws`, the number of groups that reached it."""
    cut_seconds: float = 0.0
    """This and the next three are of the groups that were measured both ways."""
    full_seconds: float = 0.0
    cut_bytes: int = 0
    full_bytes: int = 0

    def added_to(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value + earlier.get(name, 0) for name, value in vars(self).items()}

    def metrics(self) -> dict[str, float]:
        ratios = {
            "used_groups": (self.groups, self.prompts),
            "token_share": (self.kept_tokens, self.tokens),
            "time_share": (self.cut_seconds, self.full_seconds),
            "memory_share": (self.cut_bytes, self.full_bytes),
            "activation_mb": (self.bytes / 1e6, self.groups),
            "seconds_per_group": (self.update_seconds, self.groups),
        }
        seconds = {"update_seconds": self.update_seconds, "writing_seconds": self.writing_seconds}
        return {name: above / below for name, (above, below) in ratios.items() if below} | seconds


def now() -> float:
    """The process's CPU time, which other programs do not disturb. With a GPU at work it is the wall clock."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def costing(weights: Iterable[Tensor]) -> Iterator[Cost]:
    """Measure the time and activation memory of one forward and backward pass."""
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
