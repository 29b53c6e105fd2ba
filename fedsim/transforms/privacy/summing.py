"""Secure aggregation of float64 vectors over any transport that carries JSON, in the wide ring."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.transforms.privacy import masking
from fedsim.transforms.privacy.masking import MASK, Member, Message, add_up, least_sites
from fedsim.transforms.privacy.ring import WIDE, Words

Ask = Callable[[str, dict[str, Message]], Mapping[str, Any]]
"""Sends one phase's message to each site, and gives the replies by site. It leaves out a site that failed."""


class Summand:
    """One site's vector in one sum. Keep it in memory from the first phase to the last, and make another for the next
    sum. A value that is not finite, or is outside the ring's range, raises ValueError here."""

    def __init__(self, site: str, values: ArrayLike, threshold: float = 1.0) -> None:
        self._member = Member(site, WIDE.encode(np.asarray(values, np.float64).ravel(), masking.MOST_SITES), threshold)

    def answer(self, phase: str, message: Message) -> Message:
        if phase not in masking.PHASES:
            raise ValueError(f"secure aggregation has no phase {phase!r}")
        if phase == MASK:
            return {"masked": base64.b64encode(self._member.mask(message).astype("<u8").tobytes()).decode()}
        if phase == masking.ADVERTISE:
            return self._member.advertise()
        return self._member.share(message) if phase == masking.SHARE else self._member.unmask(message)


class Total(NamedTuple):
    values: NDArray[np.float64]
    sites: list[str]
    """The sites whose vectors are in the sum."""


def secure_sum(sites: Sequence[str], length: int, ask: Ask, threshold: float = 1.0) -> Total:
    """Add up the sites' vectors, or raise SumFailed if fewer than the share `threshold` of the sites remain.

    By default all must remain, because the difference between sums over different sites would expose the missing site.
    """

    def decoding(phase: str, messages: dict[str, Message]) -> Iterator[tuple[str, Any]]:
        for site, reply in ask(phase, messages).items():
            yield site, _words(reply) if phase == MASK else reply

    total, senders = add_up(sites, decoding, (WIDE.limbs, length), least_sites(threshold, len(sites)))
    return Total(WIDE.decode(total), senders)


def _words(reply: Any) -> Words | None:
    try:
        return np.frombuffer(base64.b64decode(reply["masked"], validate=True), "<u8").reshape(WIDE.limbs, -1)
    except (TypeError, ValueError, KeyError):
        return None
