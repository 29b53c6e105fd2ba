"""A problem's variables as flat vectors, and as the tensors and modules that its functions expect."""

import copy
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fedsim import Weights
from fedsim.clients.klevel.problem import Level
from fedsim.toolkit.tensors import as_part


class Variables:
    """A module's variable is its trainable parameters."""

    def __init__(self, levels: Sequence[Level], dtype: torch.dtype) -> None:
        self.names = [level.name for level in levels]
        self._modules = _Modules()
        starts: list[Weights] = []
        for index, level in enumerate(levels):
            if isinstance(level.start, nn.Module):
                module = copy.deepcopy(level.start).to(dtype).train()  # levels may start from the same one
                self._modules.add_module(str(index), module)
                starts.append({name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad})
            else:
                starts.append({"": level.start})
            if not sum(tensor.numel() for tensor in starts[-1].values()):
                raise ValueError(f"the level {level.name!r} has nothing to train. Check its start, and `model`")
        self._shapes = [{name: tensor.shape for name, tensor in start.items()} for start in starts]
        self.starts = [self.flatten(index, start).detach().to(dtype) for index, start in enumerate(starts)]
        self.sizes = [len(start) for start in self.starts]

    def tensors(self, index: int, flat: Tensor) -> Weights:
        """One level's tensors by name, where a lone tensor has the empty name."""
        shapes = self._shapes[index]
        pieces = flat.split([shape.numel() for shape in shapes.values()]) if len(shapes) > 1 else [flat]
        pairs = zip(shapes.items(), pieces, strict=True)
        # Even a view that changes nothing is a step for both backward passes.
        return {name: piece if len(shape) == 1 else piece.view(shape) for (name, shape), piece in pairs}

    def flatten(self, index: int, value: Any) -> Tensor:
        """The inverse of `tensors`. A module's value may also be a list, in the order of its parameters."""
        shapes = self._shapes[index]
        if isinstance(value, Mapping):
            value = [value[name] for name in shapes]
        pieces = [value] if isinstance(value, Tensor) else list(value)
        found, wanted = [tuple(piece.shape) for piece in pieces], list(map(tuple, shapes.values()))
        if found != wanted:
            raise ValueError(f"the value of {self.names[index]!r} has the shapes {found}, but its start has {wanted}")
        return torch.cat([piece.reshape(-1) for piece in pieces])

    def call(self, function: Callable[..., Any], values: Sequence[Tensor], *arguments: Any) -> Any:
        """`function(v, *arguments)`, where `v` holds these values of the first few levels."""
        v, modules = _Named(), dict(self._modules.named_children())
        parameters: Weights = {}
        for index, flat in enumerate(values):
            tensors = self.tensors(index, flat)
            if (module := modules.get(str(index))) is not None:
                parameters |= {f"{index}.{name}": tensor for name, tensor in tensors.items()}
            setattr(v, self.names[index], as_part(tensors) if module is None else module)
        if not parameters:
            return function(v, *arguments)
        return torch.func.functional_call(self._modules, parameters, (function, v, *arguments))

    def train(self, is_training: bool) -> None:
        self._modules.train(is_training)


class _Modules(nn.Module):
    """Runs any function while its children hold other parameters."""

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class _Named(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"there is no variable {name!r} here; this function may use {', '.join(vars(self))}")
