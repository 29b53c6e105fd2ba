"""Fixed-point numbers modulo a power of two, in which a uniform mask hides a value perfectly."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
"""(limbs, values), with the least significant limb first."""

OUT_OF_RANGE = "a value is outside the range of secure aggregation"


class OutOfRange(ValueError):
    """A value does not fit the ring. The message goes to the server, so it omits the value."""


@dataclass(frozen=True)
class Ring:
    limbs: int
    """The number of 64-bit words in a value."""
    fraction_bits: int

    @property
    def rounding(self) -> float:
        """The most by which encoding moves one value."""
        return 2.0 ** -(self.fraction_bits + 1)

    def limit(self, sites: int) -> float:
        """Values below this size cannot overflow in a sum over so many sites."""
        return 2.0 ** (64 * self.limbs - 2 - self.fraction_bits) / sites

    def encode(self, values: NDArray[np.float64], sites: int) -> Words:
        if not (np.abs(values) < self.limit(sites)).all():
            raise OutOfRange(f"{OUT_OF_RANGE}, which takes finite values under {self.limit(sites):.3g} from each site")
        rest = np.rint(np.ldexp(np.abs(values), self.fraction_bits))
        words = np.empty((self.limbs, len(values)), np.uint64)
        for limb in reversed(range(self.limbs)):
            words[limb] = digit = np.floor(np.ldexp(rest, -64 * limb))
            rest -= np.ldexp(digit, 64 * limb)
        return np.where(values < 0, _negated(words), words)

    def decode(self, words: Words) -> NDArray[np.float64]:
        is_negative = words[-1] >= 2**63
        sizes = np.where(is_negative, _negated(words), words).astype(np.float64)
        total = sum(np.ldexp(digit, 64 * limb - self.fraction_bits) for limb, digit in enumerate(sizes))
        return np.where(is_negative, -total, total)


NARROW = Ring(1, 24)
"""For float32 updates."""
DOUBLE = Ring(2, 64)
"""For float64 parts."""
WIDE = Ring(4, 128)
"""For summaries of columns in their own units, whose sums of squares may be tiny or huge."""


def add(first: Words, second: Words, sign: int = 1) -> Words:
    second = _negated(second) if sign < 0 else second
    total = first + second
    carry = np.zeros(total.shape[1] if len(total) > 1 else 0, bool)
    for limb in range(len(total) - 1):
        carry = (total[limb] < first[limb]) | (carry & (total[limb] == first[limb]))
        total[limb + 1] += carry
    return total


def _negated(words: Words) -> Words:
    one = np.zeros_like(words)
    one[0] = 1
    return add(~words, one)
