"""The keys of a scenario's `server` block."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field

from fedsim.common.errors import SettingError, suggest
from fedsim.scenario.block import Block

Decay = Annotated[float, Field(ge=0, lt=1)]
"""The type of an option that is the decay of a running mean: at least 0 and below 1."""

USUAL: dict[str, dict[str, float]] = {
    "sgd": {"lr": 1.0},
    "momentum": {"lr": 1.0, "momentum": 0.9},
    "adam": {"lr": 0.01, "momentum": 0.9, "beta_2": 0.99, "tau": 1e-3},
    "yogi": {"lr": 0.01, "momentum": 0.9, "beta_2": 0.99, "tau": 1e-3},
    "adagrad": {"lr": 0.1, "momentum": 0.0, "tau": 1e-3},
}
"""The options that each optimiser takes, with their defaults."""


class ServerSettings(Block):
    model_config = ConfigDict(extra="allow")

    name: Any = Field(
        default="sgd",
        description="The optimiser that takes the strategy's change as its step: `sgd`, `momentum`, `adam`, `yogi`, "
        "`adagrad`, or any other that `train.optimizer` takes, with its options.",
    )
    lr: Annotated[float, Field(gt=0)] | None = Field(
        default=None,
        description="The learning rate. Default: 1 for sgd and momentum, 0.01 for adam and yogi, 0.1 for adagrad.",
    )
    momentum: Decay | None = Field(
        default=None, description="The decay of the first moment. Default: 0.9, and 0 for adagrad."
    )
    beta_2: Decay | None = Field(
        default=None, description="The decay of the second moment, for adam and yogi. Default: 0.99."
    )
    tau: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="Added to the root of the second moment. Default: 0.001."
    )

    def resolved(self, inherited: set[str]) -> Self:
        """With its defaults. `inherited` are the scenario's keys that were written for another optimiser."""
        given = self.model_dump(exclude_none=True, exclude={"name"})
        for option in sorted(given.keys() - USUAL[self.name].keys()):
            if f"server.{option}" not in inherited:
                is_known = option in type(self).model_fields
                fix = "Remove it, or set server.name." if is_known else suggest(option, USUAL[self.name])
                raise SettingError(f"server.{option}", f"{self.name} does not take it. {fix}")
            del given[option]
        return type(self)(name=self.name, **USUAL[self.name] | given)
