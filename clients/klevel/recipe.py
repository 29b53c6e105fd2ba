"""The variants of the iteration, and the settings that every node follows."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedsim import SettingError
from fedsim.clients.klevel.hierarchy import Hierarchy

Variant = Literal["vr", "gt", "momentum", "dsgd", "plugin", "centralized", "frozen"]


@dataclass(frozen=True)
class Recipe:
    variant: Variant
    a: float
    lr_y: float | list[float]
    lr_z: float | list[float]
    decay: int | None
    first_batches: int

    @property
    def tracks(self) -> bool:
        return self.variant in ("vr", "gt", "momentum", "frozen")

    @property
    def reduces_variance(self) -> bool:
        """Whether a round evaluates the old point too."""
        return self.variant in ("vr", "centralized", "frozen") and (self.a < 1 or self.decay is not None)

    def slowing(self, round: int) -> float:
        """The factor on the step sizes. Its square is the factor on `a`."""
        return 1.0 if self.decay is None else float((1 + (round - 1) / self.decay) ** (-1 / 3))

    def estimate(self, round: int, m: Tensor, new: Tensor, old: Tensor | None) -> Tensor:
        """m' from the directions at the new and the old point, both on the same batches."""
        a = self.a * self.slowing(round) ** 2
        if old is not None:
            return new + (1 - a) * (m - old)
        return (1 - a) * m + a * new if self.variant == "momentum" else new

    def shared(self, hierarchy: Hierarchy) -> int:
        """How many of a point's first entries are sent and mixed."""
        is_all = hierarchy.problem.scope == "global" and self.variant != "plugin"
        return len(hierarchy.start) if is_all else hierarchy.top

    def blank_message(self, hierarchy: Hierarchy) -> Tensor:
        return hierarchy.start.new_zeros(1 + self.tracks, self.shared(hierarchy))

    def lower_rates(self, hierarchy: Hierarchy) -> dict[str, list[float]]:
        """The step size of each lower level, by option."""
        count, rates = len(hierarchy.levels) - 1, {}
        for option, given in {"lr_y": self.lr_y, "lr_z": self.lr_z}.items():
            rates[option] = given if isinstance(given, list) else [given] * count
            if len(rates[option]) != count:
                raise SettingError(
                    f"strategy.{option}",
                    f"it lists {len(rates[option])}, but the problem has {count} levels below the top. "
                    "Give one number, or one for each of them.",
                )
        return rates

    def rates(self, hierarchy: Hierarchy, lr_x: float) -> Tensor:
        """The step size of each entry of a point."""
        lower, sizes = self.lower_rates(hierarchy), hierarchy.variables.sizes
        blocks = [0.0 if self.variant == "frozen" else lr_x, *lower["lr_y"], *lower["lr_z"]]
        return torch.tensor(blocks, dtype=hierarchy.start.dtype).repeat_interleave(torch.tensor(sizes + sizes[1:]))
