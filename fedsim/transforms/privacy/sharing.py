"""Shamir's secret sharing (1979) of 32 bytes."""

import secrets
from collections.abc import Iterable, Sequence

PRIME = 2**256 + 297
"""The first above every secret."""
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, points: Iterable[int]) -> list[int]:
    """A share for each point above 0. Any `threshold` of them give the secret, and fewer say nothing of it."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in points:
        value = 0
        for coefficient in coefficients:
            value = (value * point + coefficient) % PRIME
        shares.append(value)
    return shares


def interpolation_weights(points: Sequence[int]) -> list[int]:
    """Lagrange's, for the value at 0. They serve every secret that was shared at these points."""
    weights = []
    for point in points:
        above = below = 1
        for other in points:
            if other != point:
                above, below = above * other % PRIME, below * (other - point) % PRIME
        weights.append(above * pow(below, -1, PRIME) % PRIME)
    return weights


def join(shares: Iterable[int], weights: Sequence[int]) -> bytes:
    secret = sum(share * weight for share, weight in zip(shares, weights, strict=True)) % PRIME
    return secret.to_bytes(SHARE_BYTES)[1:]
