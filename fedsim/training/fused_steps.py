"""Torch's fused kernels for SGD and Adam, which on a CPU it uses only when asked.

By default it makes a pass over the memory for each term of a step. A fused kernel makes one, with the same result up to
rounding.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_MOMENTS = "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_stepping: ContextVar[list[Optimizer] | None] = ContextVar("stepping", default=None)
"""Inside `fusing_steps`, the optimisers whose kernels have been chosen for the step under way."""


def gains_by_fusing(optimizer: Optimizer) -> bool:
    """Whether the choice of kernels was left open, and a step has several terms. Plain SGD has only one."""
    return all(
        (group.get("betas") or group.get("momentum") or group["weight_decay"])
        and (group.get("fused"), group.get("foreach")) == (None, None)
        and not (group.get("differentiable") or group.get("capturable"))
        and all(tensor.is_cpu for tensor in group["params"])
        for group in optimizer.param_groups
    )


def choose_kernels(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Decide before each step whether to use fused kernels. A closure's gradients cannot be checked in advance."""
    has_closure = any(args[1:]) or kwargs.get("closure")
    for group in optimizer.param_groups:
        group["fused"] = not has_closure and _can_fuse(group["params"], optimizer.state)


def _can_fuse(tensors: list[Tensor], states: Mapping[Tensor, Any]) -> bool:
    """The fused kernels walk through memory unchecked, so a tensor laid out otherwise would give wrong values."""
    have_momentum = set()
    for tensor in tensors:
        if (gradient := tensor.grad) is None:
            continue
        state, dtype = states.get(tensor, {}), tensor.dtype
        # In half precision they round differently.
        if type(tensor) not in (nn.Parameter, Tensor) or dtype not in (torch.float32, torch.float64):
            return False
        if tensor.layout != torch.strided or ("step" in state and state["step"].dtype != torch.float32):
            return False
        layout = torch.contiguous_format if tensor.is_contiguous() else torch.channels_last
        for one in (tensor, gradient, *map(state.get, _MOMENTS)):
            if one is None:
                continue
            is_alike = one.layout == torch.strided and one.dtype == dtype and one.shape == tensor.shape
            if not (is_alike and one.is_contiguous(memory_format=layout)):
                return False
        have_momentum.add(state.get("momentum_buffer") is not None)
    return len(have_momentum) == 1  # fused SGD starts the momentum of all its tensors, or of none


@contextmanager
def fusing_steps() -> Iterator[None]:
    """Choose the kernels for the optimisers that this thread steps in the block, whoever has made them.

    The choice is undone after each step, so it is never part of a state that the user's code saves.
    """
    _watch_steps()
    token = _stepping.set([])
    try:
        yield
    finally:
        _undo_choices()  # of a step that has raised
        _stepping.reset(token)


@cache
def _watch_steps() -> None:
    """For good, because removing a hook would break a step that another thread is taking."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_undo_choices)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if type(optimizer) not in (SGD, Adam, AdamW) or torch.compiler.is_compiling():
        return
    # An optimiser's own hooks run after this one, and could replace the gradients that it has checked.
    if (stepping := _stepping.get()) is not None and not optimizer._optimizer_step_pre_hooks:
        _undo_choices()
        if gains_by_fusing(optimizer):
            stepping.append(optimizer)
            choose_kernels(optimizer, args, kwargs)


def _undo_choices(*_: object) -> None:
    stepping = None if torch.compiler.is_compiling() else _stepping.get()
    while stepping:
        for group in stepping.pop().param_groups:
            group["fused"] = None
