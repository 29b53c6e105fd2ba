"""Replies that are read one by one, on disk once they pass a budget."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.common.parts import Weights, as_part, tensors_of

_ALIGNMENT = 64
_VALUES_AT_ONCE = 2**21
# Each gives the same bits on some columns as on all. A sum may not, but needs no copy to work on either.
_BY_RANK = frozenset({"median", "nanmedian", "quantile", "kthvalue", "mode", "min", "max", "amin", "amax"})

Each = dict[str, dict[str, Any]]
"""By part, then by client."""


@dataclass(frozen=True)
class Overflow:
    budget_bytes: float
    folder: Path


class _Scratch:
    """A file without a name, which goes when nothing uses it, however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, tensor: Tensor) -> None:
        self.size += self._file.write(_bytes_of(tensor.contiguous()))

    def align(self) -> int:
        self.size += self._file.write(bytes(-self.size % _ALIGNMENT))
        return self.size

    def read_into(self, tensor: Tensor, offset: int) -> Tensor:
        """Past the mapping, so that the pages do not stay in this process's memory."""
        self._file.raw.seek(offset)
        view = memoryview(_bytes_of(tensor))
        while view and (count := self._file.raw.readinto(view)):
            view = view[count:]
        return tensor

    def mapped(self) -> Tensor:
        """All the bytes, once the last has been appended."""
        self._file.write(b"\0")  # an empty file cannot be mapped
        self._file.flush()
        return torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def _view(content: Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return content[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class Spill:
    """Keeps the tensors of one request's replies within the budget, chunk after chunk."""

    def __init__(self, overflow: Overflow) -> None:
        self._overflow = overflow
        self._bytes = 0
        self._scratch: _Scratch | None = None
        self._locations: dict[tuple[str, str], dict[str, tuple[int, tuple[int, ...], torch.dtype]]] = {}

    def admit(self, arrived: Each, held: Each) -> None:
        """`held` has what has `arrived`, and all that came before. Past the budget, its tensors leave for the disk."""
        self._bytes += sum(tensor.nbytes for *_, tensors in _tensors_in(arrived) for tensor in tensors.values())
        if self._bytes <= self._overflow.budget_bytes:
            return
        leaving = list(_tensors_in(arrived if self._scratch else held))
        scratch = self._scratch = self._scratch or _Scratch(self._overflow.folder)
        for part, client, tensors in leaving:
            locations = self._locations[part, client] = {}
            for name, tensor in tensors.items():
                locations[name] = scratch.align(), tuple(tensor.shape), tensor.dtype
                scratch.append(tensor)
            held[part][client] = None

    def hand_back(self, held: Each) -> bool:
        """After the last chunk, put mapped tensors where those that left were. Gives whether any did."""
        if self._scratch is None:
            return False
        content = self._scratch.mapped()
        for (part, client), locations in self._locations.items():
            held[part][client] = as_part({name: _view(content, *location) for name, location in locations.items()})
        return True

    def stack(self, part: str, name: str, clients: Iterable[str]) -> Tensor:
        """As `torch.stack`, into a file of its own."""
        assert self._scratch is not None
        locations = [self._locations[part, client][name] for client in clients]
        _, shape, dtype = locations[0]
        scratch, row = _Scratch(self._overflow.folder), torch.empty(shape, dtype=dtype)
        for offset, *_ in locations:
            scratch.append(self._scratch.read_into(row, offset))
        stack = _view(scratch.mapped(), 0, (len(locations), *shape), dtype).as_subclass(_SpilledStack)
        stack.scratch = scratch
        return stack


def _tensors_in(each: Each) -> Iterator[tuple[str, str, Weights]]:
    for part, values in each.items():
        for client, value in values.items():
            if tensors := tensors_of(value):
                yield part, client, tensors


class _SpilledStack(Tensor):
    """A stack that is mapped from disk. Torch would copy all of it to rank the clients' values, so that goes by parts.

    Anything else sees an ordinary tensor, and gives one.
    """

    scratch: _Scratch

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if not _ranks_clients(getattr(function, "__name__", ""), args, kwargs):
                return function(*args, **kwargs)
            stack, *rest = args
            found = [function(columns, *rest, **kwargs) for columns in _columns_of(stack)]
            if isinstance(found[0], Tensor):
                return _joined(found, stack)
            return type(found[0])([_joined(parts, stack) for parts in zip(*found, strict=True)])


def _ranks_clients(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name not in _BY_RANK or not args or not isinstance(args[0], _SpilledStack) or "out" in kwargs:
        return False
    index = 2 if name in ("quantile", "kthvalue") else 1
    dim = args[index] if len(args) > index else kwargs.get("dim")
    return type(dim) is int and dim == 0 and args[0].numel() > 0


def _columns_of(stack: Tensor) -> Iterator[Tensor]:
    clients, width = len(stack), stack[0].numel()
    step = max(_VALUES_AT_ONCE // clients, 1)
    for start in range(0, max(width, 1), step):
        if not isinstance(stack, _SpilledStack) or not stack.is_contiguous():
            yield stack.reshape(clients, width)[:, start : start + step]
            continue
        columns = torch.empty(clients, min(step, width - start), dtype=stack.dtype)
        for index, row in enumerate(columns):
            stack.scratch.read_into(row, (index * width + start) * stack.dtype.itemsize)
        yield columns


def _joined(parts: Iterable[Tensor], stack: Tensor) -> Tensor:
    whole = torch.cat(list(parts), dim=-1)
    return whole.reshape((*whole.shape[:-1], *stack.shape[1:]))


def by_columns(rule: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Apply a coordinate-wise rule, such as a median, to a stack of any size, a few million values at a time.

    Args:
        rule: Takes a matrix with a row for each client, and returns one value for each column.
        stack: One tensor of `updates.stacked()`, which may be mapped from disk.
    """
    return _joined(map(rule, _columns_of(stack)), stack)
