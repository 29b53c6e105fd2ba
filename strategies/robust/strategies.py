"""Strategies that give their base a robust aggregate of the updates instead of the mean."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor

from fedsim import WEIGHTS, Part, Round, SettingError, Updates, Weights, Wrapper
from fedsim.strategies.robust import rules
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import as_change, as_rows, by_columns, clip_rows, from_vector
from fedsim.toolkit.training import BAD_SHARE, count_bad, has_enough_replies

Minority = Annotated[float, Field(ge=0, lt=0.5)]
_ROUNDING = "Rounded down, but at least one client."


class Robust(Wrapper):
    """Withstands f bad clients, a share of the planned cohort. With under 2f + 1 replies, a round is skipped.

    Every client counts once, because a bad one could claim any number of examples. Buffers take the median.
    """

    takes_newcomers = True
    treats_values_apart = False
    """Whether `centre` may be given some columns at a time, so that a cohort need not fit in memory."""
    share_option: str
    """The option, and attribute, that holds the share of bad clients."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.reads = "each"

    @abstractmethod
    def centre(self, rows: Tensor) -> Tensor:
        """One update from a row of parameters for each client."""

    def setup(self, round: Round) -> None:
        super().setup(round)
        self.personalised = self.base.personalised
        self.expects(round)
        # Fixed here, because `round.clients_per_round` follows the clients that are online.
        self._planned = min(self.buffer or round.clients_per_round, len(round.clients))
        if self._planned < (needed := self._replies_needed(bad := self._bad_among(self._planned))):
            key = "strategy.base.buffer" if self.buffer else "clients_per_round"
            outvoted = "a bad client" if bad == 1 else f"{bad} bad clients"
            other_fix = "set it to 0 if no client can be bad" if bad == 1 else "lower it"
            raise SettingError(
                f"strategy.{self.share_option}",
                f"it takes {needed} replies a round to outvote {outvoted}, and a round has {self._planned}. "
                f"Raise {key}, or {other_fix}.",
            )

    def expects(self, round: Round) -> dict[str, Part]:
        expected = super().expects(round)
        if others := sorted(expected.keys() - {WEIGHTS}):
            raise SettingError(
                "strategy.base", f"it also reads {others[0]!r}, which the robust rule does not protect. Choose another."
            )
        if WEIGHTS not in expected or expected[WEIGHTS].read != "sum" or self.base.sends_slices:
            raise SettingError("strategy.base", "it does not step along one mean of whole updates. Choose another.")
        return {WEIGHTS: replace(expected[WEIGHTS], read="each")}

    def aggregate(self, updates: Updates) -> Weights | None:
        if not has_enough_replies(updates, self._replies_needed(self._bad_among(len(updates)))):
            return None
        stacks, buffers = updates.stacked(), updates.round.buffers
        parameters = {name: stack for name, stack in stacks.items() if name not in buffers}
        centre: Weights = {}
        if self.treats_values_apart:
            centre = {name: _by_value(self.centre, stack) for name, stack in parameters.items()}
        elif parameters:
            like = {name: stack[0] for name, stack in parameters.items()}
            centre = from_vector(self.centre(as_rows(parameters)), like)
        centre |= {name: _by_value(rules.median, stack) for name, stack in stacks.items() if name in buffers}
        return super().aggregate(updates.with_mean(as_change(centre, stacks)))

    def _replies_needed(self, bad: int) -> int:
        return 2 * bad + 1

    def _bad_among(self, replies: int) -> int:
        """Those that dropped out may all be good, so fewer replies do not mean fewer bad ones."""
        return count_bad(getattr(self, self.share_option), max(self._planned, replies))


class WithBadShare(Robust):
    """A rule that takes its share of bad clients as the option `bad`."""

    share_option = "bad"

    def __init__(
        self,
        bad: Annotated[
            Minority, Field(description=f"The share of the cohort that may be bad. {_ROUNDING}")
        ] = BAD_SHARE,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.bad = bad


def _by_value(rule: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    return by_columns(lambda columns: rule(columns.double()), stack)


class Median(WithBadShare):
    """The coordinate-wise median of the updates: Yin et al. 2018 (arXiv:1803.01498)."""

    treats_values_apart = True

    def centre(self, rows: Tensor) -> Tensor:
        return rules.median(rows)


class TrimmedMean(Robust):
    """The mean of each coordinate without its extreme values: Yin et al. 2018 (arXiv:1803.01498)."""

    treats_values_apart = True
    share_option = "trim"

    def __init__(
        self,
        trim: Annotated[
            Minority, Field(description=f"The share of the cohort to cut at each end. {_ROUNDING}")
        ] = BAD_SHARE,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.trim = trim

    def centre(self, rows: Tensor) -> Tensor:
        return rules.trimmed_mean(rows, self._bad_among(len(rows)))


class Krum(WithBadShare):
    """The one update that is closest to its neighbours: Blanchard et al. 2017 (arXiv:1703.02757).

    The paper asks for 2f + 3 updates. `rules.krum_order` goes down to 2f + 1.
    """

    def centre(self, rows: Tensor) -> Tensor:
        bad = self._bad_among(len(rows))
        return rows[rules.krum_order(rows, bad)[: self._kept(len(rows) - bad)]].mean(dim=0)

    def _kept(self, good: int) -> int:
        return 1


class MultiKrum(Krum):
    """The mean of the updates with the best Krum scores: Blanchard et al. 2017 (arXiv:1703.02757)."""

    def __init__(
        self,
        keep: Annotated[
            Count | None, Field(description="How many updates to average. Default: all but the `bad` share.")
        ] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.keep = keep

    def setup(self, round: Round) -> None:
        super().setup(round)
        if self.keep and self.keep > (good := self._planned - self._bad_among(self._planned)):
            raise SettingError("strategy.keep", f"it is {self.keep}, but only {good} may be good. Lower it to {good}.")

    def _kept(self, good: int) -> int:
        return min(self.keep or good, good)


class Bulyan(Robust):
    """Krum followed by a trimmed mean: El Mhamdi et al. 2018 (arXiv:1802.07927).

    Krum picks n - 2f updates one by one. Each coordinate is then the mean of the n - 4f values among them that are
    nearest to their median. It needs 4f + 3 replies.
    """

    share_option = "bad"

    def __init__(
        self,
        bad: Annotated[
            Annotated[float, Field(ge=0, lt=0.25)] | None,
            Field(
                description=f"The share of the cohort that may be bad. {_ROUNDING} Default: 0.2, or less if the cohort "
                "is too small for that."
            ),
        ] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.bad = bad

    def centre(self, rows: Tensor) -> Tensor:
        return rules.bulyan(rows, self._bad_among(len(rows)))

    def _replies_needed(self, bad: int) -> int:
        return 4 * bad + 3 if bad else 1

    def _bad_among(self, replies: int) -> int:
        if self.bad is not None:
            return super()._bad_among(replies)
        cohort = max(self._planned, replies)
        return max(min(count_bad(BAD_SHARE, cohort), (cohort - 3) // 4), 1)


class GeometricMedian(WithBadShare):
    """The point with the least sum of distances to the updates: Pillutla et al. 2022 (arXiv:1912.13445)."""

    def centre(self, rows: Tensor) -> Tensor:
        return rules.geometric_median(rows)


class NormClip(WithBadShare):
    """The mean of the updates after clipping their norms: Sun et al. 2019 (arXiv:1911.07963).

    The default bound, each round's median norm, is our choice.
    """

    def __init__(
        self,
        clip: Annotated[
            PositiveFloat | Literal["median"], Field(description="The largest L2 norm, or each round's median norm.")
        ] = "median",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.clip = clip

    def centre(self, rows: Tensor) -> Tensor:
        clip = float(rules.median(rows.norm(dim=1))) if isinstance(self.clip, str) else self.clip
        return clip_rows(rows, clip).mean(dim=0)
