"""Where a network computes. Data, messages and client states stay on the CPU, and visit the device for a training."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.data.federated import Rows
from fedsim.scenario.schema import RuntimeSettings

CPU = "cpu"
Held = TypeVar("Held")


@dataclass
class Accelerator:
    device: str = CPU
    autocast: torch.dtype | None = None
    most_clients: int | None = None
    """How many clients train at once, since more ran out of memory."""

    @property
    def is_cpu(self) -> bool:
        return self.device == CPU

    def put(self, value: Held) -> Held:
        """With its tensors on the device. What is shared within it stays shared."""
        return value if self.is_cpu else moved(value, self.device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.autocast(self.device, self.autocast) if self.autocast else nullcontext():
            yield


def moved(value: Held, device: str | torch.device) -> Held:
    copies: dict[int, Any] = {}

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


def choose_device(runtime: RuntimeSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), CPU: True}
    if runtime.device == "mps" and runtime.precision == "float64":
        raise SettingError("runtime.device", "MPS has no float64. Set it to cpu, or runtime.precision to float32.")
    if runtime.device == "auto":
        present["mps"] &= runtime.precision != "float64"
        return next(name for name, is_here in present.items() if is_here)
    if not present.get(runtime.device, True):
        raise SettingError(
            "runtime.device", f"torch finds no {runtime.device.upper()} device here. Set it to cpu or auto."
        )
    return runtime.device


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it."""
    signs = ("out of memory", "can't allocate memory")
    is_said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)
