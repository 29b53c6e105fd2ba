"""The scenario's optimiser for one client's tensors, and what it remembers from round to round."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fedsim.parts import Parts
from fedsim.scenario.schema import TrainSettings

OPTIMIZER = "fedsim optimizer"
"""In a client's state: by slot, and then by the name of a tensor, its shape and the optimiser's state for it."""
AFRESH = "fedsim afresh"
"""Marks the instruction of a training that must leave no trace in a kept optimiser."""


@contextmanager
def optimizing(
    tensors: Mapping[str, Tensor],
    settings: TrainSettings,
    state: Parts,
    lr: float,
    groups: Sequence[Mapping[str, Any]] | None = None,
    slot: str = "",
) -> Iterator[torch.optim.Optimizer]:
    """`train.optimizer` over `tensors`, which it marks as needing gradients and changes in place.

    With `train.keep_optimizer` it goes on from where the last block with this `state` and `slot` ended.
    `groups` are as in torch.optim, with names under `params`.
    """
    groups = [{"params": list(tensors)}] if groups is None else groups
    trained = {name: tensors[name].requires_grad_() for group in groups for name in group["params"]}
    optimizer = _build([{**group, "params": [trained[n] for n in group["params"]]} for group in groups], settings, lr)
    if not settings.keep_optimizer:
        yield optimizer
        return
    # Not `load_state_dict`, which matches tensors by their order and rounds the state to their precision.
    kept = state.setdefault(OPTIMIZER, {}).setdefault(slot, {})
    for name, tensor in trained.items():
        if name in kept and kept[name][0] == tuple(tensor.shape):
            optimizer.state[tensor] = kept[name][1]
    yield optimizer
    for name, tensor in trained.items():
        kept[name] = tuple(tensor.shape), dict(optimizer.state.get(tensor, {}))


def _build(groups: list[dict[str, Any]], settings: TrainSettings, lr: float) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr, settings.momentum, weight_decay=settings.weight_decay)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, lr, weight_decay=settings.weight_decay)
