"""The keys of a scenario's `privacy`, `attack` and `compression` blocks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedsim.common.errors import SettingError
from fedsim.common.floor import DEFAULT_MIN_COUNT
from fedsim.scenario.block import Block

Positive = Annotated[float, Field(gt=0, le=1e12)]


class PrivacySettings(Block):
    min_count: Annotated[int, Field(ge=1, le=10**9)] = Field(
        default=DEFAULT_MIN_COUNT,
        description="The fewest rows behind any summary, name or metric that a site sends. A site may raise its own.",
    )
    level: Literal["client", "example"] | None = Field(
        default=None, description="What differential privacy protects: all of a client's rows, or each single row."
    )
    clip: Positive | None = Field(
        default=None, description="The largest L2 norm of a client's update, or of a row's gradient. Default: 1."
    )
    clip_quantile: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        default=None,
        description="Adaptive clipping, at client level: the clip starts at `clip`, and follows this quantile of the "
        "updates' norms, such as 0.5.",
    )
    clip_rate: Annotated[float, Field(ge=0, le=2)] = Field(
        default=0.2, description="The learning rate of an adaptive clip, on a logarithmic scale."
    )
    count_noise: Annotated[float, Field(ge=0, le=1e12)] | None = Field(
        default=None,
        description="The standard deviation on the count of updates within an adaptive clip. Default: a twentieth of "
        "the cohort, and at least twice `noise`.",
    )
    noise: Annotated[float, Field(ge=0, le=1e12)] | None = Field(
        default=None,
        description="The noise multiplier: the standard deviation divided by `clip`. Default: the least for `epsilon`.",
    )
    epsilon: Positive | None = Field(default=None, description="The privacy budget. A run stops before exceeding it.")
    delta: Annotated[float, Field(ge=1e-30, lt=1)] | None = Field(
        default=None, description="The delta of (epsilon, delta) privacy. Default: 1e-5."
    )
    accountant: Literal["prv", "rdp"] = Field(
        default="prv", description="Which of Opacus's accountants to use. `rdp` is faster and looser."
    )
    secure_sum: bool | None = Field(
        default=None,
        description="Secure aggregation: the server learns only the sum of the replies. Default: on for the "
        "statistics and trees, in a deployment of three sites or more.",
    )
    threshold: Annotated[float, Field(ge=0.5, le=1)] = Field(
        default=0.5, description="Secure aggregation needs this share of the cohort to stay, and always more than half."
    )
    audit: bool = Field(default=False, description="Run a membership inference attack on the final model.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.threshold != 0.5 and not self.secure_sum:
            raise SettingError(
                "privacy.threshold", "it is for secure aggregation. Add privacy.secure_sum: true, or remove it."
            )
        if self.clip_quantile is None and (self.clip_rate != 0.2 or self.count_noise is not None):
            key = "privacy.clip_rate" if self.count_noise is None else "privacy.count_noise"
            raise SettingError(key, "it is for an adaptive clip. Add privacy.clip_quantile: 0.5, or remove it.")
        if self.clip_quantile is not None and self.level != "client":
            raise SettingError(
                "privacy.clip_quantile", "only the clip of privacy.level: client can adapt. Set that, or remove it."
            )
        if self.level is None:
            for key in ("epsilon", "noise", "clip", "delta"):
                if getattr(self, key) is not None:
                    raise SettingError(f"privacy.{key}", "it needs privacy.level. Set that to client or example.")
            return self
        if self.noise is None and self.epsilon is None:
            raise SettingError("privacy.level", "it needs privacy.epsilon or privacy.noise. Set one, as epsilon: 8.")
        self.clip, self.delta = self.clip or 1.0, self.delta or 1e-5
        return self


class AttackSettings(Block):
    name: Literal["sign-flip", "label-flip", "noise", "little-is-enough", "backdoor"] = Field(
        default="sign-flip", description="What the bad clients do."
    )
    share: Annotated[float, Field(ge=0, le=1)] = Field(default=0.2, description="The share of bad clients.")
    scale: Annotated[float, Field(ge=0, le=1e12)] | None = Field(
        default=None,
        description="The factor on a bad update, or the standard deviation of `noise`. Default: 1. "
        "For `little-is-enough` it is z, by default the paper's.",
    )
    target: str | int | float | bool | None = Field(
        default=None, description="The label that a `backdoor` aims at. Default: the first."
    )

    @property
    def alters_updates(self) -> bool:
        return self.name not in ("label-flip", "backdoor") or self.scale not in (None, 1)


class CompressionSettings(Block):
    name: Literal["top-k", "quantize"] = Field(default="top-k", description="How a client encodes its update.")
    share: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="For `top-k`, the share of the values that it sends. Default: 0.05."
    )
    bits: Annotated[int, Field(ge=1, le=16)] | None = Field(
        default=None, description="For `quantize`, the bits of each value. Default: 8."
    )
    feedback: bool | None = Field(
        default=None, description="For `top-k`, add what was left out to the next update. Default: true."
    )
