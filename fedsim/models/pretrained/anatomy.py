"""A network's blocks, matrices and head, found from its modules and not from a list of architectures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fedsim.common.errors import SettingError, suggest

_QUERY_OR_VALUE = re.compile(r"(query|value|[qv])(_proj|_lin)?|w[qv]")
_FUSED = re.compile(r"c_attn|query_key_value|w?qkv(_proj)?|in_proj", re.IGNORECASE)
ALL = "all"
"""The value of `model.lora.targets` that selects every matrix in the model's blocks."""


@dataclass(frozen=True)
class Matrix:
    name: str
    inputs: int
    outputs: int
    has_bias: bool
    is_transposed: bool
    """GPT-2 stores its matrices as inputs by outputs."""
    block: int | None
    """The index of its block, or None outside the blocks."""


@dataclass(frozen=True)
class Anatomy:
    blocks: tuple[str, ...]
    matrices: tuple[Matrix, ...]
    """The matrices inside the blocks."""
    head: tuple[Matrix, ...]
    """A classifier's layers after the backbone. A language model's output layer is part of the backbone."""
    parameters: int
    unused: tuple[str, ...] = ()
    """The blocks outside the part that counts."""
    fixed: frozenset[str] = frozenset()
    """The parameters that never train: those outside that part, and constants such as sinusoidal positions."""

    @classmethod
    def of(cls, network: Any, has_head: bool, part: nn.Module | None = None) -> "Anatomy":
        """Analyse a network. With a `part`, such as the language model beside a vision tower, only its blocks count."""
        inside = set((part or network).modules())
        blocks = [name for name in _blocks(network) if network.get_submodule(name) in inside]
        unused = tuple(name for name in _blocks(network) if name not in blocks)
        indices = {name: index for index, name in enumerate(blocks)}
        backbone = set(network.base_model.modules())
        matrices, head = [], []
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                is_transposed = not isinstance(module, nn.Linear)
                sides = (module.nx, module.nf) if is_transposed else (module.in_features, module.out_features)
                prefixes = (name[: dot.start()] for dot in re.finditer(r"\.", name))
                block = next((indices[prefix] for prefix in prefixes if prefix in indices), None)
                matrix = Matrix(name, *sides, module.bias is not None, is_transposed, block)
                if block is not None:
                    matrices.append(matrix)
                elif has_head and module not in backbone:
                    head.append(matrix)
        parameters = sum(tensor.numel() for tensor in network.parameters())
        idle = set(network.base_model.parameters()) - set((part or network).parameters())
        fixed = frozenset(name for name, own in network.named_parameters() if own in idle or not own.requires_grad)
        return cls(tuple(blocks), tuple(matrices), tuple(head), parameters, unused, fixed)

    @property
    def head_names(self) -> tuple[str, ...]:
        """The names of the head's tensors."""
        kinds = {True: ("weight", "bias"), False: ("weight",)}
        return tuple(f"{matrix.name}.{kind}" for matrix in self.head for kind in kinds[matrix.has_bias])

    @property
    def attention(self) -> list[str]:
        """The last words of the names of the query and value matrices, or of the matrix that holds both."""
        known = dict.fromkeys(_last(matrix.name) for matrix in self.matrices)
        return [*filter(_QUERY_OR_VALUE.fullmatch, known)] or [*filter(_FUSED.fullmatch, known)]

    def targets(self, wanted: Sequence[str] | str | None) -> tuple[Matrix, ...]:
        """A name matches the end of a matrix's path. By default query and value, or the matrix that holds both."""
        if wanted == ALL:
            return self.matrices
        known = list(dict.fromkeys(_last(matrix.name) for matrix in self.matrices))
        wanted = wanted or self.attention
        if not wanted:
            raise SettingError("model.lora.targets", f"no matrix looks like a query. {suggest('', known)}")
        chosen: set[Matrix] = set()
        for name in [wanted] if isinstance(wanted, str) else wanted:
            matches = {matrix for matrix in self.matrices if f".{matrix.name}".endswith(f".{name}")}
            if not matches:
                raise SettingError(
                    "model.lora.targets", f"the model's blocks have no matrix {name!r}. They have: {', '.join(known)}."
                )
            chosen |= matches
        return tuple(matrix for matrix in self.matrices if matrix in chosen)


def _blocks(network: nn.Module) -> list[str]:
    """The members of the outermost lists of modules, in the order in which the model holds them."""
    lists: list[str] = []
    blocks: list[str] = []
    for name, module in network.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(lists)):
            lists.append(f"{name}.")
            blocks += [f"{name}.{index}" for index in range(len(module))]
    return blocks


def _last(name: str) -> str:
    return name.rpartition(".")[2]
