"""Where a network computes, and what stays there between rounds."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.common.registry import RAY
from fedsim.data.federated import Rows
from fedsim.scenario.schema import RuntimeSettings

CPU = "cpu"
Held = TypeVar("Held")
_SHARE_TO_KEEP = 0.25
"""The share of a device's free memory that data or states may take. The rest is for the clients that train."""


@dataclass
class Accelerator:
    device: str = CPU
    autocast: torch.dtype | None = None
    most_clients: int | None = None
    """The most clients that train at once, set after a larger number ran out of memory."""
    holds_states: bool = False
    """Whether clients that train there get their instructions and states on the device, where the states then stay."""
    _resident: dict[int, tuple[Rows, Rows]] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_cpu(self) -> bool:
        return self.device == CPU

    def put(self, value: Held) -> Held:
        """Move a value's tensors to the device. Tensors that are shared within the value stay shared."""
        return value if self.is_cpu else moved(value, self.device)

    def has_room_for(self, nbytes: int) -> bool:
        """Whether so many bytes may stay on the device between rounds."""
        return nbytes <= _SHARE_TO_KEEP * free_bytes(self.device)

    def resident(self, rows: Rows) -> Rows:
        """A copy that stays on the device, if the rows are in memory and fit. Else the rows themselves."""
        if rows.held is not rows or type(rows.x) is not Tensor:
            return rows
        if id(rows) not in self._resident:
            fits = self.has_room_for(rows.x.nbytes + rows.y.nbytes)
            self._resident[id(rows)] = rows, self.put(rows) if fits else rows
        return self._resident[id(rows)][1]

    def current(self) -> AbstractContextManager[object]:
        """Make this the thread's current GPU, so that torch's generator and a bare `.cuda()` use it."""
        return torch.cuda.device(self.device) if self.device.startswith("cuda:") else nullcontext()

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.autocast(self.device.partition(":")[0], self.autocast) if self.autocast else nullcontext():
            yield


def moved(value: Held, device: str | torch.device, known: Mapping[int, Tensor] = {}) -> Held:
    """`known` has copies that are on the device already, by the `id` of their originals."""
    copies: dict[int, Any] = dict(known)

    def move(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, Tensor):
            is_too_fine = item.dtype == torch.float64 and torch.device(device).type == "mps"
            copies[id(item)] = item.to(device, torch.float32 if is_too_fine else None)
        elif isinstance(item, Rows):
            copies[id(item)] = item.converted(partial(moved, device=device))
        elif type(item) is dict:
            copies[id(item)] = {key: move(inner) for key, inner in item.items()}
        elif type(item) in (list, tuple):
            copies[id(item)] = type(item)(map(move, item))
        elif callable(getattr(item, "to", None)) and not isinstance(item, nn.Module):  # a packed sequence, or a graph
            copies[id(item)] = item.to(device)
        return copies.get(id(item), item)

    result: Held = move(value)
    return result


def free_bytes(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(torch.device(device))[0]
    return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory() if device == "mps" else math.inf


def devices_of(device: str) -> list[str]:
    """The devices that workers are spread over."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]


def choose_device(runtime: RuntimeSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), CPU: True}
    if runtime.device == "mps" and runtime.precision == "float64":
        raise SettingError("runtime.device", "MPS has no float64. Set it to cpu, or runtime.precision to float32.")
    if runtime.device == "auto":
        present["mps"] &= runtime.precision != "float64"
        return next(name for name, is_here in present.items() if is_here)
    kind, _, index = runtime.device.partition(":")
    if not present.get(kind, True):
        raise SettingError("runtime.device", f"torch finds no {kind.upper()} device here. Set it to cpu or auto.")
    if index and runtime.name == RAY:
        raise SettingError("runtime.device", "Ray gives each worker a GPU of its choosing. Set it to cuda.")
    if index and runtime.device not in (known := devices_of(kind)):
        raise SettingError("runtime.device", f"torch finds only {', '.join(known)} here. Name one of those.")
    return runtime.device


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. Only CUDA has an exception class for it."""
    signs = ("out of memory", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)
