"""The scenario's optimiser for one client's tensors, and what it remembers from round to round."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsim.common.parts import Parts, Weights
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings

KEPT_OPTIMIZER = "fedsim optimizer"
"""In a client's state: by slot, and then by the name of a tensor, its shape and the optimiser's state for it."""

_at_work: ContextVar[Model | None] = ContextVar("model at work", default=None)


@contextmanager
def working_with(model: Model) -> Iterator[None]:
    """For a client's `work`, whose `optimizing` blocks are then the training steps of this model."""
    token = _at_work.set(model)
    try:
        with model.evaluating():  # also undoes a `train()` of the client's own
            yield
    finally:
        _at_work.reset(token)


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
    Its `step` first clips the gradients to `train.clip_norm`. `groups` are as in torch.optim, with names under
    `params`. In a client's `work`, the model is in training mode for the block.
    """
    groups = [{"params": list(tensors)}] if groups is None else groups
    trained = {name: tensors[name].requires_grad_() for group in groups for name in group["params"]}
    optimizer = _build([{**group, "params": [trained[n] for n in group["params"]]} for group in groups], settings, lr)
    if settings.clip_norm:
        optimizer.register_step_pre_hook(partial(_clip, list(trained.values()), settings.clip_norm))
    kept = state.setdefault(KEPT_OPTIMIZER, {}).setdefault(slot, {}) if settings.keep_optimizer else {}
    model = _at_work.get()
    with remembering(optimizer, trained, kept), model.training() if model else nullcontext():
        yield optimizer


@contextmanager
def remembering(optimizer: torch.optim.Optimizer, trained: Mapping[str, Tensor], kept: Parts) -> Iterator[None]:
    """The optimiser starts from the state in `kept`, and leaves its own there."""
    # Not `load_state_dict`, which matches tensors by their order and rounds the state to their precision.
    for name, tensor in trained.items():
        if name in kept and kept[name][0] == tuple(tensor.shape):
            optimizer.state[tensor] = kept[name][1]
    yield
    for name, tensor in trained.items():
        kept[name] = tuple(tensor.shape), dict(optimizer.state.get(tensor, {}))


def _clip(tensors: list[Tensor], norm: float, optimizer: object, args: Any, kwargs: Any) -> Any:
    """A step that is given a closure has no gradients until it calls that, so they are clipped there."""
    closure = args[1] if args[1:] else kwargs.get("closure")

    def clipped() -> Any:
        loss = closure() if closure else None
        torch.nn.utils.clip_grad_norm_(tensors, norm)
        return loss

    return (args[:1], kwargs | {"closure": clipped}) if closure else clipped()


def _build(groups: list[dict[str, Any]], settings: TrainSettings, lr: float) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        momentum = {"momentum": settings.momentum, "nesterov": settings.nesterov}
        return sgd([momentum | group for group in groups], lr, settings.weight_decay)
    if isinstance(settings.optimizer, str):
        return (adamw if settings.optimizer == "adamw" else adam)(groups, lr, settings.weight_decay)
    built: torch.optim.Optimizer = settings._plugin.build(params=groups, lr=lr, weight_decay=settings.weight_decay)
    return built


def sgd(params: list[Any], lr: float, weight_decay: float = 0.0) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, weight_decay=weight_decay)


def adam(params: list[Any], lr: float = 1e-3, weight_decay: float = 0.0) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr, weight_decay=weight_decay)


def adamw(params: list[Any], lr: float = 1e-3, weight_decay: float = 0.01) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr, weight_decay=weight_decay)


def trainable_names(start: Weights, model: Model) -> list[str]:
    """The model's parameters, and any tensors of its own that a client has added."""
    if missing := [name for name in model.names if name not in start]:
        raise LookupError(f"the weights to train lack {missing[0]!r}; send it, or add it in the client's `begin`")
    return [name for name, tensor in start.items() if name not in model.buffers and tensor.is_floating_point()]
