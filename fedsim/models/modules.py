"""Running a torch module with other weights than its own, and looking inside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsim.common.parts import Weights

Result = TypeVar("Result")
_INNER = "inner."
_GRADIENT_HOOKS = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"


def named_tensors(module: nn.Module) -> Weights:
    """Its parameters and buffers, each once."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def layer_of(name: str) -> str:
    """The module that a weight belongs to, also under a parametrisation."""
    return name.rpartition(".")[0].partition("parametrizations.")[0].rstrip(".")


class _Using(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, use: Callable[[nn.Module], Any]) -> Any:
        return use(self.inner)


def call_with(module: nn.Module, tensors: Weights, use: Callable[[nn.Module], Result], are_tied: bool = True) -> Result:
    """`use(module)`, with these tensors in place of its own. A buffer that it replaces is replaced in `tensors`."""
    given = {_INNER + name: tensor for name, tensor in tensors.items()}
    result: Result = torch.func.functional_call(_Using(module), given, (use,), tie_weights=are_tied)
    tensors.update({name: given[_INNER + name] for name in tensors})
    return result


class Slots:
    """Where a module keeps each of its tensors. A pass may put another buffer there."""

    def __init__(self, module: nn.Module) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        for name in named_tensors(module):
            path, _, key = name.rpartition(".")
            owner = module.get_submodule(path)
            self._places[name] = owner._parameters if key in owner._parameters else owner._buffers, key

    def tensor(self, name: str) -> Tensor:
        store, key = self._places[name]
        found: Tensor = store[key]
        return found

    def has(self, weights: Mapping[str, Tensor], names: Iterable[str]) -> bool:
        """Whether these are the module's very own tensors."""
        return all(weights[name] is self.tensor(name) for name in names)

    def put(self, name: str, tensor: Tensor) -> None:
        store, key = self._places[name]
        store[key] = tensor


@contextmanager
def swapped(module: nn.Module, values: Weights) -> Iterator[Slots]:
    """The module's tensors stay the same objects, but have these values, and need no gradient until they are told."""
    tensors = named_tensors(module)
    before = {name: (tensor.data, tensor.requires_grad, tensor.grad) for name, tensor in tensors.items()}
    places = Slots(module)
    try:
        for name, value in values.items():
            tensors[name].grad, tensors[name].requires_grad_(False).data = None, value
        yield places
    finally:
        for name, (data, needs_gradient, gradient) in before.items():
            tensors[name].grad, tensors[name].data = None, data
            tensors[name].requires_grad_(needs_gradient).grad = gradient
            places.put(name, tensors[name])


@contextmanager
def watching(module: nn.Module, see: Callable[[str, nn.Module, Tensor], None]) -> Iterator[None]:
    def before(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(name, layer, inputs[0] if inputs else torch.empty(0))

    with ExitStack() as hooks:
        for name, layer in hookable(module):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, name)))
        yield


def hookable(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Its modules by name. TorchScript's take no hooks."""
    return ((name, layer) for name, layer in module.named_modules() if not isinstance(layer, torch.jit.ScriptModule))


def has_gradient_hooks(module: nn.Module) -> bool:
    holders = *module.parameters(), *module.modules()
    return any(getattr(each, kind, None) for each in holders for kind in _GRADIENT_HOOKS)
