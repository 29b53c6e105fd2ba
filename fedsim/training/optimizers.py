"""The scenario's optimiser for one client's tensors, and what it remembers from round to round."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsim.common.parts import Parts, Weights
from fedsim.models.accelerator import CPU, moved
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.training.fused_steps import choose_kernels, gains_by_fusing

KEPT_OPTIMIZER = "fedsim optimizer"
"""In a client's state: by slot, and then by the name of a tensor, its shape and the optimiser's state for it."""

_at_work: ContextVar[Model | None] = ContextVar("model at work", default=None)


@contextmanager
def working_with(model: Model) -> Iterator[None]:
    """Mark the model that a client's `work` uses, so that `optimizing` blocks put it in training mode."""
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
    """Open a block with the scenario's optimiser, for a client that writes its own training loop.

    The optimiser's `step` first clips the gradients to `train.clip_norm`. With `train.keep_optimizer`, it continues
    from the end of the last block that had the same `state` and `slot`. Inside a client's `work`, the model is in
    training mode during the block.

    Args:
        tensors: The tensors to train, by name. They are marked as requiring gradients, and are changed in place.
        settings: The scenario's `train` block, which a client has as `self.train`.
        state: The client's state, where the optimiser's state is kept between rounds.
        lr: The learning rate, usually `settings.lr_in(data.round)`.
        groups: Parameter groups as in `torch.optim`, but with tensor names under `params`.
        slot: A name that tells several optimisers of one client apart.

    Yields:
        A torch optimiser.

    Examples:
        >>> import fedsim, torch
        >>> weights = {"w": torch.tensor(1.0)}
        >>> with fedsim.optimizing(weights, fedsim.TrainSettings(), state={}, lr=0.25) as optimizer:
        ...     weights["w"].square().backward()
        ...     _ = optimizer.step()
        >>> weights["w"].item()
        0.5
    """
    groups = [{"params": list(tensors)}] if groups is None else groups
    trained = {name: tensors[name].requires_grad_() for group in groups for name in group["params"]}
    optimizer = _build([{**group, "params": [trained[n] for n in group["params"]]} for group in groups], settings, lr)
    if settings.clip_norm:
        optimizer.register_step_pre_hook(partial(_clip, list(trained.values()), settings.clip_norm))
    if isinstance(settings.optimizer, str) and gains_by_fusing(optimizer):
        optimizer.register_step_pre_hook(choose_kernels)
    kept = state.setdefault(KEPT_OPTIMIZER, {}).setdefault(slot, {}) if settings.keep_optimizer else {}
    model = _at_work.get()
    with remembering(optimizer, trained, kept), model.training() if model else nullcontext():
        yield optimizer


@contextmanager
def remembering(optimizer: torch.optim.Optimizer, trained: Mapping[str, Tensor], kept: Parts) -> Iterator[None]:
    """Load an optimiser's state when the block starts, and store it when the block ends.

    Args:
        optimizer: Any torch optimiser.
        trained: Its tensors, by name.
        kept: The dict that holds the state between blocks. A tensor whose shape has changed starts without state.
    """
    # Not `load_state_dict`, which matches tensors by their order and rounds the state to their precision.
    for name, tensor in trained.items():
        if name in kept and kept[name][0] == tuple(tensor.shape):
            optimizer.state[tensor] = kept[name][1] if tensor.is_cpu else _beside(tensor, kept[name][1], optimizer)
    yield
    for name, tensor in trained.items():
        kept[name] = tuple(tensor.shape), dict(optimizer.state.get(tensor, {}))


def _beside(tensor: Tensor, state: Parts, optimizer: torch.optim.Optimizer) -> Parts:
    """The state on the tensor's device. As in torch, the count of steps stays on the CPU unless a kernel reads it."""
    is_step_read = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    return {key: moved(one, CPU if key == "step" and not is_step_read else tensor.device) for key, one in state.items()}


class Unwrapped:
    """A torch optimiser without the wrappers that report each call to the profiler and the compiler.

    For a small network, those wrappers take as long as the step itself.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._step = optimizer, inspect.unwrap(type(optimizer).step)
        self._tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]

    def zero_grad(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None

    def step(self) -> None:
        for hook in self._optimizer._optimizer_step_pre_hooks.values():
            hook(self._optimizer, (self._optimizer,), {})
        with torch.no_grad():
            self._step(self._optimizer)


def _clip(tensors: list[Tensor], norm: float, optimizer: object, args: Any, kwargs: Any) -> Any:
    """Clip the gradients before a step. If the step has a closure, clip after the closure has computed them."""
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
    """Make a `torch.optim.AdamW`. This is the optimiser that the name `adamw` stands for in a scenario.

    Args:
        params: Tensors or parameter groups, as in `torch.optim`.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.

    Returns:
        The optimiser.
    """
    return torch.optim.AdamW(params, lr, weight_decay=weight_decay)


def trainable_names(start: Weights, model: Model) -> list[str]:
    """The model's parameters, and any tensors of its own that a client has added."""
    if missing := [name for name in model.names if name not in start]:
        raise LookupError(f"the weights to train lack {missing[0]!r}; send it, or add it in the client's `begin`")
    return [name for name, tensor in start.items() if name not in model.buffers and tensor.is_floating_point()]
