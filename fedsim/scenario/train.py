"""The `train` block of a scenario."""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsim.common.errors import SettingError
from fedsim.scenario.block import Block, Choice, Count, Share

_SCHEDULE_OPTIONS = {"exponential": {"gamma"}, "milestones": {"gamma", "milestones"}}
"""Every other schedule takes `horizon` and `floor`."""


class Schedule(Block):
    """The scenario's `train.schedule`: how the learning rate changes over the rounds."""

    name: Literal["constant", "cosine", "linear", "step", "exponential", "milestones"] = Field(
        default="constant", description="How the learning rate falls."
    )
    horizon: Count | None = Field(
        default=None,
        description="The round in which it reaches `floor`. Default: `rounds` when the run first starts.",
    )
    floor: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.01, description="The final learning rate, as a share of `lr`."
    )
    warmup: Annotated[int, Field(ge=0)] = Field(default=0, description="Rounds of linear warm-up.")
    gamma: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The factor after each round of `exponential`, or each milestone. Default there: 0.1."
    )
    milestones: list[Count] = Field(
        default=[], description="The rounds after which `milestones` lowers the learning rate."
    )

    def resolved(self, horizon: int, inherited: Collection[str]) -> "Schedule":
        """With its defaults, and without the options that were written for a name which has been replaced."""
        taken = {"name", "warmup", *_SCHEDULE_OPTIONS.get(self.name, ("horizon", "floor"))}
        for option in self.model_dump(exclude=taken, exclude_defaults=True):
            if (key := f"train.schedule.{option}") not in inherited:
                raise SettingError(key, f"the schedule {self.name} does not take it. Remove it, or name another.")
        if self.name == "exponential" and not self.gamma:
            raise SettingError("train.schedule.gamma", "missing. Give the factor for each round, such as 0.998.")
        if self.name == "milestones" and not self.milestones:
            raise SettingError("train.schedule.milestones", "missing. List the rounds, such as [50, 75].")
        defaults: dict[str, Any] = {} if self.name == "constant" else {"horizon": horizon, "gamma": 0.1}
        options = defaults | self.model_dump(exclude_defaults=True)
        return Schedule(**{option: value for option, value in options.items() if option in taken})

    def factor(self, round: int) -> float:
        """The factor on the learning rate in this round, counting from 1."""
        if round <= self.warmup:
            return round / (self.warmup + 1)
        if self.gamma and self.name == "exponential":
            return self.gamma ** (round - self.warmup - 1)
        if self.gamma and self.name == "milestones":
            return self.gamma ** sum(round > milestone for milestone in self.milestones)
        if self.name == "constant" or self.horizon is None:
            return 1.0
        progress = min((round - self.warmup - 1) / max(self.horizon - self.warmup - 1, 1), 1)
        if self.name == "step":  # two equal drops, at a half and at three quarters
            return float(self.floor ** (((progress >= 0.5) + (progress >= 0.75)) / 2))
        height = 1 - progress if self.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.floor + (1 - self.floor) * height


BATCHED_OPTIMIZERS = ("sgd", "adam", "adamw")
"""They have no options, and stay plain names in the settings."""


def as_optimizer(value: Any) -> Any:
    """The name of a batched optimiser, and otherwise a block."""
    block = value if isinstance(value, dict) else dict(value) if isinstance(value, Choice) else {"name": value}
    return block["name"] if len(block) == 1 and block.get("name") in BATCHED_OPTIMIZERS else block


class TrainSettings(Block):
    """The scenario's `train` block, which a client finds in `self.train`. Each key is an attribute."""

    optimizer: Annotated[Choice | str, BeforeValidator(as_optimizer)] = Field(
        default="sgd", description="The clients' optimiser: a name, or a torch optimiser as `package.module:Name`."
    )
    keep_optimizer: bool = Field(
        default=False, description="Whether a client keeps the optimiser's state from round to round."
    )
    lr: Annotated[float, Field(ge=0)] = Field(
        default=0.1,
        description="The learning rate. Default: the optimiser's own, such as 0.001 for adam; "
        "for sgd, one that is stable for a table's columns, and 0.03 for any other regression.",
    )
    schedule: Schedule = Field(default=Schedule(), description="The learning rate over the rounds.")
    batch_size: Count | Literal["full"] = Field(default=10, description="Rows in a batch.")
    micro_batch: Count | None = Field(
        default=None, description="Rows in memory at once, for gradient accumulation within a batch."
    )
    epochs: Annotated[int, Field(ge=1, le=100_000)] = Field(
        default=1, description="Passes over a client's rows in a round."
    )
    steps: Annotated[int, Field(ge=1, le=10**6)] | None = Field(
        default=None, description="Steps a round, in place of epochs."
    )
    momentum: Share = Field(default=0.0, description="The momentum of sgd.")
    nesterov: bool = Field(default=False, description="Whether the momentum is Nesterov's, as in `torch.optim.SGD`.")
    weight_decay: Annotated[float, Field(ge=0)] = Field(
        default=0.0, description="As in torch. Default for adamw: 0.01."
    )
    clip_norm: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="Clips each step's gradient to this L2 norm, after a penalty and before weight decay."
    )
    label_smoothing: Share = Field(
        default=0.0, description="The share of a label that the training loss spreads over all the classes."
    )
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = Field(
        default=None, description="`balanced`, or a weight for each label that should not have 1."
    )

    _plugin: Any = None

    @model_validator(mode="after")
    def _fit_the_optimizer(self) -> Self:
        name = self.optimizer if isinstance(self.optimizer, str) else self.optimizer.name or "sgd"
        if name != "sgd" and self.momentum:
            own = "" if name in BATCHED_OPTIMIZERS else " Its own options go under train.optimizer."
            raise SettingError("train.momentum", f"only sgd takes it. Remove it to use {name}.{own}")
        if self.nesterov and not self.momentum:
            raise SettingError("train.nesterov", "it needs sgd with momentum. Set train.momentum, or remove it.")
        if self.steps and self.epochs != 1:
            raise SettingError("train.steps", f"it replaces train.epochs, which is {self.epochs}. Keep one of them.")
        if name in ("adam", "adamw") and "lr" not in self.model_fields_set:
            self.lr = 1e-3
        if name == "adamw" and "weight_decay" not in self.model_fields_set:
            self.weight_decay = 0.01
        return self

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is just `weights -= lr * gradient`."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.clip_norm)

    def gradient_weight(self, steps: int) -> float:
        """The sum of the weights with which gradients enter so many steps of sgd, if its momentum starts at zero.

        It is FedNova's ||a||_1. The distance moved, over this and the rate, is a weighted mean of the gradients.
        """
        momentum = self.momentum
        weight = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
        return steps + momentum * weight if self.nesterov else weight

    def with_steps(self, steps: int | None) -> Self:
        """A copy that trains for `steps` steps. With None it is unchanged."""
        return self.model_copy(update={"steps": steps}) if steps else self

    def batch_rows(self, rows: int) -> int:
        """The size of a full batch for a client of this many rows."""
        return rows if self.batch_size == "full" else min(self.batch_size, rows)

    def lr_in(self, round: int) -> float:
        """The learning rate in this round, after the schedule."""
        return self.lr * self.schedule.factor(round)
