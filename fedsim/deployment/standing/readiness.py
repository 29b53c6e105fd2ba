"""Whether a study can run, and with which sites."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from fedsim.deployment.standing.study import Roster


class Position(Enum):
    """Where one site stands on one study."""

    READY = auto()
    UNDECIDED = auto()
    CONFIRMING = auto()
    """It was ready before the last turn, which may have spent its budget, and is being asked again."""
    ABSENT = auto()
    REFUSES = auto()
    ABSTAINS = auto()
    """It is never meant to take part in such a study, so nobody waits for it."""


class Readiness(NamedTuple):
    state: Literal["ready", "waiting", "refused"]
    """A study that is refused stays open, because a site may yet change its mind, its limits or its file."""
    sites: list[str]
    newcomers: list[str]
    """The sites that would join a study which has begun."""


@dataclass(frozen=True)
class Needs:
    """What a study's scenario asks of the sites."""

    sites: Collection[str]
    """The sites that the study was submitted to. Without a quorum it needs them all, but none added since."""
    quorum: int | None = None
    has_secure_sum: bool = False
    test_site: str | None = None

    def readiness(self, positions: Mapping[str, Position], roster: Roster | None) -> Readiness:
        """`positions` has every site that may take part, and every one that does."""

        def among(sites: Collection[str], *wanted: Position) -> list[str]:
            return [site for site in sites if positions.get(site, Position.REFUSES) in wanted]

        sites = roster.sites if roster else [site for site in positions if positions[site] is not Position.ABSTAINS]
        required = [site for site in sites if roster or site in self.sites] if self.quorum is None else []
        required += filter(None, [self.test_site])
        training = [site for site in sites if site != self.test_site]
        least = max(self.quorum or 1, 2 if self.has_secure_sum else 1)
        ready = among(sites, Position.READY)
        others = [site for site in positions if site not in sites] if roster and not roster.closed_because else []
        refusing = Position.REFUSES, Position.ABSTAINS
        if among(required, *refusing) or len(training) - len(among(training, *refusing)) < least:
            return Readiness("refused", [], [])
        is_whole = set(required) <= set(ready) and len(among(training, Position.READY)) >= least
        if not is_whole or among(sites, Position.UNDECIDED) or among([*sites, *others], Position.CONFIRMING):
            return Readiness("waiting", [], [])
        return Readiness("ready", list(sites) if roster else ready, among(others, Position.READY))
