"""The messages that a node has from its neighbours, and mixing them with its own."""

from typing import Any

import torch
from torch import Tensor

from fedsim import Parts, Weights
from fedsim.toolkit.tensors import change_dtype

NEIGHBOURS = "neighbours"
"""The part of an instruction that gives each sender's weight."""
START = "start"
"""The part of an instruction that gives a node its starting point, until its first reply counts."""
_FROM = " from neighbour "


def address(part: str, sender: str) -> str:
    """The name under which a neighbour's part arrives."""
    return part + _FROM + sender


class Inbox:
    """It takes the messages out of the instruction, so that they are mixed in once and nodes can be batched."""

    def __init__(self, instruction: Parts) -> None:
        self._senders: dict[str, float] = instruction.pop(NEIGHBOURS, {})
        self.start: Any = instruction.pop(START, None)
        self._mail = {name: instruction.pop(name) for name in list(instruction) if _FROM in name}

    def pull(self, part: str, own: Tensor) -> Tensor:
        """sum_j W_ij (theirs - own), which mixing adds to what this node sent. Over all nodes it sums to zero."""
        return self._pull(self._received(part), own)

    def pull_each(self, part: str, own: Weights) -> Weights:
        """The same for a dict of tensors."""
        received = self._received(part)
        return {name: self._pull([theirs[name] for theirs in received], own[name]) for name in own}

    def _received(self, part: str) -> list[Any]:
        return [self._mail[address(part, sender)] for sender in self._senders]

    def _pull(self, theirs: list[Tensor], own: Tensor) -> Tensor:
        own = own.to(mixing_dtype(own))
        total = torch.zeros_like(own)
        for tensor, weight in zip(theirs, self._senders.values(), strict=True):
            total.add_(tensor - own, alpha=weight)
        return total


def mixing_dtype(tensor: Tensor) -> torch.dtype:
    return change_dtype(tensor.dtype) if tensor.is_floating_point() else torch.float64
