"""Running a torch module with other weights than its own, and looking inside it."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsim.common.parts import Weights, own

Result = TypeVar("Result")
_INNER = "inner."
_GRADIENT_HOOKS = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
_IMMUTABLE = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({dict, OrderedDict, set, list})
_COPYING = "__new__", "__reduce_ex__", "__reduce__", "__getstate__"


def named_tensors(module: nn.Module) -> Weights:
    """A module's parameters and buffers by name. A tied tensor appears once."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def layer_of(name: str) -> str:
    """The name of the module that owns a weight, also under a parametrisation.

    Examples:
        >>> from fedsim.toolkit.training import layer_of
        >>> layer_of("stage1.conv.weight"), layer_of("head.parametrizations.weight.original")
        ('stage1.conv', 'head')
    """
    return name.rpartition(".")[0].partition("parametrizations.")[0].rstrip(".")


class _Using(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, use: Callable[[nn.Module], Any]) -> Any:
        return use(self.inner)


def call_with(module: nn.Module, tensors: Weights, use: Callable[[nn.Module], Result], are_tied: bool = True) -> Result:
    """Call `use(module)` with these tensors in place of its own. Replaced buffers are written back to `tensors`."""
    given = {_INNER + name: tensor for name, tensor in tensors.items()}
    result: Result = torch.func.functional_call(_Using(module), given, (use,), tie_weights=are_tied)
    tensors.update({name: given[_INNER + name] for name in tensors})
    return result


class Slots:
    """Where a module keeps each of its tensors. A pass may put another buffer there."""

    def __init__(self, module: nn.Module) -> None:
        self._stores: dict[str, tuple[Any, str]] = {}
        self.found: Weights = {}
        """What was in each at first: the module's `named_tensors`, from one walk instead of two."""
        layers = list(module.named_modules())
        self.layers = [layer for _, layer in layers]
        for kind in ("_parameters", "_buffers"):
            seen = {id(None)}
            for path, layer in layers:
                for key, tensor in (store := getattr(layer, kind)).items():
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        name = f"{path}.{key}" if path else key
                        self._stores[name], self.found[name] = (store, key), tensor

    def tensor(self, name: str) -> Tensor:
        store, key = self._stores[name]
        found: Tensor = store[key]
        return found

    def has(self, weights: Mapping[str, Tensor], names: Iterable[str]) -> bool:
        """Whether these are the module's very own tensors."""
        return all(weights[name] is self.tensor(name) for name in names)

    def put(self, name: str, tensor: Tensor) -> None:
        store, key = self._stores[name]
        store[key] = tensor


@contextmanager
def swapped(slots: Slots, values: Weights) -> Iterator[None]:
    """The module's tensors stay the same objects, but have these values, and need no gradient until they are told."""
    tensors = slots.found
    before = {name: (tensor.data, tensor.requires_grad, tensor.grad) for name, tensor in tensors.items()}
    try:
        for name, value in values.items():
            tensors[name].grad, tensors[name].requires_grad_(False).data = None, value
        yield
    finally:
        for name, (data, needs_gradient, gradient) in before.items():
            tensors[name].grad, tensors[name].data = None, data
            tensors[name].requires_grad_(needs_gradient).grad = gradient
            slots.put(name, tensors[name])


def copy_with(module: nn.Module, values: Weights) -> nn.Module:
    """A deep copy, whose tensors of these names have copies of these values.

    `deepcopy` alone takes longer than a small network's step, mostly over each layer's dozen empty tables of hooks.
    So its memo is first given whatever is simple to make.
    """
    slots = Slots(module)
    kinds = set(filter(_copies_plainly, set(map(type, slots.layers))))
    plain = [layer for layer in slots.layers if type(layer) in kinds]
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in plain}
    for layer in slots.layers:
        for value in vars(layer).values():
            if (kind := type(value)) in _CONTAINERS:
                if not value:
                    memo[id(value)] = kind()
            elif kind not in _IMMUTABLE and getattr(value, "grad_fn", None):
                memo[id(value)] = value.detach().clone()  # torch refuses to copy a computed weight, as pruning leaves
    made: Weights = {}
    for name, value in values.items():
        if type(tensor := slots.found[name]) is nn.Parameter:
            memo[id(tensor)] = made[name] = nn.Parameter(own(value), tensor.requires_grad)
        elif type(tensor) is Tensor and not (tensor.requires_grad or vars(tensor)):
            memo[id(tensor)] = made[name] = own(value)
    for layer in reversed(plain):  # a layer's `__setstate__` may look at those inside it
        memo[id(layer)].__setstate__(_copied_entries(layer.__getstate__(), memo))
    result: nn.Module = copy.deepcopy(module, memo)
    if len(plain) < len(slots.layers) or len(made) < len(values):
        for name, tensor in Slots(result).found.items():
            if name in values and tensor is not made.get(name):  # TorchScript, for one, copies without the memo
                tensor.data = own(values[name])
    return result


def _copied_entries(entries: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    return {
        key: one if type(one) in _IMMUTABLE else memo[id(one)] if id(one) in memo else copy.deepcopy(one, memo)
        for key, one in entries.items()
    }


def _copies_plainly(kind: type) -> bool:
    return not hasattr(kind, "__deepcopy__") and all(getattr(kind, how) is getattr(nn.Module, how) for how in _COPYING)


@contextmanager
def watching(module: nn.Module, see: Callable[[str, nn.Module, Tensor], None]) -> Iterator[None]:
    """Observe the input of every layer of a module, within a `with` block.

    Args:
        module: The module. Its TorchScript layers are skipped.
        see: Called before each layer runs, with the layer's name, the layer and its first input.

    Examples:
        >>> import torch
        >>> from fedsim.toolkit.training import watching
        >>> network, widths = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), {}
        >>> with watching(network, lambda name, layer, x: widths.update({name: x.shape[1]})):
        ...     _ = network(torch.zeros(1, 3))
        >>> widths
        {'': 3, '0': 3, '1': 2}
    """

    def before(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(name, layer, inputs[0] if inputs else torch.empty(0))

    with ExitStack() as hooks:
        for name, layer in hookable(module):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, name)))
        yield


def hookable(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that accept hooks, by name. TorchScript's do not."""
    return ((name, layer) for name, layer in module.named_modules() if not isinstance(layer, torch.jit.ScriptModule))


def has_gradient_hooks(module: nn.Module) -> bool:
    holders = *module.parameters(), *module.modules()
    return any(getattr(each, kind, None) for each in holders for kind in _GRADIENT_HOOKS)
