"""The user's pure functions over many clients at once, each with its own instruction and state."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsim.common.parts import Parts
from fedsim.core.client import USERS_CODE, falling_back
from fedsim.models.model import Model
from fedsim.models.operations import mapped

# It speaks to torch's developers, of an operation that is batched by a loop.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented the batching rule")

Context = tuple[Parts, Parts]
"""A client's instruction and state."""


@dataclass(frozen=True)
class _Varying:
    """Stands for a value that differs between the clients. It holds the value's index among the stacked tensors."""

    index: int


class Contexts:
    """The instructions and states of a cohort, which have the same `form`. Shared values are held once."""

    def __init__(self, model: Model, each: Sequence[Context]) -> None:
        self.each = model.visit(each)
        self._model = model
        self._varying: list[Tensor] = []
        self._template = self._merge(self.each)

    def map(self, function: Callable[..., Tensor], clients: slice | Tensor, *stacks: Any) -> Tensor:
        """Call `function(context, *values)` for some clients. Each stack has one value for each of them."""

        def with_context(varying: list[Tensor], *values: Any) -> Tensor:
            context = mapped(lambda item: varying[item.index] if isinstance(item, _Varying) else item, self._template)
            return function(context, *values)

        varying = [stack[clients] for stack in self._varying]
        with falling_back(USERS_CODE):
            found: Tensor = torch.vmap(with_context, randomness="different")(varying, *stacks)
        return found

    def _merge(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if all(value is first for value in values):
            return first
        if isinstance(first, dict):
            return {key: self._merge([value[key] for value in values]) for key in first}
        if isinstance(first, list | tuple):
            return type(first)(self._merge(items) for items in zip(*values, strict=True))
        if isinstance(first, Tensor):
            self._varying.append(torch.stack(list(values)))
        elif type(first) in (int, float) and len(set(values)) > 1:
            self._varying.append(self._model.visit(torch.tensor(values, dtype=torch.float64)))
        else:
            return first
        return _Varying(len(self._varying) - 1)
