"""What counts as too close, and how high and fast an aircraft may fly."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

STEP_S = 6.0
STEP_KT, STEP_FT, STEP_DEGREES = 4.5, 300, 5.0
"""The most that one step changes, under any rules."""
KM_PER_NM = 1.852
KM_PER_S_PER_KT = KM_PER_NM / 3600


class Envelope(NamedTuple):
    """A flight may file any value from `low` to `high`. It then keeps to a band that reaches `reach` each way."""

    low: int
    high: int
    reach: int

    def middle(self, filed: ArrayLike) -> NDArray[np.float64]:
        """The middle of a flight's band: the value that it filed, shifted if the band would pass a limit."""
        return np.clip(np.asarray(filed, np.float64), self.low + self.reach, self.high - self.reach)

    def held(self, values: ArrayLike, filed: ArrayLike) -> NDArray[np.float64]:
        middle = self.middle(filed)
        return np.clip(np.asarray(values, np.float64), middle - self.reach, middle + self.reach)


@dataclass(frozen=True)
class Rules:
    name: str
    apart_km: float
    apart_ft: int
    """Two aircraft collide if they are under both distances apart. This is also the distance between levels."""
    altitude_ft: Envelope
    speed_kt: Envelope
    cruise_kt: float
    lowest_drawn_ft: int
    """Drawn traffic flies on this level and the three above it."""
    scale: float
    """The paper's ring, corridor and range of sight are multiplied by it, so that they last about as long."""
    sight_ft: float
    """A neighbour is under this far above or below. Else traffic on far levels would hide a threat."""
    safe_km: float
    """The shield acts on a predicted miss by less than this."""
    guard_km: float
    """The shield counts the time until two aircraft are this near, or until they are nearest if that is farther."""


PAPER = Rules(
    "paper",
    apart_km=2.0,
    apart_ft=300,
    altitude_ft=Envelope(20_000, 21_000, 500),
    speed_kt=Envelope(200, 300, 50),
    cruise_kt=250.0,
    lowest_drawn_ft=20_000,
    scale=1.0,
    sight_ft=np.inf,
    safe_km=5.0,
    guard_km=0.0,
)
"""The authors' rules: aircraft near 20,000 ft must stay 2 km or 300 ft apart."""

EN_ROUTE = Rules(
    "en-route",
    apart_km=5 * KM_PER_NM,
    apart_ft=1000,
    altitude_ft=Envelope(1000, 41_000, 2000),  # higher up, the minimum is 2,000 ft
    speed_kt=Envelope(150, 700, 25),
    cruise_kt=450.0,
    lowest_drawn_ft=33_000,
    scale=2.0,
    sight_ft=2000,
    safe_km=6 * KM_PER_NM,
    guard_km=5 * KM_PER_NM,
)
"""The usual rules under radar control: aircraft must stay 5 NM or 1,000 ft apart, at real levels and speeds."""

RulesName = Literal["paper", "en-route"]
RULES = {each.name: each for each in (PAPER, EN_ROUTE)}
