"""What both levels of differential privacy share: the noise, the budget and the ledger."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from fedsim.common.errors import SettingError
from fedsim.common.exhibits import Exhibit, Note
from fedsim.common.randomness import NoiseSource, Secret, SecretSeed, stream
from fedsim.core.round import Round
from fedsim.scenario.transforms import PrivacySettings
from fedsim.store.folder import CHECKPOINT
from fedsim.transforms.privacy.accounting import Accountant, Ledger, Releases
from fedsim.transforms.transform import BuiltIn

logger = logging.getLogger("fedsim")

LEDGER = PurePath(CHECKPOINT).with_name("privacy.sqlite")


@dataclass(frozen=True)
class Mechanism:
    clip: float
    noise: float
    accountant: Accountant
    budget: float | None
    seed: int | None = field(repr=False)
    """The seed of a simulation's noise and sampling. None in a deployment, which draws from the operating system."""

    def source(self, purpose: str, client: str, round: int) -> NoiseSource:
        return Secret() if self.seed is None else stream(self.seed, purpose, client, round)

    def epsilon(self, cases: Iterable[Releases]) -> float:
        return self.accountant.epsilon(cases, self.noise)

    def affords(self, releases: Releases) -> bool:
        return self.budget is None or self.accountant.is_within(self.budget, releases, self.noise)


def calibrate(settings: PrivacySettings, planned: set[Releases], first: set[Releases], seed: int | None) -> Mechanism:
    """Make the mechanism, and fill in `settings.noise` if only epsilon is given.

    `planned` holds the releases of the whole run, and `first` those of one round.
    """
    assert settings.clip and settings.delta
    accountant = Accountant(settings.delta, settings.accountant)
    if settings.noise is None:
        assert settings.epsilon
        try:
            settings.noise = accountant.noise_for(settings.epsilon, planned)
        except ValueError as error:
            raise SettingError("privacy.epsilon", f"{error}. Raise it.") from None
    mechanism = Mechanism(settings.clip, settings.noise, accountant, settings.epsilon, seed)
    if not all(map(mechanism.affords, first)):
        raise SettingError(
            "privacy.epsilon",
            f"at noise {mechanism.noise:g}, one round already spends {mechanism.epsilon(first):.3g}. "
            "Raise it, or remove privacy.noise so that fedsim chooses the noise.",
        )
    if not all(map(mechanism.affords, planned)):
        logger.warning(
            "privacy.epsilon %g does not last for all the rounds at noise %g.", settings.epsilon, settings.noise
        )
    return mechanism


class Accounted(BuiltIn, ABC):
    _ledger: Ledger

    def __init__(self, mechanism: Mechanism) -> None:
        self.mechanism = mechanism

    @abstractmethod
    def spent(self) -> float:
        """Epsilon so far."""

    @abstractmethod
    def _can_go_on(self) -> bool:
        """Whether the budget allows another round."""

    @abstractmethod
    def _promise(self, round: Round) -> Iterator[str]:
        """What the guarantee covers, and whom it trusts."""

    def open(self, folder: Path, is_resumed: bool) -> None:
        self._ledger = Ledger(folder / LEDGER, must_exist=is_resumed)

    def conclude(self, round: Round) -> None:
        round.record(epsilon=self.spent())

    def report(self, round: Round) -> Sequence[Exhibit]:
        notes = list(map(Note, self._statement(round)))
        if round.planned and round.number < round.planned and not self._can_go_on():
            text = (
                f"The privacy budget stopped the run after {round.number:,} of {round.planned:,} rounds, because "
                f"another would have exceeded epsilon {self.mechanism.budget:g}."
            )
            notes.append(Note(text, conclusion=True))
        return [*notes]

    def _statement(self, round: Round) -> Iterator[str]:
        if not math.isfinite(self.spent()):
            yield "privacy.noise is 0, so the run only clips and has no privacy guarantee."
            return
        yield from self._promise(round)
        if self.mechanism.seed is None:
            yield "The noise and the sampling came from the operating system's secret source."
        elif isinstance(self.mechanism.seed, SecretSeed):
            yield "The noise and the sampling follow from a secret in checkpoint/. Whoever reads it can undo them."
        else:
            yield (
                "This simulation states a seed: the noise and the sampling follow from it, and whoever knows the seed "
                "can undo them. The epsilon is that of a run without a seed, and does not protect these files."
            )

    def _guarantee(self, epsilon: float) -> str:
        """Word the guarantee, with epsilon rounded up so that the text never promises too much."""
        return f"epsilon {math.ceil(epsilon * 1000) / 1000:,} at delta {self.mechanism.accountant.delta:g}"
