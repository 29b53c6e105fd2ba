"""The norm to which client-level privacy clips each update. It is fixed, or it follows a quantile of their norms."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights
from fedsim.common.randomness import NoiseSource
from fedsim.core.replies import Part
from fedsim.core.round import Round
from fedsim.scenario.transforms import PrivacySettings
from fedsim.transforms.transform import OTHER_SCENARIO, Refusal

_WITHIN = "within the clip"
_LEAST_NORM, _MOST_NORM = 1e-12, 1e12


class Clip:
    """A fixed clipping norm. The server holds it or, under secure aggregation, each site does."""

    parts: Mapping[str, Part] = {}
    """What is added up beside the updates."""

    def __init__(self, norm: float, noise: float) -> None:
        self.norm, self.noise = norm, noise
        """`noise` is the standard deviation of the noise on the sum of the updates, divided by `norm`."""

    def orders(self) -> dict[str, float]:
        """The instructions for sites that clip their own updates."""
        return {}

    def at_site(self, orders: Mapping[str, Any]) -> float:
        """The clipping norm at a site. It comes from the site's own scenario, whatever the server says."""
        return self.norm

    def counts(self, rows: Tensor, norm: float) -> dict[str, Weights]:
        """Sum `parts` over these updates, before they are clipped."""
        return {}

    def adapt(self, total: float, round: Round, source: NoiseSource) -> None:
        """Update the norm after a round whose counts add up to `total`."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return f"{self.norm:g}"

    def facts(self, sites_clip: bool) -> dict[str, str]:
        """Lines for `fedsim check`, and for a site's own check."""
        return {}

    def releases(self, sites_clip: bool) -> list[str]:
        """Describe, for the report, what the clip releases besides the updates."""
        return []


class AdaptiveClip(Clip):
    """Andrew et al. 2021 (arXiv:1905.03871), as TensorFlow Federated has it. With b_k = 1 if ||update_k|| <= C, else 0:

        b = 1/2 + (sum_k (b_k - 1/2) + N(0, count_noise^2)) / cohort,    C <- C exp(-rate (b - quantile)).

    One client moves that sum by 1/2 and the sum of the updates by C. If the updates get the noise z_u, where
    z_u^-2 + (2 count_noise)^-2 = z^-2, the two sums are one Gaussian release at the scenario's noise z.

    TensorFlow cuts b to [0, 1]. We do not, because under much noise that would hold a high quantile out of reach.
    """

    parts: Mapping[str, Part] = {_WITHIN: Part(torch.zeros(()), "sum", weighted=False)}

    def __init__(
        self, norm: float, noise: float, quantile: float, rate: float, count_noise: float, cohort: int
    ) -> None:
        super().__init__(norm, noise and noise / math.sqrt(1 - (noise / (2 * count_noise)) ** 2))
        self._first, self._quantile, self._rate = norm, quantile, rate
        self._count_noise, self._cohort = count_noise, cohort

    def orders(self) -> dict[str, float]:
        return {"clip": self.norm}

    def at_site(self, orders: Mapping[str, Any]) -> float:
        if not (isinstance(norm := orders.get("clip"), float) and 0 < norm <= _MOST_NORM):
            raise Refusal(OTHER_SCENARIO)
        return norm

    def counts(self, rows: Tensor, norm: float) -> dict[str, Weights]:
        return {_WITHIN: {"": ((rows.norm(dim=-1) <= norm).double() - 0.5).sum()}}

    def adapt(self, total: float, round: Round, source: NoiseSource) -> None:
        within = 0.5 + (total + self._count_noise * float(source.standard_normal(1)[0])) / self._cohort
        round.record(clip=self.norm, within_clip=within)
        self.norm = min(max(self.norm * math.exp(-self._rate * (within - self._quantile)), _LEAST_NORM), _MOST_NORM)

    def state_dict(self) -> dict[str, Any]:
        return {"norm": self.norm}

    def describe(self) -> str:
        return f"a norm that starts at {self._first:g} and follows the updates' {self._quantile:g} quantile"

    def facts(self, sites_clip: bool) -> dict[str, str]:
        text = f"{self.describe()}; noise {self.noise:.4g} on the updates, and {self._count_noise:.4g} on the count"
        if sites_clip:
            text += ". The server sets it, and each site sends, masked, whether its update was within it"
        return {"adaptive clip": text}

    def releases(self, sites_clip: bool) -> list[str]:
        text = (
            f"That norm follows a count of the updates within it, which got noise of {self._count_noise:g}. "
            "Epsilon covers the noised counts and every round's norm."
        )
        return [f"{text} The server sets the norm, and sees each count before its noise." if sites_clip else text]


def make_clip(privacy: PrivacySettings, cohort: int) -> Clip:
    """Make the scenario's clip. `privacy.noise` must already be filled in."""
    norm, noise, count_noise = privacy.clip, privacy.noise, privacy.count_noise
    assert norm and noise is not None
    if privacy.clip_quantile is None:
        return Clip(norm, noise)
    if count_noise is None:
        # The paper's cohort / 20 is for large cohorts. In a small one the count would take the whole budget.
        count_noise = max(cohort / 20, 2 * noise) if noise else 0.0
    elif noise and count_noise <= noise / 2:
        raise SettingError(
            "privacy.count_noise",
            f"at {count_noise:g}, the count alone would spend all that the noise {noise:g} allows. "
            f"Raise it well above {noise / 2:g}, or remove it.",
        )
    if count_noise > cohort / 2:
        is_default = privacy.count_noise is None
        raise SettingError(
            "privacy.clip_quantile" if is_default else "privacy.count_noise",
            f"the clip follows a count among {cohort:,} clients a round, which its noise of {count_noise:.3g} would "
            f"drown. It needs {math.ceil(2 * count_noise):,} clients a round. "
            + ("Remove it for a fixed clip, or allow a larger epsilon." if is_default else "Lower it, or remove it."),
        )
    return AdaptiveClip(norm, noise, privacy.clip_quantile, privacy.clip_rate, count_noise, cohort)
